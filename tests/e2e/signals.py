"""An env that only a team can solve."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Signals(ParallelEnv):
    """The speaker sees a sign and says a word, and is gone. Only then do the listeners point.

    Each listener earns how far it points towards the sign. The speaker earns 1 if its word is the
    sign, which is all that the listeners have to go by.
    """

    def __init__(self):
        self.possible_agents = ["speaker", "listener_0", "listener_1"]
        self.metadata = {"sides": [self.possible_agents]}

    def observation_space(self, agent):
        return Discrete(2, start=1) if agent == "speaker" else Box(-1, 1, (1,))

    def action_space(self, agent):
        return Discrete(2) if agent == "speaker" else Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.sign, self.agents = np.random.default_rng(seed).integers(2), list(self.possible_agents)
        return self._observations(heard=0), {agent: {} for agent in self.agents}

    def step(self, actions):
        if "speaker" in actions:
            seen = self._observations(heard=2 * actions["speaker"] - 1)
            rewards = dict.fromkeys(actions, 0.0) | {"speaker": actions["speaker"] == self.sign}
            ended = {agent: agent == "speaker" for agent in actions}
        else:
            seen = self._observations(heard=0)
            rewards = {
                agent: (2 * self.sign - 1) * pointed[0] for agent, pointed in actions.items()
            }
            ended = dict.fromkeys(actions, True)
        self.agents = [agent for agent in actions if not ended[agent]]
        return seen, rewards, ended, dict.fromkeys(actions, False), {agent: {} for agent in actions}

    def _observations(self, heard):
        return {a: self.sign + 1 if a == "speaker" else np.float32([heard]) for a in self.agents}
