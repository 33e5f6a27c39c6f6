"""The rollout buffer, which holds an on-policy learner's experience between updates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.replay.transitions import Transitions, from_columns, to_columns
from marl.spaces import Space

_STATES = ("state", "next_state")


class RolloutBuffer:
    """Collects transitions from any seats and copies, and returns them as trajectories."""

    def __init__(self, seat: Seat, state_space: Space | None = None) -> None:
        """The transitions' states are kept only if their space is given."""
        self._seat, self._state_space = seat, state_space
        self._parts: list[Transitions] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, transitions: Transitions) -> None:
        if self._state_space is None and transitions.state is not None:
            transitions = replace(transitions, state=None, next_state=None)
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
        if not self._parts:
            return {}
        transitions = Transitions.concatenate(self._parts)
        columns = to_columns(transitions, self._seat)
        if (space := self._state_space) is not None:
            for name in _STATES:
                arrays = spaces.flatten(space, getattr(transitions, name))
                columns |= zip(_column_names(name, space), arrays, strict=True)
        return columns

    def restore(self, state: Mapping[str, Array]) -> None:
        self._parts, self._rows = [], 0
        if not state:
            return
        transitions = from_columns(state, self._seat)
        if (space := self._state_space) is not None:
            transitions.state, transitions.next_state = (
                spaces.nest(space, (state[column] for column in _column_names(name, space)))
                for name in _STATES
            )
        self.add(transitions)


def _column_names(name: str, space: Space) -> list[str]:
    return [name + leaf.path for leaf in spaces.leaves(space)]


def continues(transitions: Transitions) -> Array:
    """bool [rows]: whether the next row is the same seat's next move in the same episode."""
    seat, episode, move = transitions.seat, transitions.episode, transitions.move
    follows = (seat[1:] == seat[:-1]) & (episode[1:] == episode[:-1]) & (move[1:] == move[:-1] + 1)
    return np.asarray(np.append(follows, False) & ~transitions.last)
