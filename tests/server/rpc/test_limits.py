"""Past a limit there is a refusal that names it, and the server goes on."""

import queue
import re
from pathlib import Path

import numpy as np
import pytest

import marl_client
import marl_server
from marl.agent import RandomAgent
from marl.errors import ArenaError, InputError, LimitError
from marl.v1 import play_pb2 as pb
from marl_client.connection import bearer
from marl_client.services import describe
from marl_server.limits import Limits
from tests.e2e.commands import ROOT, wait_until
from tests.server.rpc.calls import PLAY, TOKEN, call, create
from tests.server.toys import ENVS


@pytest.fixture(scope="module")
def limits():
    return {
        "message_bytes": "2MB",
        "nesting": 1,
        "matches": 2,
        "copies": 8,
        "workers": 2,
        "streams": 3,
        "ticket_streams": 2,
        "lesson_bytes": "1MB",
        "results_bytes": 2000,
        "worker_bytes": "1GiB",
        "startup_seconds": 4,
    }


@pytest.fixture
def client(server, matches):
    with marl_client.connect(server.address, token=TOKEN) as client:
        yield client
        client.create_match("Counter", name="after", episodes=1)
        assert client.play(RandomAgent, "after")


def over(limit):
    return pytest.raises(LimitError, match=f"over the limit {limit}=.* in MARL_LIMITS")


@pytest.mark.parametrize(
    ("limit", "env", "settings"),
    [
        ("copies", "Counter", {"copies": 9}),
        ("workers", "Counter", {"copies": 8, "workers": 3}),
        ("nesting", "Greedy", {"kwargs": {"anything": [{"a": 1}]}}),
        ("nesting", "Echo", {"kwargs": {"space": "dict"}}),
        ("worker_bytes", "Greedy", {"kwargs": {"megabytes": 1024}}),
        ("worker_bytes", "Greedy", {"kwargs": {"megabytes": 200}, "copies": 8, "workers": 1}),
        ("startup_seconds", "Greedy", {"kwargs": {"seconds": 1000}}),
    ],
)
def test_a_match_that_asks_too_much_is_refused(client, limit, env, settings):
    with over(limit):
        client.create_match(env, name="m", **settings)


@pytest.mark.parametrize(
    ("count", "limit"), [(100_000, "env_count"), (10_000, "(worker_bytes|startup_seconds)")]
)
def test_too_many_agents_are_refused_at_once_or_under_the_cap_on_memory(connection, count, limit):
    with over(limit):
        describe(connection, "mpe/simple_spread-v4", {"N": count})


def test_workers_and_matches_are_counted_over_the_whole_server(client):
    client.create_match("Counter", name="a", copies=2, workers=2)
    with over("workers"):
        client.make("gymnasium", "Counter")
    client.delete_match("a")
    for name in "ab":
        client.create_match("CartPole-v1", name=name)
    with over("matches"):
        client.create_match("CartPole-v1", name="c")
    client.delete_match("a")


def test_large_messages_and_batches_are_refused_and_change_nothing(client, channel):
    table = client.create_table("t", capacity=4)
    table.remember({"x": np.zeros((1, 600_000), np.uint8)})
    with over("message_bytes"):
        table.remember({"x": np.ones((4, 600_000), np.uint8)})
    with over("lesson_bytes"):
        table.sample(2)
    assert len(table) == 1
    endless = [pb.PlayRequest(part={})] * 2000
    assert "over the limit message_bytes" in call(channel, PLAY, endless)[1]


def test_one_ticket_cannot_take_all_the_streams(channel, matches):
    def hold(secret):
        requests = queue.SimpleQueue()
        stream = channel.stream_stream(PLAY)(iter(requests.get, None), metadata=bearer(secret))
        stream.initial_metadata()
        return requests, stream

    ticket = create(matches)
    held = [hold(ticket), hold(ticket)]
    assert "over the limit ticket_streams" in call(channel, PLAY, [], ticket)[1]
    held.append(hold(TOKEN))
    assert "over the limit streams" in call(channel, PLAY, [])[1]
    assert matches.get("m")
    for requests, _ in held:
        requests.put(None)
    wait_until(lambda: call(channel, PLAY, [], ticket)[0] == "OK")


def test_results_that_nobody_reads_stop_growing_and_the_latest_stay(client, matches):
    client.create_match("Counter", name="m", episodes=100)
    client.play(RandomAgent, "m")
    with over("results_bytes") as refusal:
        next(matches.results("m", 0))
    (page,) = matches.results("m", int(re.search(r"cursor (\d+)", str(refusal.value))[1]))
    assert (page.cursor, page.episodes[-1].step) == (100, 300)


def test_abandoned_matches_and_envs_are_reclaimed_and_those_in_use_are_not():
    with (
        marl_server.serve(envs=ENVS, limits={"abandoned_seconds": 1}) as server,
        marl_client.connect(server.address) as client,
    ):
        state = server._state
        env = client.make("gymnasium", "Counter")
        client.create_match("classic/tictactoe-v3", name="waiting")
        with client.seat("waiting", "player_1"):
            client.create_match("Counter", name="forgotten")
            wait_until(lambda: [m.settings.name for m in state.matches] == ["waiting"])
            wait_until(lambda: len(state.pool) == len(state.pool._idle))
        with pytest.raises(ArenaError, match="lay unused"):
            env.reset()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("copys=3", "no limit 'copys'. Did you mean 'copies'"),
        ("copies", "the limit copies cannot be ''"),
        ("step_seconds=nan", "the limit step_seconds cannot be 'nan'"),
        ("worker_bytes=lots", "the limit worker_bytes cannot be 'lots'"),
    ],
)
def test_a_wrong_limit_is_named(monkeypatch, text, message):
    monkeypatch.setenv("MARL_LIMITS", text)
    with pytest.raises(InputError, match=message):
        marl_server.serve()


def test_given_limits_override_the_environments(monkeypatch):
    monkeypatch.setenv("MARL_LIMITS", "copies=3, worker_bytes=2GiB,")
    limits = Limits.of({"copies": 4})
    assert (limits.copies, limits.worker_bytes) == (4, 2 << 30)


def test_the_manual_lists_every_limit_as_it_is_declared():
    page = Path(ROOT, "docs/shared-server.md").read_text()
    for name, field in Limits.model_fields.items():
        default = getattr(Limits(), name)
        shown = default.human_readable() if name.endswith("bytes") else f"{default:,g}"
        shown = re.sub(r"(\.0)?(?=.iB)", " ", shown, count=1)
        if share := {"table_bytes": "half", "transit_bytes": "a third of"}.get(name):
            shown = f"{share} the machine's memory"
        assert f"| `{name}` | {shown} | {field.description} |" in page
