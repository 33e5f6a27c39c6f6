"""The two-step game of Rashid et al. (2018), which QMIX can solve and VDN cannot.

marl train examples/configs/qmix_two_step.toml

The first agent's first action picks a matrix game, which both then play for one reward. The safe
game pays 7 for anything. The risky one pays 8, but only if both take their second action.
"""

from typing import ClassVar

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

START, SAFE, RISKY = range(3)
PAYOFFS = {START: [[0, 0], [0, 0]], SAFE: [[7, 7], [7, 7]], RISKY: [[0, 1], [1, 8]]}


class TwoStep(ParallelEnv):
    metadata: ClassVar = {"name": "two_step", "sides": [["agent_0", "agent_1"]]}

    def __init__(self):
        self.possible_agents = ["agent_0", "agent_1"]

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), START
        return self._each(self.game), self._each({})

    def step(self, actions):
        first, second = actions["agent_0"], actions["agent_1"]
        reward, over = float(PAYOFFS[self.game][first][second]), self.game != START
        if over:
            self.agents = []
        else:
            self.game = RISKY if first else SAFE
        return tuple(map(self._each, (self.game, reward, over, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)
