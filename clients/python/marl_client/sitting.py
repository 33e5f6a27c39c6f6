"""One seat of a match, for a caller that pulls rows instead of being called with them."""

import contextlib
import threading
import time
import warnings

import grpc
import numpy as np

from marl import spaces
from marl.actions import ActionError
from marl.agent import Decision
from marl.batch import Batch
from marl.errors import ArenaError, InputError
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2 import GetMatchRequest
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.decisions import decode_decision, write_decision
from marl.wire.envs import decode_seats
from marl.wire.rows import decode_rows
from marl.wire.spaces import decode_space
from marl_client.connection import Connection
from marl_client.matches import Matches
from marl_client.rejoining import RejoiningStream

WARN_SECONDS = 10.0
_ASK_SECONDS = 10.0


class Sitting:
    def __init__(self, connection: Connection, stream: RejoiningStream, join: pb.Join) -> None:
        self._connection, self._stream = connection, stream
        stream.send(pb.PlayRequest(join=join))
        try:
            self._start = start = stream.receive().start
        except BaseException:
            stream.close()
            raise
        self._closed = threading.Event()
        self._waiting_since: float | None = None
        self._tick, self._end = 0, pb.End()
        self.asked: Rows | None = None
        """The rows that wait for an answer."""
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
        stream.send(pb.PlayRequest(ready=pb.Ready(about={"agent": "a seat env"})))
        threading.Thread(target=self._watch, daemon=True).start()

    def pull(self) -> Rows:
        """The next turn's rows. Raises ArenaError once the match has ended."""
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
                return rows
            if response.HasField("save"):
                self._stream.send(pb.PlayRequest(saved=pb.Saved()))
            elif response.HasField("rejected"):
                raise ActionError(response.rejected.reason)
            elif response.HasField("end"):
                self._end = response.end
        raise ArenaError(f"match {self._start.match!r} has ended: {self._end.detail}")

    def see_out(self) -> None:
        """If the match has reached its budget, give the last answers, which it waits for."""
        if self._end.reason or not self._budget_is_reached():
            return
        with contextlib.suppress(ArenaError):
            while True:
                if self.asked:
                    self.resign()
                self.pull()

    def answer(self, actions: Batch, resign: bool = False) -> None:
        """A wrong action raises, and the rows still wait."""
        assert self.asked
        request = pb.PlayRequest(act=pb.Act(tick=self._tick))
        decision = Decision(actions, resign=np.ones(len(self.asked), bool) if resign else None)
        write_decision(message := request.act.actions.add(), decision, self.seat)
        decode_decision(message, self.seat, self.asked)
        self._stream.send(request)
        self.asked = None

    def resign(self) -> None:
        assert self.asked
        self.answer(spaces.zeros(self.seat.action_space, len(self.asked)), resign=True)

    def close(self) -> None:
        """Leave. A match that has reached its budget is let finish, or it would have failed."""
        if self._closed.is_set():
            return
        try:
            if not self._waiting_since:
                self.see_out()
        finally:
            self._closed.set()
            self._stream.send(pb.PlayRequest(leave=pb.Leave()))
            self._stream.close()

    def _budget_is_reached(self) -> bool:
        """Asked once, with no retry, so that `close` does not wait for a server that has gone."""
        with contextlib.suppress(grpc.RpcError, ValueError):  # The latter: the client is closed.
            ask = MatchServiceStub(self._connection.channel).GetMatch
            match = ask(GetMatchRequest(name=self._start.match), timeout=_ASK_SECONDS).match
            budget, episodes = match.settings, match.episodes + match.voided
            return 0 < budget.steps <= match.steps or 0 < budget.episodes <= episodes
        return False

    def _watch(self) -> None:
        warned = None
        while not self._closed.wait(WARN_SECONDS / 20):
            since = self._waiting_since
            if since and since != warned and time.monotonic() - since > WARN_SECONDS:
                warned, match = since, self._start.match
                warnings.warn(
                    f"{self.seat.name} has waited {WARN_SECONDS:g} s for {self._awaited()} in "
                    f"match {match!r}. Each other seat needs another thread or process.",
                    stacklevel=1,
                )

    def _awaited(self) -> str:
        others = [seat.name for seat in self._start.env.seats if seat.name != self.seat.name]
        with contextlib.suppress(ArenaError, ValueError):  # A ticket may not ask.
            players = Matches(self._connection).get(self._start.match).players
            idle = {seat for p in players if p.ready and not p.asked for seat in p.seats}
            others = [name for name in others if name not in idle]
        return ", ".join(others) or "the env"
