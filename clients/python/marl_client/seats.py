"""One seat of a match as a Gymnasium env, for single-agent libraries such as Stable-Baselines3."""

import contextlib
import threading
import time
import warnings
from dataclasses import replace
from typing import Any

import grpc
import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from marl import batch, spaces
from marl.actions import ActionError, sample
from marl.agent import Decision
from marl.batch import Array, Batch
from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.rows import Rows, concatenate
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2 import GetMatchRequest
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.envs import decode_seats
from marl.wire.play import decode_decision, decode_rows, write_decision
from marl.wire.spaces import decode_space
from marl_client.connection import Connection
from marl_client.services import MatchClient
from marl_client.stream import ReconnectingStream

Info = dict[str, Any]
WARN_SECONDS = 10.0
_ASK_SECONDS = 10.0
_READY = pb.PlayRequest(ready=pb.Ready(about={"agent": "a seat env"}))


class SeatStream:
    """One seat's `Play` stream, for a caller that pulls rows instead of being called with them."""

    def __init__(self, connection: Connection, stream: ReconnectingStream, join: pb.Join) -> None:
        self._connection, self._stream = connection, stream
        stream.send(pb.PlayRequest(join=join))
        try:
            self._start = start = stream.receive().start
        except BaseException:
            stream.close()
            raise
        self._match = start.match.partition("/")[0]
        self._closed = threading.Event()
        self._waiting_since: float | None = None
        self._tick, self._end = 0, pb.End()
        self.asked: Rows | None = None
        """The rows that wait for an answer."""
        self._open: Rows | None = None  # The latest that were asked, answered or not.
        if len(start.seats) != 1 or not (join.whole or start.copies == 1):
            self.close()
            raise InputError(
                f"a seat env plays one seat, and {list(join.seats)} names {len(start.seats)}"
                if len(start.seats) != 1
                else f"match {start.match!r} has {start.copies} copies. Use seat_vector()."
            )
        (self.seat,) = decode_seats(start.seats).values()
        self.copies = start.copies
        self._state = decode_space(start.state_space) if start.HasField("state_space") else None
        stream.send(_READY)
        threading.Thread(target=self._warn_if_stuck, daemon=True).start()

    @property
    def failure(self) -> str:
        """Why the match has failed, if it has."""
        return f"since {self._end.detail}" if self._end.reason == pb.End.REASON_FAILED else ""

    def pull(self) -> Rows:
        """The next turn's rows. Raises ArenaError once the match has ended.

        After the server's restart, void rows for the episodes that were open come first.
        """
        lost: list[Rows] = []
        while not self._end.reason:
            self._waiting_since = time.monotonic()
            try:
                response = self._stream.receive()
            finally:
                self._waiting_since = None
            if response.HasField("turn"):
                rows = decode_rows(response.turn.rows[0], self.seat, self._state)
                self._tick, self.asked = response.turn.tick, rows.acting() or None
                if not self.asked:
                    self._stream.send(pb.PlayRequest(act=pb.Act(tick=self._tick)))
                self._open = self.asked
                return concatenate([*lost, rows])
            if response.HasField("start"):
                lost = [_voided(self._open)] if self._open else lost
                self._stream.send(_READY)
            elif response.HasField("save"):
                self._stream.send(pb.PlayRequest(saved=pb.Saved()))
            elif response.HasField("rejected"):
                self.asked = self._open
                raise ActionError(response.rejected.reason)
            elif response.HasField("end") and not response.end.more:
                self._end = response.end
        raise ArenaError(f"match {self._match!r} has ended: {self._end.detail}")

    def play_out(self) -> None:
        """If the match has reached its budget, send the last answers, which it waits for."""
        if self._end.reason or not self._budget_is_reached():
            return
        with contextlib.suppress(ArenaError):
            while True:
                if self.asked:
                    self.resign()
                self.pull()

    def answer(self, actions: Batch, resign: Array | None = None) -> None:
        """Send actions for `asked`. A wrong one raises, and the rows can be answered again."""
        assert self.asked
        request = pb.PlayRequest(act=pb.Act(tick=self._tick))
        message = request.act.actions.add(hold=resign is not None and not resign.all())
        write_decision(message, Decision(actions, resign=resign), self.seat)
        decode_decision(message, self.seat, self.asked)
        self._stream.send(request)
        self.asked = None

    def resign(self, which: Array | None = None) -> None:
        """Give up the episodes of `asked`, or some of them. The other rows are asked again."""
        rows = self.asked
        assert rows
        ignored = sample(self.seat.action_space, len(rows), rows.mask, np.random.default_rng(0))
        self.answer(ignored, np.ones(len(rows), bool) if which is None else which)

    def close(self) -> None:
        """Leave. A match that has reached its budget is first played out, so that it finishes."""
        if self._closed.is_set():
            return
        try:
            if not self._waiting_since:
                self.play_out()
        finally:
            self._closed.set()
            self._stream.send(pb.PlayRequest(leave=pb.Leave()))
            self._stream.close()

    def _budget_is_reached(self) -> bool:
        """Asked once, with no retry, so that `close` does not wait for a server that has gone."""
        with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed.
            ask = MatchServiceStub(self._connection.channel).GetMatch
            match = ask(GetMatchRequest(name=self._match), timeout=_ASK_SECONDS).match
            budget, episodes = match.settings, match.episodes + match.voided
            return 0 < budget.steps <= match.steps or 0 < budget.episodes <= episodes
        return False

    def _warn_if_stuck(self) -> None:
        warned = None
        while not self._closed.wait(WARN_SECONDS / 20):
            since = self._waiting_since
            if since and since != warned and time.monotonic() - since > WARN_SECONDS:
                warned, match = since, self._match
                warnings.warn(
                    f"{self.seat.name} has waited {WARN_SECONDS:g} s for {self._awaited()} in "
                    f"match {match!r}. Each other seat needs another thread or process.",
                    stacklevel=1,
                )

    def _awaited(self) -> str:
        others = [seat.name for seat in self._start.env.seats if seat.name != self.seat.name]
        with contextlib.suppress(ArenaError, ValueError):  # A ticket may not ask.
            players = MatchClient(self._connection).get(self._match).players
            idle = {seat for p in players if p.ready and not p.asked for seat in p.seats}
            others = [name for name in others if name not in idle]
        return ", ".join(others) or "the env"


class SeatEnv(gymnasium.Env[Any, Any]):
    """A step lasts until the seat's next move, and its reward is all that the seat earned."""

    def __init__(self, stream: SeatStream) -> None:
        self._stream = stream
        self.observation_space = stream.seat.observation_space
        self.action_space = stream.seat.action_space
        self._latest: Rows | None = None  # While an episode is being played.

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Resigns an unfinished episode, and skips any in which the seat never moves.

        The match's seed decides the episodes, so `seed` does not.
        """
        super().reset(seed=seed)
        self._latest = _begin(self._stream)
        return self._observation(self._latest)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        before = _require(self._latest)
        self._stream.answer(_as_batch(self._stream, [action]))
        row = self._stream.pull()[:1]
        reward = float(_earned(before, row)[0])
        self._latest = row if row.acts[0] else None
        if row.void[0]:
            self._stream.play_out()
        observation, info = self._observation(before if row.void[0] else row)
        terminated, truncated = bool(row.terminated[0]), bool(row.truncated[0] or row.void[0])
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> Array:
        """Which actions are legal now."""
        mask: Array = _masks(self._stream, _require(self._latest))[0]
        return mask

    def close(self) -> None:
        """Leave the match, which ends it."""
        self._stream.close()

    def _observation(self, row: Rows) -> tuple[Any, Info]:
        (observation,) = spaces.unstack(
            self.observation_space, batch.apply(np.copy, row.observation)
        )
        return observation, {} if row.info is None else dict(row.info[0])


class SeatVectorEnv(VectorEnv):  # Not generic before Gymnasium 1.0.
    """The seat in every copy. An episode that ends is reset in the same step."""

    def __init__(self, stream: SeatStream) -> None:
        self._stream, self.num_envs = stream, stream.copies
        modes = getattr(gymnasium.vector, "AutoresetMode", str)  # Gymnasium 1.0 has none.
        self.autoreset_mode = modes("SameStep")
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = stream.seat.observation_space
        self.single_action_space = stream.seat.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._latest: Rows | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Resigns the unfinished episodes: all, or those in `options["reset_mask"]`."""
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask")
        if chosen is not None:
            chosen = np.asarray(chosen)
            if chosen.shape != (self.num_envs,) or chosen.dtype != bool:
                raise InputError(f"reset_mask must be {self.num_envs} booleans, not {chosen!r}")
        self._latest = self._whole(_begin(self._stream, chosen))
        return self._latest.observation, self._infos(self._latest)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        before = _require(self._latest)
        self._stream.answer(actions)
        rows, self._latest = self._stream.pull(), None
        if rows.void.any():
            self._stream.play_out()
        self._latest = now = self._whole(self._stream.asked)
        first = rows[np.unique(rows.copy, return_index=True)[1]]  # Each copy's first row.
        batch.put(first.observation, first.void, before[first.void].observation)
        infos = self._infos(now)
        if len(ended := np.flatnonzero(~first.acts)):
            finals = spaces.unstack(self.single_observation_space, first[ended].observation)
            for copy, observation in zip(ended.tolist(), finals, strict=True):
                info = {} if first.info is None else first.info[copy]
                self._add_info(infos, {"final_obs": observation, "final_info": info}, copy)
        return (
            now.observation,
            _earned(before, first),
            first.terminated,
            first.truncated | first.void,
            infos,
        )

    def action_masks(self) -> Array:
        """Which actions are legal now, as [copies, actions]."""
        return _masks(self._stream, _require(self._latest))

    def close_extras(self, **_: Any) -> None:
        self._stream.close()

    def _whole(self, rows: Rows | None) -> Rows:
        if rows is None or len(rows) < self.num_envs:
            why = self._stream.failure or "or has no episode left for some of its copies"
            raise ArenaError(f"the match has ended, {why}")
        return rows

    def _infos(self, rows: Rows) -> Info:
        infos: Info = {}
        for copy, info in enumerate(() if rows.info is None else rows.info):
            self._add_info(infos, info, copy)
        return infos


def _begin(stream: SeatStream, chosen: Array | None = None) -> Rows:
    """The rows after the chosen copies, by default all, have begun new episodes."""
    if stream.asked and chosen is None and stream.asked.move.any():
        stream.resign()
    elif stream.asked and chosen is not None and (begun := (stream.asked.move > 0) & chosen).any():
        stream.resign(begun)
    while not stream.asked:
        stream.pull()
    return stream.asked


def _voided(rows: Rows) -> Rows:
    no, reward = np.zeros(len(rows), bool), np.zeros(len(rows))
    return replace(rows, move=rows.move + 1, reward=reward, void=~no, acts=no)


def _earned(before: Rows, after: Rows) -> Array:
    """A step's reward. Any reward before the first move is added to it, so returns are whole."""
    earned: Array = after.reward + np.where(before.move == 0, before.reward, 0.0)
    return earned


def _masks(stream: SeatStream, rows: Rows) -> Array:
    shape = (len(rows), spaces.mask_size(stream.seat.action_space))
    return np.ones(shape, bool) if rows.mask is None else rows.mask.copy()


def _as_batch(stream: SeatStream, actions: list[Any]) -> Batch:
    try:
        return spaces.stack(stream.seat.action_space, actions)
    except (LookupError, TypeError, ValueError):
        return actions  # Encoding the action will refuse it, with a clearer error.


def _require(rows: Rows | None) -> Rows:
    if rows is None:
        raise OutOfOrderError("no episode is under way: call reset() first")
    return rows
