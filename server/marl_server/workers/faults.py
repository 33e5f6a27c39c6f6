"""Telling an env that fails now and then from one that keeps failing."""

from collections.abc import Sequence

from marl.errors import ArenaError
from marl_server.envs.copies import Outcome


class Faults:
    """A voided episode is a debt, and each one that finishes pays one off.

    The env keeps failing if `limit` faults come without the debt being cleared, and it has grown to
    an episode for each copy. Long episodes in many copies would otherwise fail before one ends.
    """

    def __init__(self, limit: int, copies: int) -> None:
        self._limit, self._copies = limit, copies
        self._debt = self._faults = 0

    def note(self, outcomes: Sequence[Outcome], attempt: int) -> None:
        """Raises once the env keeps failing. `attempt` counts a tick's step and then its resets."""
        reason = None
        for outcome in outcomes:
            if outcome.finished:
                self._debt -= len(outcome.finished.episode)
            if outcome.voided:
                self._debt += len(outcome.voided)
                reason = reason or next(iter(outcome.voided.values()))
        self._faults += reason is not None
        if self._debt <= 0:
            self._debt = self._faults = 0
        outpaced = self._faults >= self._limit and self._debt >= self._copies
        if reason and (outpaced or attempt >= self._limit):
            raise ArenaError(f"the env keeps failing. The last time: {reason}")
