"""Sequences: runs of one trajectory's rows, which lie scattered among those of other copies."""

from typing import NamedTuple

import numpy as np

from marl.batch import Array

PREVIOUS = "previous"
"""The column, never drawn, that says how many rows earlier a row's predecessor was added; or 0."""


class Window(NamedTuple):
    """The steps of a sequence: `burn_in` before the row that is drawn, and `length` from it on."""

    burn_in: int
    length: int

    @property
    def steps(self) -> int:
        return self.burn_in + self.length


class Links:
    """Finds the rows before and after a row of a ring. Rows are named by their ids."""

    ROW_BYTES = 16

    def __init__(self, previous: Array) -> None:
        self._previous, self._following = previous, np.zeros(len(previous), np.int64)

    def add(self, ids: Array, oldest: int) -> None:
        """Note rows that have been written. `oldest` is the first id that the ring now holds."""
        capacity = len(self._previous)
        self._following[slots := ids % capacity] = 0
        distance = self._previous[slots]
        held = (distance > 0) & (ids - distance >= oldest)
        self._following[(ids - distance)[held] % capacity] = distance[held]

    def around(self, ids: Array, window: Window, oldest: int) -> tuple[Array, Array]:
        """The ids of a sequence for each of these rows, and which of them exist: [rows, steps]."""
        capacity, drawn = len(self._previous), window.burn_in
        steps = np.empty((window.steps, len(ids)), np.int64)
        steps[drawn] = ids
        # A walk stays where its trajectory ends. One that leaves the ring can only go further back.
        for step in range(drawn, 0, -1):
            steps[step - 1] = steps[step] - self._previous[steps[step] % capacity]
        for step in range(drawn, window.steps - 1):
            steps[step + 1] = steps[step] + self._following[steps[step] % capacity]
        valid = np.insert(steps[:-1] < steps[1:], drawn, True, axis=0) & (steps >= oldest)
        return steps.T, valid.T


class Trajectories:
    """Works out the column `PREVIOUS` for one seat's rows, or for a joint table's."""

    def __init__(self, copies: int) -> None:
        self._id, self._episode = np.zeros(copies, np.int64), np.full(copies, -1, np.int64)

    def previous(self, first_id: int, copy: Array, episode: Array, move: Array) -> Array:
        """For rows that are about to be added, of which no two are of one copy."""
        ids = np.arange(first_id, first_id + len(copy))
        distance = np.where((move > 0) & (episode == self._episode[copy]), ids - self._id[copy], 0)
        self._id[copy], self._episode[copy] = ids, episode
        return distance
