"""Envs that a match would step without complaint, and should not be given."""

import time

import numpy as np
from gymnasium.spaces import Box

from tests.toy_envs import Counter


class Careless(Counter):
    """Leaves its space in the second step, and pays more in each episode than in the one before."""

    observation_space = Box(0, 1, (1,), np.float32)
    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.resets, *rest


class Endless(Counter):
    def step(self, action):
        return self.count * np.nan, 0, False, False, {}


class Hanging(Counter):
    def step(self, action):
        time.sleep(600)


class Flaky(Counter):
    """Raises in the second step of about one episode in five."""

    def step(self, action):
        if self.count[0] == 1 and self.np_random.random() < 0.2:
            raise RuntimeError("the toy broke")
        return super().step(action)
