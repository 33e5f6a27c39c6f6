"""Envs for testing matches, and the ids under which the tests' servers host them."""

import os
import time

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

from tests.toy_envs import Counter, Turns

ENVS = {
    **{name: f"tests.toy_envs:{name}" for name in ("Counter", "Faulty", "Echo", "Relay", "Turns")},
    **{name: f"tests.server.toys:{name}" for name in ("Squads", "Dice", "Probe", "Wide", "Wordy")},
    **{name: f"tests.server.toys:{name}" for name in ("Brittle", "Shaky", "Greedy", "Named")},
}


class Squads(ParallelEnv):
    """Two sides, for three steps. Each seat observes only its own number, and earns its action."""

    def __init__(self, referee=False):
        self.possible_agents = ["unit_0", "unit_1", "unit_2"] + ["referee"] * referee
        self.metadata = {"sides": [self.possible_agents[:2], self.possible_agents[2:]]}

    def observation_space(self, agent):
        return Discrete(9 if agent == "referee" else 3)

    def action_space(self, agent):
        return Discrete(5)

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, list(self.possible_agents)
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        ended = dict.fromkeys(self.agents, self.steps == 3)
        self.agents = [agent for agent in self.agents if not ended[agent]]
        infos = {agent: {} for agent in ended}
        return self._observations(), actions, ended, dict.fromkeys(ended, False), infos

    def _observations(self):
        return {agent: number for number, agent in enumerate(self.possible_agents)}


class Named(Squads):
    """Has these names for its first seat, its observation's key, and a number in its infos."""

    def __init__(self, seat="first", key="key", info=None):
        self.possible_agents, self.key, self.info = [seat, "other"], key, info or key
        self.metadata = {}

    def observation_space(self, agent):
        return Dict({self.key: Discrete(2)})

    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: {self.info: 1.0} for agent in infos}

    def _observations(self):
        return {agent: {self.key: 1} for agent in self.possible_agents}


class Dice(Counter):
    """The seed decides an episode's length, and what an action is worth."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.integers(2, 6)
        return result

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.np_random.random(), *rest


class Probe(Counter):
    """Observes the id of its worker's process, and ends that process when given action 2."""

    def reset(self, *, seed=None, options=None):
        return np.float32([os.getpid()]), super().reset(seed=seed)[1]

    def step(self, action):
        if action == 2:
            os._exit(7)
        return super().step(action)


class Brittle(Squads):
    """Goes wrong in the named way when `unit_0` plays 4, or in every reset after `resets`."""

    resets = 0  # Of the whole process, since a copy that fails is built anew.

    def __init__(self, fault="raise", resets=None):
        super().__init__()
        self.fault, self.most_resets = fault, resets

    def reset(self, seed=None, options=None):
        if self.most_resets is not None and seed:  # Describing it takes the seed 0.
            Brittle.resets += 1
            if Brittle.resets > self.most_resets:
                raise RuntimeError("the toy will not start")
        return super().reset(seed)

    def step(self, actions):
        result = super().step(actions)
        match self.fault if actions["unit_0"] == 4 else None:
            case "raise":
                raise RuntimeError("the toy broke")
            case "hang":
                time.sleep(1000)
            case "slow":
                time.sleep(0.3)
            case "exit":
                os._exit(7)
            case "memory":
                bytearray(1 << 40)
            case "last seat's shape":
                result[0]["unit_2"] = [1, 2]
        return result


class Shaky(Turns):
    """Raises in about a quarter of its episodes, at a step that the seed decides."""

    def reset(self, seed=None, options=None):
        self.fatal = seed % 16
        super().reset(seed)

    def step(self, action):
        if self.steps == self.fatal:
            raise RuntimeError("the toy broke")
        super().step(action)


class Greedy(Counter):
    """Takes so many megabytes, and seconds, to build."""

    def __init__(self, megabytes=0, seconds=0, anything=None):
        super().__init__()
        self.memory = np.zeros(megabytes << 20, np.uint8)
        time.sleep(seconds)


class Wide(Counter):
    """Observes its last action, which has five million bytes."""

    observation_space = action_space = Box(0, 255, (5_000_000,), np.uint8)

    def reset(self, *, seed=None, options=None):
        return (np.arange(5_000_000) % 251).astype(np.uint8), {}

    def step(self, action):
        return action, 0.0, True, False, {}


class Wordy(Counter):
    """Fails with an error that is long, and is not valid UTF-8."""

    def __init__(self, at_once=False):
        super().__init__()
        if at_once:
            self.step(0)

    def step(self, action):
        raise RuntimeError("é" * 50_000 + "\udcff the last words")
