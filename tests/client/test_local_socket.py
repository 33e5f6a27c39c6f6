"""A `Play` stream whose messages go by a socket that the server has given out."""

import socket
from contextlib import ExitStack, closing

import numpy as np
import pytest

import marl_client
import marl_server
from marl.errors import InputError, NotFoundError, OutOfOrderError
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_env, encode_groups
from marl.wire.parts import LENGTH
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess
from marl_client.connection import ConnectionLostError
from marl_client.services import MatchClient, match_settings
from marl_client.stream import PlayStream
from tests.client.test_rejoining import Student
from tests.e2e import bots
from tests.e2e.commands import wait_until
from tests.server.toys import ENVS


@pytest.fixture
def connection(server, client):
    with ExitStack() as stack:
        own = stack.enter_context(marl_client.connect(server.address))._connection
        own.local = stack.enter_context(server._state.sockets.pair())
        yield own


def joined(client, connection):
    client.create_match("CartPole-v1", name="m", steps=3)
    stream = PlayStream(connection, None)
    stream.send(pb.PlayRequest(join=pb.Join(match="m")))
    assert stream.receive().start.match == "m"
    return closing(stream)


@pytest.mark.parametrize("broken_at", [None, 20])
def test_the_match_is_as_over_grpc_even_if_the_socket_breaks(client, connection, broken_at):
    local, state = connection.local[1], np.random.default_rng(0).bytes(5 << 20)

    class Clumsy(Student):
        def act(self, rows):
            if self.step == broken_at:
                local.shutdown(socket.SHUT_RDWR)
            return super().act(rows)

        def save(self):
            return {"weights": state}

    def play(player, agent):
        client.create_match("CartPole-v1", name="m", copies=2, steps=100)
        log, matches = player.play(agent, "m").log, MatchClient(client._connection)
        saved = b"".join(c.data for c in matches.snapshot("m") if c.path.endswith("weights"))
        joins = matches.get("m").players[0].joins
        return log, saved, joins

    over_grpc = play(client, Student)[0]
    client.delete_match("m")
    joins = 2 if broken_at else 1
    assert play(marl_client.Client(connection), Clumsy) == (over_grpc, state, joins)
    assert local.fileno() == -1


def joins_to_finish(server, client, agent, logs):
    """How often an agent's process, which is given a socket, joins to play a short match."""
    matches = MatchClient(client._connection)
    settings = match_settings(name="m", env=encode_env("Counter", {}), steps=3)
    settings.players.extend(encode_groups([["agent_0"]]))
    (ticket,) = matches.create(settings).tickets
    spec, sockets = AgentSpec(("agent_0",), names.parse(agent)), server._state.sockets
    process = AgentProcess(spec, server.address, ticket, logs, threads=1, sockets=sockets)
    try:
        assert process.exited(60) and not process.failure()
        assert not sockets._waiting
    finally:
        process.kill()
    match = matches.get("m")
    assert match.end.reason == pb.End.REASON_FINISHED, match.end.detail
    return match.players[0].joins


def test_an_agents_forked_child_cannot_leave_its_match(server, client, tmp_path):
    assert joins_to_finish(server, client, f"{bots.__file__}:Forker", tmp_path) == 1


def test_a_programs_default_timeout_reaches_no_socket_of_a_worker_or_an_agent(tmp_path):
    socket.setdefaulttimeout(60)
    try:
        with marl_server.serve(envs=ENVS) as server, marl_client.connect(server.address) as client:
            assert joins_to_finish(server, client, "random", tmp_path) == 1
    finally:
        socket.setdefaulttimeout(None)


def test_a_refusal_comes_with_its_status(client, connection):
    with (
        joined(client, connection) as stream,
        pytest.raises(OutOfOrderError, match="after the Join"),
    ):
        stream.send(pb.PlayRequest(join=pb.Join()))
        stream.receive()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(LENGTH.pack(1 << 30), "must come in parts"), (LENGTH.pack(1) + b"\xff", "not its request")],
)
def test_bytes_that_are_no_message_are_refused(client, connection, data, cause):
    local = connection.local[1]
    with joined(client, connection) as stream, pytest.raises(InputError, match=cause):
        local.sendall(data)
        stream.receive()


def test_the_end_of_the_call_ends_the_stream_on_both_sides(client, connection):
    with joined(client, connection) as stream:
        stream._call.cancel()
        with pytest.raises(ConnectionLostError):
            stream.receive()
        wait_until(lambda: not MatchClient(client._connection).get("m").players)


def test_a_key_that_was_not_given_out_is_refused(client, connection):
    client.create_match("CartPole-v1", name="m")
    connection.local = "guess", connection.local[1]
    with closing(PlayStream(connection, None)) as stream, pytest.raises(NotFoundError):
        stream.receive()
