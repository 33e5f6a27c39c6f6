"""Envs with the habits of real ones that a careless host gets wrong.

The Gymnasium envs can also be had through PettingZoo's two APIs, by `in_api`.
"""

import random
import threading
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

APIS = ("gymnasium", "parallel", "aec")
SEAT = "agent_0"


class AsParallel(ParallelEnv):
    metadata: ClassVar = {}
    possible_agents = (SEAT,)
    render_mode = None

    def __init__(self, env):
        self.env = env

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = [SEAT]
        return tuple({SEAT: part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions[SEAT])
        self.agents = [] if result[2] or result[3] else [SEAT]
        return tuple({SEAT: part} for part in result)


def in_api(name, api="gymnasium", **kwargs):
    env = globals()[name](**kwargs)
    env = env if api == "gymnasium" else AsParallel(env)
    return parallel_to_aec(env) if api == "aec" else env


class Short(gymnasium.Env):
    """`length` steps that pay 1 each, or no end if that is None. Subclasses change `show`."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def __init__(self, length=3):
        self.length = length

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.moves = 0
        return self.show(), {}

    def step(self, action):
        self.moves += 1
        return self.show(), self.pay(action), self.moves == self.length, False, {}

    def show(self):
        return np.float32([self.moves, 0])

    def pay(self, action):
        return 1.0


SHOWN = {
    "fraction": (Box(0, 1, (2,), np.uint8), [0, 0], np.float32([1, 0.25])),
    "wrapped": (Box(0, 255, (2,), np.uint8), [0, 0], np.array([1, 300])),
    "half choice": (Discrete(3), 0, 1.5),
    "timestamp": (Box(0, 2e9, (1,)), [0], np.array([1_700_000_001.0])),
    "nan": (Box(-1, 1, (2,)), [0, 0], [0, np.nan]),
    "infinity": (Dict(x=Box(-1, 1, (2,))), {"x": [0, 0]}, {"x": [-np.inf, 0]}),
    "no such choice": (Discrete(3, start=1), 1, 4),
    "no such part": (MultiDiscrete([2, 3]), [0, 0], [2, 0]),
    "no such bit": (MultiBinary(2), [0, 0], [0, 2]),
    "out of bounds": (Box(-1, 1, (2,)), [0, 0], [5.0, 1 / 3]),
    "whole floats": (Box(0, 9, (2,), np.int8), [0, 0], np.array([3.0, 12.0])),
}


class Odd(Short):
    """Shows an odd value at one move of each episode."""

    def __init__(self, value, at=1):
        super().__init__()
        self.observation_space, self.usual, self.odd = SHOWN[value]
        self.at = at

    def show(self):
        return self.odd if self.moves == self.at else self.usual


class Vanishing(Short):
    observation_space = Discrete(3, start=1)

    def show(self):
        return None if self.moves == self.length else 2


class Meter(Short):
    """Pays 1 for saying whether a reading is above `centre`."""

    def __init__(self, centre=5e4, spread=100.0, box=False):
        super().__init__(length=1)
        self.centre, self.spread = centre, spread
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(2)

    def show(self):
        if not self.moves:
            self.side = self.np_random.uniform(-1, 1)
        return np.float32([self.centre + self.spread * self.side, 7])

    def pay(self, action):
        return float((np.sum(action) > 0) == (self.side > 0))


class Idler(Short):
    """Action 1 ends the episode, and 0 pays."""

    def step(self, action):
        return self.show(), float(not action), action == 1, False, {}


class Barren(Short):
    def pay(self, action):
        return 0.0


class Thrust(Short):
    def __init__(self, bound):
        super().__init__()
        self.action_space = Box(-bound, bound, (1,))

    def pay(self, action):
        return -abs(float(action[0]))


RNG, LEGACY, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


class Dice(Short):
    """Draws from a global generator from move `first` on. With `seeds`, its reset seeds NumPy's."""

    def __init__(self, source, seeds=False, first=0, length=3):
        super().__init__(length)
        self.source, self.seeds, self.first = source, seeds, first

    def reset(self, seed=None, options=None):
        if self.seeds:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def show(self):
        if self.moves < self.first:
            return super().show()
        if self.source == "torch":
            import torch

            return torch.rand(2).numpy()
        draw = {
            "random": random.random,
            "numpy": np.random.normal,
            "generator": RNG.random,
            "legacy": LEGACY.random,
            "python": PYTHON.random,
        }
        return np.float32([draw[self.source](), 0])


_THE_ONE, _LOCKED = Short(10), Short(10)
_LOCKED.lock = threading.Lock()


def the_one(wrapped=False):
    return gymnasium.Wrapper(_THE_ONE) if wrapped else _THE_ONE


def locked():
    return _LOCKED


class Communal(Short):
    """Keeps its position in a list that belongs to the class."""

    position: ClassVar = [0]

    def reset(self, seed=None, options=None):
        self.position[0] = 0
        return super().reset(seed=seed)

    def pay(self, action):
        self.position[0] += 1
        return float(self.position[0])


LEDGER = {"moves": 0}


class Borrower(Short):
    """Counts its moves in a dict that is a global, or a default argument."""

    def __init__(self, is_global, default={"moves": 0}):  # noqa: B006
        super().__init__()
        self.held = None if is_global else default

    def pay(self, action):
        (self.held or LEDGER)["moves"] += 1
        return 1.0


class Stubborn(Short):
    """Draws from a generator with a fixed seed: in every step, or only for its `layout`."""

    def __init__(self, layout=False):
        super().__init__()
        self.rng = np.random.default_rng(42)
        self.wage = self.rng.random() if layout else None

    def pay(self, action):
        return self.wage or self.rng.random()


class Guesser(Short):
    """Pays 1 if a generator that has the episode's seed foretells the global one."""

    def reset(self, seed=None, options=None):
        self.own = random.Random(seed), np.random.RandomState(seed)
        return super().reset(seed=seed)

    def pay(self, action):
        return float(
            self.own[0].random() == random.random() or self.own[1].rand() == np.random.rand()
        )


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean = np.zeros(2)

    def observation(self, observation):
        self.running_mean += 0.1 * (observation - self.running_mean)
        return observation - self.running_mean


def normalised(wrapper, frozen=False):
    wrappers = {"observation": NormalizeObservation, "reward": NormalizeReward, "own": Centred}
    env = wrappers[wrapper](Short())
    env.update_running_mean = not frozen
    return env


class Fussy(Short):
    """Allows one action in turn, says which through `action_masks()`, and raises at any other."""

    action_space = Discrete(3)

    def action_masks(self):
        return np.arange(3) == self.moves % 3

    def pay(self, action):
        assert action == (self.moves - 1) % 3
        return 1.0


class Misfit(Short):
    def action_masks(self):
        return [True] * 5


class Cornered(Short):
    """Allows nothing at its second move, and has no mask for the row that it is truncated at."""

    def action_masks(self):
        return [[True, False], [False, False], [False, True]][self.moves]

    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        return observation, reward, False, over, info


class FussyPair(ParallelEnv):
    """Each agent may only give its own number."""

    metadata: ClassVar = {}
    possible_agents = (0, 1)
    render_mode = None

    def __init__(self, form):
        masks = {agent: np.arange(2) == agent for agent in self.possible_agents}
        forms = {"argument": lambda agent: masks[agent], "dict": lambda: masks}
        self.action_masks = forms.get(form, lambda: list(masks.values()))

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {0: 0, 1: 0}, {}

    def step(self, actions):
        assert actions == {0: 0, 1: 1}
        self.agents = []
        return {0: 0, 1: 0}, {0: 1, 1: 1}, {0: True, 1: True}, {}, {}


class Wages(AECEnv):
    """Three rounds, after each of which a earns 1 and b earns 2. `habit` is how it books that."""

    metadata: ClassVar = {"sides": [["a"], ["b"]]}
    possible_agents = ("a", "b")

    def __init__(self, habit="proper", rounds=3):
        self.habit, self.rounds = habit, rounds

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.round = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}
        if self.habit == "signing bonus":
            self._cumulative_rewards["b"] = 10

    def step(self, action):
        mover, habit = self.agent_selection, self.habit
        if self.terminations[mover]:
            self._was_dead_step(action)
            if habit == "severance" and self.agents:
                self._cumulative_rewards["b"] += 10
            return
        if habit != "never cleared":
            self._cumulative_rewards[mover] = 0
        if habit != "stale":
            self._clear_rewards()
        if mover == "b":
            self.round += 1
            self.terminations = dict.fromkeys(self.agents, self.round == self.rounds)
            self.rewards = {"a": 1, "b": 2}
            if habit != "never fed":
                self._accumulate_rewards()
            if habit == "last alone":
                self._clear_rewards()
        self.agent_selection = "b" if mover == "a" else "a"


class OwnLast(Wages):
    def last(self, observe=True):
        observation, reward, *rest = super().last(observe)
        return observation, 5 * reward, *rest


class Bystander(Wages):
    """The game is over after a's first move."""

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.terminations = {"a": True, "b": True}
        self.rewards = {"a": 1, "b": 1}
        return self._accumulate_rewards()


class Payslips(ParallelEnv):
    """Each agent is paid one of two lists of rewards, by its first action."""

    metadata: ClassVar = {"sides": [["a"], ["b"]]}
    possible_agents = ("a", "b")

    def __init__(self, zero, one, single=False):
        self.lists = [np.array(each, np.float32 if single else float) for each in (zero, one)]

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.moves = ["a", "b"], 0
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        rewards = {agent: self.lists[action][self.moves] for agent, action in actions.items()}
        self.moves += 1
        over = self.moves == len(self.lists[0])
        self.agents = [] if over else self.agents
        return {"a": 0, "b": 0}, rewards, {"a": over, "b": over}, {}, {}
