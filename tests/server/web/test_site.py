"""Metrics, health, and who may read them."""

import logging
import socket
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import marl_server
from marl.errors import InputError, TakenError
from tests.e2e.certificates import self_signed
from tests.server.web.conftest import TOKEN
from tests.server.web.visits import ask, streamed


def scrape(server):
    families = text_string_to_metric_families(ask(server.web_url, "/metrics", TOKEN).text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_count_what_was_played_even_after_its_match_is_deleted(server, client, matches):
    before = scrape(server)
    client.create_match("CartPole-v1", name="pole", copies=2, episodes=6)
    assert scrape(server)["marl_matches", "waiting"] == 1
    client.play(lambda observation, mask: 0, "pole")
    assert scrape(server)["marl_matches", "finished"] == 1
    steps = matches.get("pole").steps
    matches.delete("pole")
    client.create_table("memory", capacity=10).remember({"reward": np.zeros(7)})

    after = scrape(server)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert (grown["marl_steps_total",], grown["marl_episodes_total",]) == (steps, 6)
    assert grown["marl_calls_total", "DeleteMatch", "OK"] == 1
    assert (after["marl_matches", "finished"], grown["marl_table_rows",]) == (0, 7)
    assert after["process_resident_memory_bytes",] > 0 < after["process_cpu_seconds_total",]
    assert not any("pole" in key or "memory" in key for key in after)


def test_every_metric_keeps_its_name_and_kind(server):
    families = text_string_to_metric_families(ask(server.web_url, "/metrics", TOKEN).text)
    gauges = "matches players streams table_rows tables tournament_games tournaments workers"
    counters = "calls episodes steps voided_episodes"
    assert {(family.name, family.type) for family in families} >= {
        *((f"marl_{name}", "gauge") for name in gauges.split()),
        *((f"marl_{name}", "counter") for name in counters.split()),
    }


def test_metrics_need_the_token_and_health_needs_nothing(server, reserve):
    (ticket,) = reserve("CartPole-v1", "agent_0")
    secrets = {None: 401, "wrong": 401, "é": 401, ticket: 403, TOKEN: 200}
    assert {s: ask(server.web_url, "/metrics", s).status for s in secrets} == secrets
    assert ask(server.web_url, "/health")[:2] == (200, "ok\n")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example:80"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_origins_and_host_names_are_refused_even_with_the_token(server, headers):
    assert ask(server.web_url, "/metrics", TOKEN, headers=headers).status == 403
    with (
        pytest.raises(aiohttp.WSServerHandshakeError, match="403"),
        streamed(server.web_url, "reports", TOKEN, headers=headers),
    ):
        pass


def test_a_tunnel_to_another_local_port_is_served(server):
    headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(server.web_url, "/metrics", TOKEN, headers=headers).status == 200


def test_a_malformed_request_leaves_no_secret_in_the_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.create_connection(("127.0.0.1", urlsplit(server.web_url).port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {TOKEN}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert TOKEN not in caplog.text


def test_a_web_address_beyond_loopback_needs_a_token():
    with pytest.raises(InputError, match=r"can reach 0\.0\.0\.0:0, so it needs a token"):
        marl_server.serve(web="0.0.0.0:0")


def test_a_web_address_in_use_is_named(server):
    address = urlsplit(server.web_url).netloc
    with pytest.raises(TakenError, match=f"the page on {address}: it is in use"):
        marl_server.serve(web=address)


def test_a_certificate_makes_it_https(tmp_path):
    cert, key = self_signed(tmp_path)
    with marl_server.serve(web="127.0.0.1:0", tls_cert=cert, tls_key=key) as server:
        assert server.web_url.startswith("https://127.0.0.1:")
        trust = ssl.create_default_context(cafile=cert)
        assert ask(server.web_url, "/metrics", tls=trust).status == 200


def test_a_server_without_a_web_address_does_not_import_aiohttp():
    code = "import sys, marl_server; marl_server.serve().close(); exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
