"""An on-policy learner's own recent experience."""

from collections.abc import Mapping

import numpy as np

from marl.batch import Array
from marl.description import Seat
from marl.experience.transitions import Transitions, from_columns, to_columns


class Rollout:
    """Gathers transitions as they come, from any seats and copies, and gives back trajectories."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._parts: list[Transitions] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, transitions: Transitions) -> None:
        if len(transitions):
            self._parts.append(Transitions.concatenate([transitions]))  # A copy.
            self._rows += len(transitions)

    def drain(self) -> Transitions:
        """Remove all the transitions. Each seat and copy's lie together, in the order they came.

        Sorting by move would interleave an episode with its repetition after a resume.
        """
        transitions = Transitions.concatenate(self._parts)
        self._parts, self._rows = [], 0
        return transitions[np.lexsort((transitions.copy, transitions.seat))]

    def state(self) -> Mapping[str, Array]:
        return to_columns(Transitions.concatenate(self._parts), self._seat) if self._parts else {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._parts, self._rows = [], 0
        if state:
            self.add(from_columns(state, self._seat))


def continues(transitions: Transitions) -> Array:
    """bool [rows]: whether the next row is the same seat's next move in the same episode."""
    seat, episode, move = transitions.seat, transitions.episode, transitions.move
    follows = (seat[1:] == seat[:-1]) & (episode[1:] == episode[:-1]) & (move[1:] == move[:-1] + 1)
    return np.asarray(np.append(follows, False) & ~transitions.last)
