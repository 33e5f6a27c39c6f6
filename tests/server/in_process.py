"""Matches on real workers, with no socket. The event loop runs only while a test calls into it."""

import asyncio
from collections import Counter

import numpy as np

from marl.agent import Decision, LessonRequest
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_seats, encode_env, encode_groups
from marl.wire.play import decode_rows, encode_request, write_decision
from marl.wire.tensors import decode_tensor, decode_tensors
from marl_server.limits import Limits
from marl_server.matches.registry import MatchParticipant, MatchRegistry
from marl_server.sessions.session import Session
from marl_server.tables.registry import TableRegistry
from marl_server.workers.pool import WorkerPool
from tests.server.toys import ENVS


def ones(rows):
    return np.ones(len(rows), np.int64)


def lessons(**changes):
    return encode_request(
        LessonRequest(**{"batch_size": 16, "capacity": 100, "warmup": 0} | changes)
    )


class InProcessServer:
    def __init__(self, **limits):
        self._runner = asyncio.Runner()
        self.pool, self.tables = WorkerPool(Limits(**limits)), TableRegistry(Limits(**limits))
        self.matches = MatchRegistry(self.pool, self.tables, ENVS)

    def wait(self, awaitable):
        return self._runner.run(asyncio.wait_for(awaitable, 60))

    def call(self, function, *arguments):
        async def on_the_loop():
            return function(*arguments)

        return self.wait(on_the_loop())

    def create(self, env, kwargs=None, *, teams=(), players=(), **settings):
        settings = match_pb2.MatchSettings(
            env=encode_env(env, kwargs or {}),
            teams=encode_groups(teams),
            players=encode_groups(players),
            **{"name": "m", "workers": 1, "training": True} | settings,
        )
        return self.wait(self.matches.create(settings))

    def join(self, *seats, match="m", ticket=None, whole=False):
        player = ScriptedPlayer(self, ticket)
        player.send(join=pb.Join() if ticket else pb.Join(match=match, seats=seats, whole=whole))
        player.start = player.receive().start
        player.seats = decode_seats(player.start.seats)
        return player

    def seat(self, *seats, wants=None, match="m", ticket=None, policy=ones, whole=False):
        """Join, and be ready."""
        player = self.join(*seats, match=match, ticket=ticket, whole=whole)
        player.policy = policy
        player.send(ready=pb.Ready(lessons=wants))
        return player

    def play_out(self, *players):
        async def together():
            await asyncio.gather(*(player.play_out() for player in players))

        self.wait(together())

    def clear(self):
        """Delete all matches, and wait until their workers are free."""
        for match in self.matches:
            self.call(self.matches.delete, match.settings.name)
        self.wait(self.pool.settle())

    def close(self):
        self.wait(self.pool.close())
        self._runner.close()


class ScriptedPlayer:
    """A player that does as the test says, and keeps all that it is sent."""

    def __init__(self, stage, ticket=None):
        self._stage = stage
        self.session = Session(
            MatchParticipant(stage.matches, stage.matches.holder(ticket) if ticket else None)
        )
        self._responses = self.session.responses()
        self.policy, self.state = ones, {}
        self.kinds, self.turns, self.end = [], [], None

    def send(self, **message):
        self._stage.call(self.session.receive, pb.PlayRequest(**message))

    def receive(self):
        return self._stage.wait(self._receive())

    def answer(self, **more):
        """The Act that the policy gives for the latest turn."""
        act = pb.Act(tick=self.turns[-1].tick, **more)
        for rows in self.rows_of(self.turns[-1]):
            if acting := rows.acting():
                decision = self.policy(acting)
                decision = decision if isinstance(decision, Decision) else Decision(decision)
                write_decision(act.actions.add(), decision, self.seats[rows.seat])
        return act

    def take_turn(self, **more):
        turn = self.receive().turn
        self.send(act=self.answer(**more))
        return turn

    async def play_out(self):
        while not self.end:
            response = await self._receive()
            assert not response.HasField("rejected"), response.rejected.reason
            if response.HasField("turn"):
                self.session.receive(pb.PlayRequest(act=self.answer()))
            elif response.HasField("save"):
                self.session.receive(pb.PlayRequest(saved=pb.Saved(state=self.state)))

    def rows_of(self, turn):
        return [decode_rows(rows, self.seats[rows.seat], None) for rows in turn.rows]

    def column(self, name):
        """One column of all the rows that it was sent."""
        every = (rows for turn in self.turns for rows in self.rows_of(turn))
        return [value for rows in every for value in getattr(rows, name).tolist()]

    def finals(self):
        """How its episodes ended, "void" or "ended", once each has had exactly one final row."""
        episode, acts, void = map(self.column, ("episode", "acts", "void"))
        finals = [(e, v) for e, a, v in zip(episode, acts, void, strict=True) if not a]
        assert Counter(e for e, _ in finals) == Counter(set(episode))
        return {e: "void" if v else "ended" for e, v in finals}

    def taught(self, name):
        """One column of all its lessons."""
        given = [turn.lessons for turn in self.turns if turn.HasField("lessons")]
        return np.concatenate([decode_tensors(some.columns)[name] for some in given])

    async def _receive(self):
        response = await anext(self._responses)
        self.kinds.append(response.WhichOneof("message"))
        if response.HasField("turn"):
            self.turns.append(response.turn)
        elif response.HasField("end"):
            self.end = response.end
        return response


def returns(match):
    """Each finished episode's returns, by its number."""
    found = {}
    for some in match.ticks.results.page(0).episodes:
        numbers, totals = decode_tensor(some.episode), decode_tensor(some.returns)
        found |= zip(numbers.tolist(), totals.tolist(), strict=True)
    return found
