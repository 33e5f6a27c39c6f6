"""A player whose connection is cut, by a relay between it and the server."""

import contextlib
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import marl
import marl_client
import marl_server
from marl.agent import RandomAgent
from marl.system import addresses
from marl_arena.checks.client_under_test import Relay
from marl_client.client import open_connection
from marl_client.services import MatchClient
from tests.e2e.commands import wait_until

TICTACTOE = "classic/tictactoe-v3"


@contextlib.contextmanager
def relay(address, allowances):
    """Cuts each connection once it has carried the next number of bytes. Gives the cuts, too."""
    host, port = address.split(":")
    listener, cuts = socket.create_server(("127.0.0.1", 0)), []

    def carry(near, left):
        with near, socket.create_connection((host, port)) as far, contextlib.suppress(OSError):
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while left > 0:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(left)):
                    return
                (far if source is near else near).sendall(data)
                left -= len(data)
            cuts.append(None)

    def accept():
        with contextlib.suppress(OSError):
            for left in allowances:
                threading.Thread(
                    target=carry, args=(listener.accept()[0], left), daemon=True
                ).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}", cuts
        listener.shutdown(socket.SHUT_RDWR)


class Student(RandomAgent):
    lessons = marl.LessonRequest(batch_size=2, warmup=0, rate=0.5, capacity=1000)

    def __init__(self, setup):
        super().__init__(setup)
        self.log = []

    def remember(self, transitions):
        self.log.append(transitions.next_observation.tolist())

    def learn(self, lesson):
        self.log.append(lesson.transitions.observation.tolist())


@pytest.mark.parametrize("pipeline", [False, True])
def test_cuts_change_nothing_that_a_player_sees_does_or_reports(server, client, pipeline):
    def play(address):
        client.create_match(
            "CartPole-v1", name="m", copies=2, steps=200, no_fast=pipeline, pipeline=pipeline
        )
        with marl_client.connect(address) as player:
            log = player.play(Student, "m").log
        match = MatchClient(open_connection(server.address, None)).get("m")
        return log, match.players[0].updates, match.teams[0].rows

    unbroken = play(server.address)
    client.delete_match("m")
    allowances = np.random.default_rng(0).integers(2_000, 7_000, 500).tolist()
    with relay(server.address, allowances) as (address, cuts):
        assert play(address) == unbroken
    assert len(cuts) >= 15


def test_a_player_that_stays_away_past_its_grace_ends_the_match(server, client):
    client.create_match("CartPole-v1", name="m", grace=0.2)
    with (
        relay(server.address, [8_000, *[0] * 500]) as (address, _),
        marl_client.connect(address) as player,
        pytest.raises(marl.ArenaError, match="lost the server"),
    ):
        player.play(RandomAgent, "m")
    *_, last = MatchClient(open_connection(server.address, None)).watch("m")
    assert last.end.detail == "agent_0 lost its connection"


def test_a_seat_that_is_closed_while_it_waits_does_not_rejoin(server, client):
    client.create_match(TICTACTOE, name="m")
    env = client.seat("m", "player_1")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(env.reset)
        matches = MatchClient(open_connection(server.address, None))
        wait_until(lambda: any(player.ready for player in matches.get("m").players))
        env.close()
        with pytest.raises(marl.ArenaError, match="has left"):
            waiting.result(60)
    client.seat("m", "player_1").close()


@pytest.mark.parametrize("token", [None, "t"])
def test_a_player_whose_client_is_closed_says_so(token):
    with marl_server.serve(token=token) as server, ThreadPoolExecutor() as pool:
        with marl_client.connect(server.address, token=token) as client:
            client.create_match(TICTACTOE, name="m")
            waiting = pool.submit(client.seat("m", "player_1").reset)
        with pytest.raises(marl.ArenaError, match="has been closed"):
            waiting.result(60)


def test_a_player_does_not_take_a_new_match_of_the_same_name_for_its_own(server, client):
    client.create_match("CartPole-v1", name="m")
    with (
        contextlib.closing(Relay(addresses.split(server.address)[1])) as cable,
        marl_client.connect(cable.address) as player,
        player.seat("m", "agent_0") as env,
    ):
        env.reset()
        cable.cut()
        client.delete_match("m")
        client.create_match("CartPole-v1", name="m")
        with pytest.raises(marl.ArenaError, match="nor a ticket"):
            env.step(0)
