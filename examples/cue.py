"""A game for an agent with a memory: see one of four cues, and name it ten steps later.

marl train examples/configs/dqn_cue.toml

The right answer pays 1, so the mean return is the share that are right. Guessing earns 0.25.
"""

import gymnasium
from gymnasium.spaces import Discrete

CUES = 4
BLANK, QUESTION = CUES, CUES + 1


class Cue(gymnasium.Env):
    def __init__(self, delay=10):
        self.delay = delay
        self.observation_space = Discrete(CUES + 2)
        self.action_space = Discrete(CUES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(CUES)), 0
        return self.cue, {}

    def step(self, action):
        if self.steps == self.delay:
            return BLANK, float(action == self.cue), True, False, {}
        self.steps += 1
        return QUESTION if self.steps == self.delay else BLANK, 0.0, False, False, {}
