"""The server's side of scripted matches: it makes up rows, and checks the client's answers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from marl import actions, batch, spaces
from marl.batch import Array
from marl.description import EnvDescription, Seat
from marl.rows import Rows
from marl.spaces import Space
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_description, encode_seat
from marl.wire.play import decode_decision, write_rows
from marl.wire.spaces import encode_leaves, encode_space
from marl_arena.checks.client_under_test import ClientUnderTest, ProtocolViolation
from marl_server.matches.player import NAME, NAME_RULE


class ScriptedMatches:
    """An Act is checked by the same code as in a real match, so any legal move passes."""

    def __init__(self, client: ClientUnderTest) -> None:
        self.client = client
        self._rng = np.random.default_rng(0)
        self._matches = itertools.count(1)
        self._start = pb.Start()
        self._seats: dict[str, Seat] = {}
        self._state_space: Space | None = None
        self._tick = 0

    def start(
        self, *seats: Seat, copies: int = 1, state_space: Space | None = None, **fields: Any
    ) -> None:
        """Begin a match, after ending the one before. `fields` are those of `Start`."""
        if not self.client.joined:
            self.client.accept()
        if self._start.match:
            self.end(more=True)
        self._seats = {seat.name: replace(seat, index=index) for index, seat in enumerate(seats)}
        self._state_space, self._tick = state_space, 0
        apart = tuple((name,) for name in self._seats)
        env = EnvDescription(
            "check", {}, "parallel", self._seats, apart, apart, True, False, state_space
        )
        self._start = pb.Start(
            match=f"check-{(number := next(self._matches))}",
            env=encode_description(env),
            seats=map(encode_seat, self._seats.values()),
            state_space=None if state_space is None else encode_space(state_space),
            state_leaves=() if state_space is None else encode_leaves(state_space),
            copies=copies,
            seed=number,
            ticket=self.client.ticket,
            grace_seconds=self.client.timeout,
            **fields,
        )
        self._send_start()

    def rejoin(self) -> None:
        """Wait for a client that has been dropped to take its seats again."""
        self.client.accept()
        self._send_start()

    def end(self, *, more: bool) -> None:
        self.client.send(pb.PlayResponse(end=pb.End(reason=pb.End.REASON_FINISHED, more=more)))

    def rows(
        self,
        seat: Seat,
        copy: Sequence[int] | None = None,
        *,
        episode: Sequence[int] | None = None,
        move: int | Sequence[int] = 0,
        endings: str = "",
    ) -> Rows:
        """By default an acting row for each copy.

        `endings` has a letter for each row: it acts (.), is terminated (x) or truncated (t), or
        is void (v).
        """
        copies = np.array(range(self._start.copies) if copy is None else copy, np.int32)
        count, state_space = len(copies), self._state_space
        ending = np.array(list(endings or "." * count))
        acts, void = ending == ".", ending == "v"
        observation = actions.sample(seat.observation_space, count, None, self._rng)
        batch.put(observation, void, spaces.zeros(seat.observation_space, int(void.sum())))
        return Rows(
            seat=seat.name,
            copy=copies,
            episode=np.array(copies if episode is None else episode, np.int64),
            move=np.full(count, move, np.int32),
            observation=observation,
            mask=self._narrow_mask(seat, count) & acts[:, None] if seat.masked else None,
            reward=np.where(ending == "x", 1.0, 0.0),
            terminated=ending == "x",
            truncated=ending == "t",
            void=void,
            acts=acts,
            state=None if state_space is None else spaces.zeros(state_space, count),
        )

    def compose(self, *rows: Rows, skip: int = 0) -> pb.PlayResponse:
        """The next turn, after `skip` ticks in which the player had none."""
        self._tick += 1 + skip
        response = pb.PlayResponse(turn=pb.Turn(tick=self._tick, step=self._tick - 1))
        for given in rows:
            write_rows(response.turn.rows.add(), given, self._seats[given.seat], self._state_space)
        return response

    def turn(self, *rows: Rows, skip: int = 0) -> None:
        self.client.send(self.compose(*rows, skip=skip))
        self.expect_act(*rows)

    def play(self, turns: int) -> None:
        """Turns in which every seat acts in every copy."""
        for move in range(turns):
            self.turn(*(self.rows(seat, move=move) for seat in self._seats.values()))

    def expect_act(self, *rows: Rows) -> pb.Act:
        """Receive and check the Act for the open turn, which has these rows."""
        act = self.client.receive("act").act
        if act.tick != self._tick:
            raise ProtocolViolation(
                f"its Act is for tick {act.tick}, but the open turn is {self._tick}"
            )
        acting = {given.seat: given.acting() for given in rows if given.acts.any()}
        if sorted(named := [spec.seat for spec in act.actions]) != sorted(acting):
            raise ProtocolViolation(
                f"its Act has actions for {named}, but the seats with acting rows are {[*acting]}"
            )
        for spec in act.actions:
            decode_decision(spec, self._seats[spec.seat], acting[spec.seat])
            if spec.resign:
                raise ProtocolViolation(
                    f"seat {spec.seat} resigned, so its actions cannot be judged"
                )
        return act

    def save(self) -> Mapping[str, bytes]:
        self.client.send(pb.PlayResponse(save=pb.Save(tick=self._tick)))
        state = dict(self.client.receive("saved").saved.state)
        for name in state:
            if not NAME.fullmatch(name):
                raise ProtocolViolation(f"{name!r} cannot name saved state: {NAME_RULE}")
        return state

    def _send_start(self) -> None:
        self.client.send(pb.PlayResponse(start=self._start))
        self.client.receive("ready")

    def _narrow_mask(self, seat: Seat, count: int) -> Array:
        """One legal choice per element, so that a client which misreads it cannot be lucky."""
        sizes = np.ravel(getattr(seat.action_space, "nvec", spaces.mask_size(seat.action_space)))
        return np.hstack([np.eye(n, dtype=bool)[self._rng.integers(n, size=count)] for n in sizes])
