"""The pole on a cart of Barto, Sutton and Anderson (1983), with Gymnasium's constants."""

import math
from collections.abc import Sequence

import numpy as np

from marl.batch import Array
from marl.envs.batched import TimeStep
from marl_server.envs.fast.seeding import draw

_GRAVITY, _PUSHES, _SECONDS = 9.8, np.array([-10.0, 10.0]), 0.02
_POLE_MASS, _HALF_POLE = 0.1, 0.5
_MASS, _MOMENT = _POLE_MASS + 1.0, _POLE_MASS * _HALF_POLE
_EDGE, _TILT = 2.4, 24 * math.pi / 360
_SCATTER = 0.05


class CartPole:
    """The state's rows are the cart's position and speed, and the pole's angle and spin."""

    truncates_when_terminal = True

    def __init__(self, max_episode_steps: int = 500) -> None:
        self.time_limit: int | None = max_episode_steps

    def begin(self, seeds: Array) -> Array:
        _, fractions = draw(seeds, 4)
        return np.ascontiguousarray(2 * _SCATTER * fractions - _SCATTER)

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        position, speed, angle, spin = state[0], state[1], state[2], state[3]
        sin, cos = np.sin(angle), np.cos(angle)
        # The pole is unstable, so rounding grows: the order of operations here matters.
        thrust = (_PUSHES.take(actions[0]) + _MOMENT * (spin * spin) * sin) / _MASS
        inertia = _HALF_POLE * (4 / 3 - _POLE_MASS * (cos * cos) / _MASS)
        swing = (_GRAVITY * sin - cos * thrust) / inertia
        state += _SECONDS * np.array([speed, thrust - _MOMENT * swing * cos / _MASS, spin, swing])
        return np.ones((1, len(angle))), (np.abs(position) > _EDGE) | (np.abs(angle) > _TILT)

    def observe(self, state: Array, seats: Sequence[str]) -> TimeStep:
        return TimeStep({seats[0]: state.T.astype(np.float32, order="C")})
