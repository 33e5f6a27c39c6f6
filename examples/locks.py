"""Two allies each try a lock with the same code, so what one finds out helps the other.

marl train examples/locks.py:Locks --algo dqn --steps 5000
"""

from typing import ClassVar

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

CODE, TRIES = (2, 0, 1, 1), 8


class Locks(ParallelEnv):
    """A wrong digit starts the code again. An open lock pays 1, to its own seat alone."""

    metadata: ClassVar = {"name": "locks", "sides": [["picker_0", "picker_1"]]}
    possible_agents: ClassVar = ["picker_0", "picker_1"]

    def observation_space(self, agent):
        return Discrete(len(CODE) + 1)  # How many digits are right so far.

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.right = dict.fromkeys(self.agents, 0)
        self.tries = 0
        return dict(self.right), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.tries += 1
        self.right = {
            agent: right + 1 if actions[agent] == CODE[right] else 0
            for agent, right in self.right.items()
            if agent in self.agents
        }
        opened = {agent: right == len(CODE) for agent, right in self.right.items()}
        late = dict.fromkeys(self.agents, self.tries == TRIES)
        rewards = {agent: float(opened[agent]) for agent in self.agents}
        infos = {agent: {} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (opened[agent] or late[agent])]
        return dict(self.right), rewards, opened, late, infos
