"""Discs of unit mass that are pushed about a plane, and bounce off each other softly.

Collisions amplify the smallest difference, so every sum and product here is rounded as upstream
rounds it. Reordering them is not harmless. Vectors are [bodies, 2, copies].
"""

from collections.abc import Sequence

import numpy as np

from marl.batch import Array

_TIME_STEP = 0.1
_VELOCITY_KEPT = 0.75
_STIFFNESS = 100.0
_SOFTNESS = 1e-3


def squared_norm(vectors: Array) -> Array:
    """From [..., 2, copies] to [..., copies]."""
    squares = vectors * vectors
    total: Array = squares[..., 0, :] + squares[..., 1, :]
    return total


def norm(vectors: Array) -> Array:
    length: Array = np.sqrt(squared_norm(vectors))
    return length


def glide(position: Array, velocity: Array, force: Array) -> None:
    """One step, in place. A force changes the velocity now, and the position only next time."""
    position += velocity * _TIME_STEP
    velocity *= _VELOCITY_KEPT
    velocity += force * _TIME_STEP


def limit_speed(velocity: Array, limit: Array) -> None:
    """In place. `limit` is [bodies, 1, 1]."""
    speed = norm(velocity)[:, None]
    np.copyto(velocity, velocity / np.maximum(speed, limit) * limit, where=speed > limit)


class Contacts:
    """The forces between solid bodies, of which the first `movers` can be pushed."""

    def __init__(self, radii: Sequence[float], movers: int) -> None:
        pairs = [(a, b) for a in range(movers) for b in range(a + 1, len(radii))]
        self._first, self._second = np.array(pairs, np.intp).reshape(-1, 2).T
        self._reach = (np.take(radii, self._first) + np.take(radii, self._second))[:, None]
        # A pair's force is computed once. These say where each mover finds its forces among those
        # and their opposites: a row for its first neighbour, one for its second, and so on.
        place = {pair: i for i, pair in enumerate(pairs + [(b, a) for a, b in pairs])}
        felt = [[place[a, b] for b in range(len(radii)) if b != a] for a in range(movers)]
        self._felt = np.array(felt, np.intp).T

    def add_to(self, force: Array, position: Array) -> None:
        apart = position.take(self._first, 0) - position.take(self._second, 0)
        distance = norm(apart)
        overlap = np.logaddexp(0, (self._reach - distance) / _SOFTNESS) * _SOFTNESS
        push = _STIFFNESS * apart / distance[:, None] * overlap[:, None]
        for from_neighbour in np.concatenate([push, -push]).take(self._felt, 0):
            force += from_neighbour
