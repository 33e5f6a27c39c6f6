"""What the particle envs share: the rows of their state, their controls and how they observe."""

from collections.abc import Sequence

import numpy as np

from marl.batch import Array

MOVES = 5
"""Stay, left, right, down, up: a discrete action picks one, and a continuous one weighs them."""
_HEADINGS = np.array([[0.0, -1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, -1.0, 1.0]])
ZERO = 0
"""The row of a state that is always zero."""


class Block:
    """Consecutive rows of a state that hold one quantity."""

    def __init__(self, start: int, shape: tuple[int, ...]) -> None:
        self.rows = start + np.arange(np.prod(shape)).reshape(shape)
        self._span = slice(start, start + self.rows.size)

    def of(self, state: Array) -> Array:
        """A view, as [*shape, copies]."""
        return state[self._span].reshape(*self.rows.shape, state.shape[1])


class Particles:
    """The part of `Rules` that is the same in every scenario. Agents come before landmarks."""

    takes_turns = truncates_when_terminal = False

    def __init__(self, agents: int, landmarks: int, time_limit: int, continuous: bool) -> None:
        self.time_limit: int | None = time_limit
        self._continuous = continuous
        self._features = ZERO + 1
        self._sights: list[tuple[Array, Array]] = []
        self._position = self._allot(agents + landmarks, 2)
        self._velocity = self._allot(agents, 2)

    def observe(self, state: Array, seat: int) -> tuple[Array, None]:
        rows, origins = self._sights[seat]
        seen = state.take(rows, 0)
        seen -= state.take(origins, 0)
        return seen.T.astype(np.float32, order="C"), None

    def _allot(self, *shape: int) -> Block:
        block = Block(self._features, shape)
        self._features += block.rows.size
        return block

    def _add_seat(self, *sights: Array | tuple[Array, Array]) -> None:
        """Say what the next seat observes: rows of the state, alone or with their origin's rows."""
        pairs = [sight if isinstance(sight, tuple) else (sight, ZERO) for sight in sights]
        columns = [np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs]
        rows, origins = np.concatenate(columns, axis=1)
        self._sights.append((rows, origins))

    def _scatter(self, fractions: Array, extent: Array | float = 1.0) -> Array:
        """A state with every body at rest, within ±extent. `fractions` is [2 * bodies, copies]."""
        state = np.zeros((self._features, fractions.shape[1]))
        position = self._position.of(state)
        position[:] = 2 * extent * fractions.reshape(position.shape) - extent
        return state

    def _headings(self, actions: Sequence[Array]) -> Array:
        """Where these agents push, as float64 [agents, 2, copies]."""
        chosen = np.array(actions)
        if not self._continuous:
            by_axis: Array = _HEADINGS.take(chosen % MOVES, axis=1)
            return by_axis.swapaxes(0, 1)
        weights = chosen.swapaxes(1, 2)
        # Upstream subtracts in the action's own precision, and widens only afterwards.
        heading: Array = weights[:, 2:MOVES:2] - weights[:, 1:MOVES:2]
        return heading.astype(np.float64, order="C")

    def _utterance(self, action: Array, words: int, moves: bool) -> Array:
        """What an agent says, as [words, copies]. If it also moves, one action holds both."""
        if self._continuous:
            return action[:, -words:].T
        said: Array = np.arange(words)[:, None] == (action // MOVES if moves else action)
        return said
