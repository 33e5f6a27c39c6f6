"""The gRPC frame, over loopback sockets and with the generated stubs."""

import json
import queue
import socket
import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import marl_client
import marl_server
from marl.agent import RandomAgent
from marl.errors import ArenaError, InputError, TakenError
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl_client.connection import Connection, bearer
from marl_client.services import MatchClient
from marl_server.matches import results
from tests.server.rpc.calls import METHODS, TOKEN, create


@pytest.mark.parametrize("path", [path for path in METHODS if METHODS[path].client_streaming])
def test_headers_come_before_the_client_writes(channel, path):
    requests = queue.SimpleQueue()
    call = channel.stream_stream(path)(iter(requests.get, None), metadata=bearer(TOKEN), timeout=10)
    call.initial_metadata()
    assert call.is_active()
    call.cancel()
    requests.put(None)


def test_health_and_reflection_need_no_token(channel):
    check = health_pb2.HealthCheckRequest(service="marl.v1.MatchService")
    assert health_pb2_grpc.HealthStub(channel).Check(check).status == 1
    method = "marl.v1.MatchService.Play"  # Protobuf's own pool finds no method.
    listing, source = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        reflection_pb2.ServerReflectionRequest(**question)
        for question in ({"list_services": ""}, {"file_containing_symbol": method})
    )
    names = {service.name for service in listing.list_services_response.service}
    assert names >= {path.split("/")[1] for path in METHODS}
    assert source.file_descriptor_response.file_descriptor_proto


def test_second_server_cannot_take_the_same_port(server):
    with pytest.raises(TakenError, match="in use"):
        marl_server.serve(server.address)


def test_proxy_is_ignored_for_loopback(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        connection = Connection(server.address, TOKEN)
        assert MatchClient(connection).all() == []
        connection.channel.close()


def test_long_traceback_keeps_its_status_and_its_end(matches):
    with pytest.raises(ArenaError, match="the last words") as raised:
        create(matches, "Wordy", {"at_once": True})
    assert type(raised.value) in (ArenaError, InputError)


def test_lost_connection_ends_the_match_and_watch_reports_it(channel, matches):
    requests = queue.SimpleQueue()
    call = MatchServiceStub(channel).Play(
        iter(requests.get, None), metadata=bearer(create(matches, grace_seconds=0.1))
    )
    reports = matches.watch("m")
    assert not next(reports).started
    requests.put(pb.PlayRequest(join=pb.Join()))
    requests.put(pb.PlayRequest(ready=pb.Ready(about={"agent": "mine"})))
    assert next(call).HasField("start") and next(call).HasField("turn")
    call.cancel()
    requests.put(None)
    *_, last = reports
    assert last.started and last.players[0].about["agent"] == "mine"
    assert last.end == pb.End(reason=pb.End.REASON_LEFT, detail="agent_0 lost its connection")


def test_results_are_paged_without_loss(connection, matches, monkeypatch):
    monkeypatch.setattr(results, "_PAGE_BYTES", 600)
    ticket = create(matches, "Dice", copies=3, episodes=20, record=True)
    marl_client.Client(connection).play(RandomAgent, ticket=ticket)
    pages = list(matches.results("m", 0))
    assert len(pages) > 3 and max(page.ByteSize() for page in pages) < 620
    numbers = [json.loads(record)["episode"] for page in pages for record in page.records]
    assert sorted(numbers) == list(range(20))
    assert sum(some.episode.shape[0] for page in pages for some in page.episodes) == 20
    (rest,) = matches.results("m", pages[-1].cursor)
    assert not rest.episodes and not rest.records
    with pytest.raises(InputError, match="past the end"):
        next(matches.results("m", rest.cursor + 1))


def test_large_state_survives_a_snapshot_and_a_restore(connection, matches):
    state = {"weights": bytes(range(256)) * 20_000, "empty": b""}

    class Stateful(RandomAgent):
        loaded = None

        def save(self):
            return state

        def load(self, state):
            self.loaded = state

    client, ticket = marl_client.Client(connection), create(matches, steps=2, training=True)
    assert client.play(Stateful, ticket=ticket).loaded is None
    files = {}
    for chunk in matches.snapshot("m"):
        files[chunk.path] = files.get(chunk.path, b"") + chunk.data
    matches.delete("m")
    assert matches.restore(files, "next", steps=5).tickets == [ticket]
    assert client.play(Stateful, ticket=ticket).loaded == state
    assert matches.get("next").steps == 5


def test_server_and_client_load_no_torch():
    code = "import sys, marl_client, marl_server; marl_server.serve; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
