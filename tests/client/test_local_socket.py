"""A `Play` stream whose messages go by a socket that the server has given out."""

import socket
from contextlib import ExitStack, closing

import numpy as np
import pytest

import marl_client
from marl.errors import InputError, NotFoundError, OutOfOrderError
from marl.v1 import play_pb2 as pb
from marl.wire.parts import LENGTH
from marl_client.connection import ConnectionLostError
from marl_client.services import MatchClient
from marl_client.stream import PlayStream
from tests.client.test_rejoining import Student
from tests.e2e.commands import wait_until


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
