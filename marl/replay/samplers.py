"""Uniform and prioritised sampling. A sampler sees the buffer's slots, not their contents."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from marl.batch import Array
from marl.replay.storage import TensorReader

CHUNK_ROWS = 1 << 13


def chunks(count: int) -> Iterator[slice]:
    """Cuts rows into spans whose temporary arrays are small: a draw has 300 bytes of them a row."""
    return (slice(at, min(at + CHUNK_ROWS, count)) for at in range(0, count, CHUNK_ROWS))


class Sampler(Protocol):
    def add(self, start: int, stop: int) -> None:
        """Note that these slots hold new rows."""

    def update(self, slots: Array, priorities: Array) -> None: ...

    def draw(self, count: int, filled: int, rng: np.random.Generator) -> tuple[Array, Array | None]:
        """Slots below `filled`, with replacement, and their chances unless all are the same."""

    def save(self, filled: int) -> dict[str, Array]: ...

    def load(self, file: TensorReader, prefix: str, filled: int) -> None:
        """Read what `save` gave, whose names have this prefix in the file."""


class UniformSampler:
    """Gives every row the same chance."""

    def add(self, start: int, stop: int) -> None:
        pass

    def update(self, slots: Array, priorities: Array) -> None:
        pass

    def draw(self, count: int, filled: int, rng: np.random.Generator) -> tuple[Array, None]:
        return rng.integers(filled, size=count), None

    def save(self, filled: int) -> dict[str, Array]:
        return {}

    def load(self, file: TensorReader, prefix: str, filled: int) -> None:
        pass


class PrioritisedSampler:
    """Draws rows in proportion to priority ** exponent (Schaul et al. 2016).

    A new row gets the highest priority so far, which starts at 1.
    """

    ROW_BYTES = 5
    """At most: a float32 weight, and its share of the sums above it."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._exponent = exponent
        self._tree = SumTree(capacity)
        self._highest = 1.0

    def add(self, start: int, stop: int) -> None:
        for some in chunks(stop - start):
            self._tree.put(np.arange(start + some.start, start + some.stop), self._highest)

    def update(self, slots: Array, priorities: Array) -> None:
        # The floor is too small to be drawn beside a real weight, and makes all zeros uniform.
        limits = np.finfo(np.float32)
        with np.errstate(over="ignore", under="ignore"):
            weights = (priorities**self._exponent).clip(limits.tiny, limits.max).astype(np.float32)
        self._highest = float(weights.max(initial=self._highest))
        self._tree.put(slots, weights)

    def draw(self, count: int, filled: int, rng: np.random.Generator) -> tuple[Array, Array]:
        return self._tree.draw(count, rng)

    def save(self, filled: int) -> dict[str, Array]:
        return {"weights": self._tree.weights[:filled], "highest": np.array([self._highest])}

    def load(self, file: TensorReader, prefix: str, filled: int) -> None:
        file.read_into(f"{prefix}weights", weights := self._tree.weights[:filled])
        for some in chunks(filled):
            self._tree.put(np.arange(some.start, some.stop), weights[some].copy())
        self._highest = file.read(f"{prefix}highest").item()


class SumTree:
    """A sum tree over weights. It is wide and shallow, since each level costs NumPy calls.

    A sum is always computed afresh from its children, so rounding errors never build up, and equal
    weights give equal draws whatever their history.
    """

    _FAN = 16
    _TOP = 4096

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []  # From the weights upwards, each [parents, _FAN].
        while size > self._TOP or not self._levels:
            size = -(-size // self._FAN)
            dtype = np.float64 if self._levels else np.float32
            self._levels.append(np.zeros((size, self._FAN), dtype))
        self._top = np.zeros(size)
        self.weights = self._levels[0].reshape(-1)

    def put(self, slots: Array, weights: Array | float) -> None:
        nodes, values = slots, weights
        for level in self._levels:
            level.put(nodes, values)
            nodes = _without_runs(nodes // self._FAN)
            values = level.take(nodes, axis=0).astype(np.float64, copy=False).sum(axis=1)
        self._top[nodes] = values

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Slots in proportion to their weights, and the chance of each."""
        running = self._top.cumsum()
        total = running[-1]
        nodes, chances, spans = np.empty(count, np.int64), np.empty(count), list(chunks(count))
        for some in spans:
            nodes[some] = running.searchsorted(rng.random(some.stop - some.start) * total, "right")
        # A level at a time, so that the spans do not change which random number a row gets.
        for level in reversed(self._levels):
            for some in spans:
                running = level.take(nodes[some], axis=0).cumsum(axis=1, dtype=np.float64)
                target = rng.random((len(running), 1)) * running[:, -1:]
                nodes[some] = nodes[some] * self._FAN + (running > target).argmax(axis=1)
        for some in spans:
            chances[some] = self.weights[nodes[some]]
        chances /= total
        return nodes, chances


def _without_runs(values: Array) -> Array:
    """Drop each value that equals the one before it. It is `np.unique` without the sort's cost."""
    keep = np.ones(len(values), bool)
    keep[1:] = values[1:] != values[:-1]
    return values[keep]
