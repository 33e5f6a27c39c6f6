"""Tournaments on real workers, with no socket, and entrants that do as a test says.

An entrant answers before the loop looks at its timers, so it is late only on purpose.
"""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.agent import Decision
from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl.v1 import tournament_pb2
from marl.wire.envs import decode_seats, encode_env
from marl.wire.play import decode_rows, write_decision
from marl_server.sessions.session import Session
from marl_server.tournaments.registry import TournamentRegistry
from tests.server.toys import ENVS

TICTACTOE = "classic/tictactoe-v3"
TOYS = {name: f"tests.server.tournaments.toys:{name}" for name in ("Bids", "Brittle", "Sticky")}


class Drop(Exception):
    """Raised by a policy: its entrant loses its stream."""


class Silence(Exception):
    """Raised by a policy: its entrant answers only once its match has ended."""


def lowest(rows):
    return rows.mask.argmax(axis=1)


def highest(rows):
    return rows.mask.shape[1] - 1 - rows.mask[:, ::-1].argmax(axis=1)


def always(action):
    return lambda rows: np.full(len(rows), action)


def raising(error):
    def policy(rows):
        raise error

    return policy


@dataclass
class Bot:
    policy: Any = lowest
    """None for one that never joins."""
    supervised: bool = False
    only: tuple[str, ...] = ()
    sha256: str = ""
    loads: bool = True
    rejoins: bool = True
    received: list[pb.PlayResponse] = field(default_factory=list)
    rows: list = field(default_factory=list)

    async def play(self, entrant):
        while self.policy:
            session = Session(entrant)
            session.receive(pb.PlayRequest(join=pb.Join()))
            try:
                return await self._answer(session)
            except (Drop, ArenaError):
                session.close("lost its connection")
                if not self.rejoins:
                    return None
        return None

    async def _answer(self, session):
        owed = None
        async for response in session.responses():
            self.received.append(response)
            if response.HasField("start"):
                self._seats = decode_seats(response.start.seats)
                ready = pb.PlayRequest(ready=pb.Ready())
                owed = None if self.loads else ready
                if self.loads:
                    session.receive(ready)
            elif response.HasField("turn") and not owed:
                try:
                    session.receive(self._act(response.turn))
                except Silence:
                    owed = pb.PlayRequest(act=pb.Act(tick=response.turn.tick))
            elif response.HasField("end") and owed:
                session.receive(owed)

    def _act(self, turn):
        request = pb.PlayRequest(act=pb.Act(tick=turn.tick))
        for message in turn.rows:
            self.rows.append(rows := decode_rows(message, self._seats[message.seat], None))
            if acting := rows.acting():
                decision = self.policy(acting)
                decision = decision if isinstance(decision, Decision) else Decision(decision)
                write_decision(request.act.actions.add(), decision, self._seats[rows.seat])
        return request


class Field:
    def __init__(self, stage, data=None):
        self.stage = stage
        self.tournaments = TournamentRegistry(stage.pool, ENVS | TOYS, data)
        self._playing = []

    def create(self, env, bots, kwargs=None, *, move_seconds=None, **settings):
        usual = {"name": "t", "blocks": 2, "seed": 0, "concurrency": 1, "wait_seconds": 1e6}
        settings = tournament_pb2.TournamentSettings(
            env=encode_env(env, kwargs or {}),
            clock=pb.Clock(move_seconds=move_seconds) if move_seconds else None,
            **usual | settings,
        )
        return self.stage.wait(self.tournaments.create(settings, _entries(bots)))

    def resume(self, bots, blocks=0, remove=()):
        return self.stage.wait(self.tournaments.resume("t", _entries(bots), blocks, remove))

    def update(self, bots, retire=()):
        return self.stage.wait(self.tournaments.update_ladder("t", _entries(bots), retire))

    def play(self, env, bots, kwargs=None, **settings):
        return self.finish(self.create(env, bots, kwargs, **settings), bots)

    def finish(self, tournament, bots, until=None):
        """Let the bots play, until the tournament ends or the condition holds."""

        async def run():
            entrants = tournament.entrants
            tasks = [asyncio.create_task(bot.play(entrants[name])) for name, bot in bots.items()]
            self._playing += tasks
            while not (tournament.end or (until and until())):
                await asyncio.sleep(0.002)
            if tournament.end:
                await asyncio.gather(*tasks)

        self.stage.wait(run())
        return tournament

    def close(self):
        self.stage.wait(self.tournaments.close())
        for task in self._playing:
            self.stage.call(task.cancel)
        self.stage.wait(self.stage.pool.settle())


def _entries(bots):
    return [
        tournament_pb2.Entrant(
            name=name, supervised=bot.supervised, only=bot.only, sha256=bot.sha256
        )
        for name, bot in bots.items()
    ]


def records(tournament):
    """Each game with its record."""
    texts = tournament.store.records([game.id for game in tournament.games], 1 << 30)
    return list(zip(tournament.games, map(json.loads, texts), strict=True))


def faults(tournament):
    """Each forfeit's entrant and fault."""
    return [
        (game.seats[seat], forfeit.fault)
        for game in tournament.games
        for seat, forfeit in game.forfeits.items()
    ]
