"""A batched env in NumPy: two hunters, who see only along their own axis, close in on a prey.

marl train examples/batched_env.py:Hunt --algo ppo --steps 200000
"""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete

import marl

MOVES = np.array([-1, 0, 1])


class Hunt(marl.BatchedEnv):
    """One hunter moves a net from side to side, and the other up and down. Each step costs."""

    possible_agents = ("hunter_0", "hunter_1")
    metadata: ClassVar = {"sides": [possible_agents], "render_fps": 5}
    has_time_limit = True

    def __init__(self, num_envs, size=9, max_steps=30):
        self.num_envs, self.size, self.max_steps = num_envs, size, max_steps
        self.observation_spaces = dict.fromkeys(self.possible_agents, Box(-1, 1, (1,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, Discrete(len(MOVES)))
        self.state_space = Box(-1, 1, (2,))
        self.net, self.prey = np.zeros((2, num_envs, 2), int)
        self.steps = np.zeros(num_envs, int)

    def reset(self, copies, seeds):
        for copy, seed in zip(copies, seeds, strict=True):
            rng = np.random.default_rng(seed)
            self.net[copy], self.prey[copy] = rng.integers(self.size, size=(2, 2))
        self.steps[copies] = 0
        return self.observe(copies)

    def step(self, actions):
        self.net += np.column_stack([MOVES[actions[agent]] for agent in self.possible_agents])
        self.steps += 1
        caught = (self.net == self.prey).all(axis=1)
        step = self.observe(np.arange(self.num_envs))
        step.rewards = dict.fromkeys(self.possible_agents, np.where(caught, 1.0, -0.1))
        step.terminated, step.truncated = caught, self.steps == self.max_steps
        return step

    def observe(self, copies):
        offset = (self.prey[copies] - self.net[copies]) / self.size
        target = self.net[copies, :, None] + MOVES
        inside = (target >= 0) & (target < self.size)
        return marl.TimeStep(
            {agent: offset[:, [axis]] for axis, agent in enumerate(self.possible_agents)},
            masks={agent: inside[:, axis] for axis, agent in enumerate(self.possible_agents)},
            state=offset,
        )

    def render(self, copy):
        picture = np.full((self.size, self.size, 3), 255, np.uint8)
        picture[tuple(self.prey[copy])] = 200, 60, 40
        picture[tuple(self.net[copy])] = 40, 90, 200
        return picture
