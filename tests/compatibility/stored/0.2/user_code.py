"""An env and a network that stored runs name. Each folder of fixtures has its own copy."""

import gymnasium
import numpy as np
from torch import nn


class Pixels(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (24, 24, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action):
        return self._frame(), float(action[0]), self.np_random.random() < 0.2, False, {}

    def _frame(self):
        return self.np_random.integers(256, size=(24, 24, 3), dtype=np.uint8)


class Network(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 4), nn.BatchNorm1d(4), nn.Linear(4, outputs))
