"""An env of your own: two walkers on a line are paid for meeting.

marl describe examples/my_env.py:Meet --kw size=9
marl train examples/my_env.py:Meet --algo ppo --steps 20000
"""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Meet(ParallelEnv):
    metadata: ClassVar = {
        "name": "meet",
        # Seats that win together. Those of one role on one side share their experience.
        "sides": [["walker_0", "walker_1"]],
        "action_names": ["left", "stay", "right"],  # For a person who plays it.
    }

    def __init__(self, size=7, max_steps=10):
        self.possible_agents = ["walker_0", "walker_1"]
        self.size = size
        self.max_steps = max_steps

    def observation_space(self, agent):
        return Box(0, 1, (2,))  # My place, then the other walker's.

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.places = np.random.default_rng(seed).choice(self.size, 2, replace=False)
        self.steps = 0
        return self._observations(), self._infos()

    def step(self, actions):
        self.places += [actions[agent] - 1 for agent in self.agents]
        self.steps += 1
        met, late = self.places[0] == self.places[1], self.steps == self.max_steps
        rewards = dict.fromkeys(self.agents, 1.0 if met else -0.1)
        terminations = dict.fromkeys(self.agents, met)
        truncations = dict.fromkeys(self.agents, late)
        if met or late:
            self.agents = []
        return self._observations(), rewards, terminations, truncations, self._infos()

    def _observations(self):
        places = self.places / (self.size - 1)
        return {"walker_0": places, "walker_1": places[::-1]}

    def _infos(self):
        """The mask keeps a walker from stepping off the line."""
        return {
            agent: {"action_mask": np.array([place > 0, True, place < self.size - 1], np.int8)}
            for agent, place in zip(self.possible_agents, self.places, strict=True)
        }
