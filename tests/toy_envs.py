"""Small envs with known behaviour. Host one as `tests.toy_envs:NAME`."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from pettingzoo import AECEnv, ParallelEnv


class Counter(gymnasium.Env):
    """Observes the steps taken, in one reused buffer. The reward is the action."""

    observation_space = Box(0, np.inf, (1,), np.float32)
    action_space = Discrete(3)

    def __init__(self, length=3):
        if length < 1:
            raise ValueError("length must be at least 1")
        self.length = length
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        assert type(seed) is int and 0 <= seed < 2**31
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        info = {"count": self.count[0], "note": "text", "history": self.count}
        return self.count, action, False, self.count[0] >= self.length, info


class Faulty(Counter):
    """Commits the named fault in the second step of an episode."""

    def __init__(self, fault="raise"):
        super().__init__()
        self.fault = fault

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        match self.fault if self.count[0] == 2 else None:
            case "raise":
                raise RuntimeError("the toy broke")
            case "nan":
                reward = np.nan
            case "reward list":
                reward = [1.0, 2.0]
            case "shape":
                observation = np.zeros(2)
            case "scalar":
                observation = 1.0
            case "no observation":
                observation = None
            case "late mask":
                info = {"action_mask": np.ones(3)}
            case "old api":
                return observation, reward, terminated, info
        return observation, reward, terminated, truncated, info


SPACES = {
    "box": Box(-1, 2, (2, 3), np.float32),
    "scalar": Box(0, 1, (), np.float64),
    "image": Box(0, 255, (4, 4, 3), np.uint8),
    "discrete": Discrete(4, start=-2),
    "multi_discrete": MultiDiscrete([[2, 3], [4, 5]]),
    "multi_binary": MultiBinary(3),
    "text": Text(5),
    "dict": Dict(position=Box(0, 1, (2,)), inner=Dict(word=Text(3), pick=Discrete(2))),
    "tuple": Tuple([Discrete(3), Tuple([MultiBinary(2), Box(0, 1, (1,))])]),
}


class Echo(gymnasium.Env):
    """Observes its last action, for three steps, in one of `SPACES`."""

    def __init__(self, space="box"):
        self.observation_space = self.action_space = SPACES[space]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return action, 1.0, self.steps == 3, False, {}


class Unhostable(Counter):
    observation_space = Dict(cards=Sequence(Discrete(3)))


class Dials(gymnasium.Env):
    """MultiDiscrete actions, masked in the info as Gymnasium spells it: an array for each part."""

    observation_space = Discrete(1)
    action_space = MultiDiscrete([2, 3])

    def __init__(self, second=(1, 0, 1)):
        self.info = {"action_mask": (np.array([0, 1], np.int8), np.array(second, np.int8))}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        return 0, 0.0, True, False, self.info


class _Seats:
    """What the multi-agent toys share: every agent observes the steps taken and has two actions."""

    render_mode = None
    state_space = Box(0, 100, (1,), np.int32)

    def observation_space(self, agent):
        return Discrete(100)

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return [self.steps]


class Relay(_Seats, ParallelEnv):
    """Agent 0 dies in step 2, when agent 2 appears. Step 4 truncates the rest. Agent 3 never plays.

    The ids are ints. Each agent that acts earns one more than its action.
    """

    metadata: ClassVar = {"sides": [[0, 2], [1, 3]]}

    def __init__(self, sides=None, fault=None):
        self.possible_agents = [0, 1, 2, 3]
        self.fault = fault
        if sides is not None:
            self.metadata = {"sides": sides}

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, [0, 1]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        rewards = {agent: action + 1 for agent, action in actions.items()}
        present = self.agents + [2] * (self.steps == 2)
        match self.fault if self.steps == 3 else None:
            case "pays the dead":
                rewards[0] = 5
            case "revives":
                present = [0, *present]
            case "stranger":
                present = [*present, 9]
            case "vanishes":
                present = [2]
        terminations = {agent: agent == 0 and self.steps == 2 for agent in present}
        truncations = dict.fromkeys(present, self.steps == 4)
        self.agents = [a for a in present if not (terminations[a] or truncations[a])]
        infos = {agent: {"steps": self.steps} if agent == 1 else {} for agent in present}
        return dict.fromkeys(present, self.steps), rewards, terminations, truncations, infos


class Named(Relay):
    """Its metadata has these names for its actions."""

    def __init__(self, names, continuous=False):
        super().__init__()
        self.metadata = {"action_names": names}
        if continuous:
            self.action_space = lambda agent: Box(0, 1)


class Turns(_Seats, AECEnv):
    """The moves go a, a, b, a, and the last ends the game, in which c has never moved.

    Each move pays 1 to everybody but the mover. The mask is in the mover's info, and allows only
    action 1. Dead steps spoil the observations.
    """

    metadata: ClassVar = {}
    ORDER = "aaba"

    def __init__(self):
        super().__init__()
        self.possible_agents = ["a", "b", "c"]

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.truncations = dict.fromkeys(self.agents, False)
        self._pass_turn()

    def observe(self, agent):
        return self.steps

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self.steps = 99
            self._was_dead_step(action)
            return
        self.steps += 1
        self.rewards = {agent: int(agent != mover) for agent in self.agents}
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        self._pass_turn()

    def _pass_turn(self):
        self.agent_selection = self.ORDER[self.steps % len(self.ORDER)]
        self.terminations = dict.fromkeys(self.agents, self.steps == len(self.ORDER))
        self.infos = {agent: {} for agent in self.agents}
        self.infos[self.agent_selection] = {"action_mask": np.array([0, 1], np.int8)}


def forwarding(seed_offset=0, **kwargs):
    """A factory whose signature hides most of its arguments."""
    return Counter(**kwargs)


def broken():
    raise RuntimeError("the factory broke")
