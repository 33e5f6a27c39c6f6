"""An entrant's player in one match. It is timed, and its faults are forfeits, not errors."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from marl import batch, spaces
from marl.actions import binding, conform
from marl.agent import Decision
from marl.batch import Array
from marl.description import Seat
from marl.errors import InputError
from marl.ratings.games import Forfeit
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.play import decode_decision
from marl.wire.spaces import decode_batch
from marl_server.matches.player import Answer, Player
from marl_server.sessions.timers import FINEST_SECONDS, Timer


class Clock:
    """A player's time limits: for getting ready, and for each move, with a reserve per game."""

    def __init__(
        self, rule: pb.Clock | None, loop: asyncio.AbstractEventLoop, on_late: Callable[[str], None]
    ) -> None:
        """Without a `rule` moves are not timed. `on_late` is told what did not come in time."""
        self._rule, self._loop, self._on_late = rule, loop, on_late
        self._timer: Timer | None = None
        self._episode, self._reserve = -1, 0.0
        self.show_within: float | None = None
        """If set, a move's time runs only from `show`, which must come within so many seconds."""
        self.is_unshown = False

    def time_loading(self, seconds: float) -> None:
        if seconds:
            late = partial(self._on_late, f"not ready in {seconds:g} s")
            self._timer = Timer(seconds, late, loop=self._loop)

    def time_move(self, episode: int) -> None:
        if not self._rule:
            return
        if episode != self._episode:
            self._episode, self._reserve = episode, self._rule.reserve_seconds
        if self.show_within is None:
            self._run()
        else:
            away = partial(self._on_late, f"it was away for over {self.show_within:g} s")
            self._timer, self.is_unshown = Timer(self.show_within, away, loop=self._loop), True

    def show(self) -> float | None:
        """Note that a person sees the open move. Returns the seconds left, if it is timed."""
        if self.is_unshown:
            self.stop()
            self._run()
        return self._timer.left() if self._timer else None

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            if not self.is_unshown:
                self._reserve = min(self._reserve, self._timer.left())
            self._timer, self.is_unshown = None, False

    def _run(self) -> None:
        assert self._rule
        allowed = self._rule.move_seconds + self._reserve
        late = partial(self._on_late, f"no move in {allowed:.3g} s")
        # However long the time allowed, many short stalls must not use up the reserve.
        self._timer = Timer(allowed, late, interval=FINEST_SECONDS, loop=self._loop)


class ClockedPlayer(Player):
    """The match sees a forfeit as a resignation, so a stand-in finishes the game."""

    def __init__(
        self,
        seats: dict[str, Seat],
        send: Callable[[pb.PlayResponse], None],
        clock: pb.Clock | None,
        on_late: Callable[[Forfeit], None],
    ) -> None:
        super().__init__(seats, reserved=True, send=send)
        self.forfeits: dict[int, dict[str, Forfeit]] = defaultdict(dict)
        """By episode and seat."""
        self.forfeited_moves: dict[int, dict[str, int]] = defaultdict(dict)
        """The `move` at which each of those came."""
        self.out: Forfeit | None = None
        """Why it can play no more in this match."""
        self.cause = ""
        """Why its process ended, if the operator knows better than `out`."""
        self.excused = False
        """Whether the server is to blame if it is `out`. Those games are then played again."""
        self.clock: Clock = Clock(
            clock,
            asyncio.get_running_loop(),
            lambda detail: on_late(Forfeit("absent" if self.clock.is_unshown else "late", detail)),
        )
        self._started = asyncio.Event()
        self._open: tuple[int, Mapping[str, Rows], asyncio.Future[Answer]] | None = None

    def start(self, start: pb.Start, seconds: float) -> None:
        if not self.out:
            self.tell(pb.PlayResponse(start=start))
            self.clock.time_loading(seconds)

    async def started(self) -> None:
        """Wait until it is ready, or out."""
        await self._started.wait()

    def set_ready(self) -> None:
        if not self._started.is_set():
            self.ready = pb.Ready()
            self.clock.stop()
            self._started.set()

    def ask(self, response: pb.PlayResponse, acting: Mapping[str, Rows]) -> asyncio.Future[Answer]:
        answer = asyncio.get_running_loop().create_future()
        self._open = response.turn.tick, acting, answer
        self.tell(response)
        if self.out or not acting:  # A turn without a move is not timed, so nobody waits for it.
            self._forfeit_open_turn()
        else:
            self.clock.time_move(next(iter(acting.values())).episode.item(0))
        return answer

    def act(self, act: pb.Act) -> None:
        if self._open is None or 0 < act.tick < self._open[0]:
            return  # A late Act, for a turn that nobody waits for or for an earlier match.
        tick, acting, _ = self._open
        self.excused = False
        given = {actions.seat: actions for actions in act.actions if act.tick == tick}
        self._answer({seat: self._validate(given.get(seat), rows) for seat, rows in acting.items()})

    def drop(self, why: Forfeit) -> None:
        """Forfeit every game in which it is asked to move, now or later."""
        self.out = self.out or why
        self._started.set()
        self._forfeit_open_turn()

    def _forfeit_open_turn(self) -> None:
        self.clock.stop()
        if self._open:
            acting = self._open[1]
            self._answer(
                {seat: self._resign(r, self.out) for seat, r in acting.items() if self.out}
            )

    def _answer(self, decisions: dict[str, Decision]) -> None:
        assert self._open
        (_, _, answer), self._open = self._open, None
        self.clock.stop()
        if not answer.done():
            answer.set_result(Answer(decisions, pb.Progress(), None, {}))

    def _validate(self, given: pb.Actions | None, rows: Rows) -> Decision:
        if given is None:
            return self._resign(rows, Forfeit("illegal", f"no action came for {rows.seat}'s turn"))
        try:
            decision = decode_decision(given, self.seats[rows.seat], rows)
        except InputError as error:
            return self._validate_rows(given, rows, Forfeit("illegal", str(error)))
        if decision.resign is not None:
            self._charge(rows[decision.resign], Forfeit("resigned", "it gave up"))
        return decision

    def _validate_rows(self, given: pb.Actions, rows: Rows, fault: Forfeit) -> Decision:
        """Forfeit only the games with a wrong action; or all, if no one row is to blame."""
        seat = self.seats[rows.seat]
        space, rows = seat.action_space, binding(seat, rows)
        try:
            actions = decode_batch(given.action, space)
        except InputError:
            return self._resign(rows, fault)
        if given.resign or any(a.shape[:1] != (len(rows),) for a in batch.arrays(actions)):
            return self._resign(rows, fault)
        legal, wrong = spaces.zeros(space, len(rows)), np.zeros(len(rows), bool)
        for row in (slice(i, i + 1) for i in range(len(rows))):
            try:
                batch.put(legal, row, conform(space, batch.take(actions, row), rows[row]))
            except InputError as error:
                wrong[row] = True
                self._charge(rows[row], Forfeit("illegal", str(error)))
        return Decision(legal, resign=wrong) if wrong.any() else self._resign(rows, fault)

    def _resign(self, rows: Rows, why: Forfeit) -> Decision:
        self._charge(rows, why)
        everywhere: Array = np.ones(len(rows), bool)
        return Decision(spaces.zeros(self.seats[rows.seat].action_space, len(rows)), {}, everywhere)

    def _charge(self, rows: Rows, why: Forfeit) -> None:
        for episode, move in zip(rows.episode.tolist(), rows.move.tolist(), strict=True):
            self.forfeits[episode].setdefault(rows.seat, why)
            self.forfeited_moves[episode].setdefault(rows.seat, move)
