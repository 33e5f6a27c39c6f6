"""The rollout buffer, which holds an on-policy learner's experience between updates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.learners.common.recurrent import RecurrentNetwork
from marl.learners.common.transfers import send
from marl.replay.transitions import Transitions, from_columns, to_columns
from marl.spaces import Space

ACTOR_STATE, CRITIC_STATE = "actor_state", "critic_state"
"""The extras that hold the recurrent states in which a row was read."""
_STATES = ("state", "next_state")


class RolloutBuffer:
    """Collects transitions from any seats and copies, and returns them as trajectories."""

    def __init__(self, seat: Seat, size: int = 0, state_space: Space | None = None) -> None:
        """It is full at `size` rows. States are kept only if their space is given."""
        self._seat, self._size, self._state_space = seat, size, state_space
        self._parts: list[Transitions] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def collect(self, transitions: Transitions) -> Transitions | None:
        """Add these, and then `drain` if it is full."""
        self.add(transitions)
        return self.drain() if self._rows >= self._size else None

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


@dataclass(frozen=True)
class Chunks:
    """Stretches of a rollout's trajectories, each given by its first row and its length."""

    starts: Array
    lengths: Array

    @classmethod
    def of(cls, goes_on: Array, longest: int) -> Self:
        """Cut every trajectory after each `longest` moves. `goes_on` is from `continues`."""
        rows = np.arange(len(goes_on))
        began = np.maximum.accumulate(np.where(np.roll(goes_on, 1), 0, rows))
        starts = np.flatnonzero((rows - began) % longest == 0)
        return cls(starts, np.diff(starts, append=len(rows)))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Array) -> "Chunks":
        return Chunks(self.starts[index], self.lengths[index])

    @property
    def rows(self) -> Array:
        """The rollout's rows in these chunks, one chunk after another."""
        if len(steps := np.arange(self.lengths.max())) == 1:
            return self.starts
        return np.asarray((self.starts[:, None] + steps)[steps < self.lengths[:, None]])

    def unroll(self, network: RecurrentNetwork, features: Tensor, states: Array) -> Tensor:
        """The network's outputs for `rows`, given their features and each chunk's first state.

        Padding is added after a chunk's end and removed again, so none can reach a loss.
        """
        steps, device = int(self.lengths.max()), features.device
        real = np.flatnonzero(np.arange(steps) < self.lengths[:, None])
        places, first = send((real, states), device)
        padded = features.new_zeros(len(self) * steps, features.shape[1])
        padded = padded.index_copy_(0, places, features).view(len(self), steps, -1)
        return network.forward(padded, first)[0].flatten(0, 1).index_select(0, places)
