"""Envs for testing tournaments."""

import time

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv


class Bids(ParallelEnv):
    """One step, in which each seat earns its action. Each observes the seed."""

    def __init__(self, seats=3, known=True):
        self.possible_agents = [f"bidder_{number}" for number in range(seats)]
        self.metadata = {"sides": [[seat] for seat in self.possible_agents]} if known else {}

    def observation_space(self, agent):
        return Discrete(2**31)

    def action_space(self, agent):
        return Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, seed), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, ended = [], dict.fromkeys(actions, True)
        infos = {agent: {} for agent in actions}
        return dict.fromkeys(actions, 0), actions, ended, dict.fromkeys(actions, False), infos


class Brittle(Bids):
    """For two. It fails when anybody bids 4."""

    def __init__(self):
        super().__init__(seats=2)

    def step(self, actions):
        if 4 in actions.values():
            raise RuntimeError("the hidden card is an ace")
        return super().step(actions)


class Sticky(Brittle):
    """It hangs when anybody bids 3."""

    def step(self, actions):
        time.sleep(1000 * (3 in actions.values()))
        return super().step(actions)
