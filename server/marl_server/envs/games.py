"""One instance of a parallel, AEC or Gymnasium env. Only this file knows how those differ."""

from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Protocol, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Tuple
from pettingzoo import AECEnv, ParallelEnv

from marl.description import Api
from marl.spaces import Space

Agent: TypeAlias = Hashable
"""The env's own id for a seat, which need not be a string."""
Info: TypeAlias = Mapping[Any, Any] | None


class BrokenRule(Exception):
    """Says what an env did wrong. Whoever catches it adds which env, and in which episode."""


class Listener(Protocol):
    """Hears what happens in an episode. It copies what it keeps, since envs reuse buffers."""

    def earn(self, agent: Agent, reward: Any) -> None: ...

    def show(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        """The agent must act, or its episode has ended. An ending may be shown more than once."""


class Game(Protocol):
    api: Api
    env: Any

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        """The observation and action space of every agent that can appear."""

    def reset(self, seed: int, listener: Listener) -> None: ...

    def step(self, actions: dict[Agent, Any], listener: Listener) -> None:
        """Take one step. If no agent is then shown that must act, the episode is over."""


def adapt(env: Any) -> Game:
    if isinstance(env, ParallelEnv):
        return ParallelGame(env)
    if isinstance(env, AECEnv):
        return AecGame(env)
    if isinstance(env, gymnasium.Env):
        return GymnasiumGame(env)
    raise BrokenRule(
        f"its factory returned a {type(env).__name__}, "
        "not a pettingzoo.ParallelEnv, a pettingzoo.AECEnv or a gymnasium.Env"
    )


class GymnasiumGame:
    api: Api = "gymnasium"
    AGENT = "agent_0"

    def __init__(self, env: Any) -> None:
        self.env = env

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return {self.AGENT: (self.env.observation_space, self.env.action_space)}

    def reset(self, seed: int, listener: Listener) -> None:
        observation, info = _reset_results(self.env.reset(seed=seed))
        listener.show(self.AGENT, observation, False, False, info)

    def step(self, actions: dict[Agent, Any], listener: Listener) -> None:
        result = self.env.step(actions[self.AGENT])
        observation, reward, terminated, truncated, info = _step_results(result)
        listener.earn(self.AGENT, reward)
        listener.show(self.AGENT, observation, terminated, truncated, info)


class TupleGame:
    """Several agents behind Gymnasium's interface: Tuple spaces, and a list of rewards."""

    api: Api = "gymnasium"

    def __init__(self, env: Any) -> None:
        self.env = env
        self._agents = [f"agent_{index}" for index in range(len(env.action_space))]

    @staticmethod
    def fits(env: Any) -> bool:
        """Whether the spaces could be those of several agents. They could also be one agent's."""
        if not isinstance(env, gymnasium.Env):
            return False
        seen, done = env.observation_space, env.action_space
        return isinstance(seen, Tuple) and isinstance(done, Tuple) and len(seen) == len(done)

    @staticmethod
    def pays_each_agent(env: Any) -> bool:
        space = deepcopy(env.action_space)
        space.seed(0)
        try:
            env.reset(seed=0)
            return bool(np.shape(env.step(space.sample())[1]) == (len(space),))
        except Exception:  # The action may have been illegal. A real fault will show again in play.
            return False

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        pairs = zip(self.env.observation_space, self.env.action_space, strict=True)
        return dict(zip(self._agents, pairs, strict=True))

    def reset(self, seed: int, listener: Listener) -> None:
        observations, info = _reset_results(self.env.reset(seed=seed))
        for agent, observation in self._each(observations, "observation"):
            listener.show(agent, observation, False, False, info)

    def step(self, actions: dict[Agent, Any], listener: Listener) -> None:
        result = self.env.step(tuple(actions[agent] for agent in self._agents))
        observations, rewards, terminated, truncated, info = _step_results(result)
        for agent, reward in self._each(rewards, "reward"):
            listener.earn(agent, reward)
        # Every step needs every agent's action, so one that is done plays on until all are.
        endings = np.zeros((len(self._agents), 2), bool)
        endings[:, 0], endings[:, 1] = terminated, truncated
        endings &= endings.any(axis=1).all()
        shown = zip(self._each(observations, "observation"), endings.tolist(), strict=True)
        for (agent, observation), ending in shown:
            listener.show(agent, observation, ending[0], ending[1], info)

    def _each(self, values: Any, what: str) -> Iterator[tuple[Agent, Any]]:
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != len(self._agents):
            raise BrokenRule(f"it must give one {what} for each of its {len(self._agents)} agents")
        return zip(self._agents, values, strict=True)


class ParallelGame:
    api: Api = "parallel"

    def __init__(self, env: Any) -> None:
        self.env = env

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return _pettingzoo_spaces(self.env)

    def reset(self, seed: int, listener: Listener) -> None:
        observations, infos = _reset_results(self.env.reset(seed=seed))
        for agent in self.env.agents:
            listener.show(agent, observations.get(agent), False, False, infos.get(agent))

    def step(self, actions: dict[Agent, Any], listener: Listener) -> None:
        acted = set(actions)
        result = self.env.step(actions)
        observations, rewards, terminations, truncations, infos = _step_results(result)
        for agent, reward in rewards.items():
            listener.earn(agent, reward)
        living = set(self.env.agents)
        for agent in acted.union(living, terminations):
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False)
            if not (terminated or truncated or agent in living):
                if agent not in acted:
                    continue
                terminated = True  # It was removed without a word.
            listener.show(agent, observations.get(agent), terminated, truncated, infos.get(agent))


class AecGame:
    api: Api = "aec"

    def __init__(self, env: Any) -> None:
        self.env = env
        self._present: set[Agent] = set()

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return _pettingzoo_spaces(self.env)

    def reset(self, seed: int, listener: Listener) -> None:
        self.env.reset(seed=seed)
        self._present = set()
        self._find_mover(listener)

    def step(self, actions: dict[Agent, Any], listener: Listener) -> None:
        (action,) = actions.values()
        self.env.step(action)
        for agent, reward in self.env.rewards.items():  # Now, before a dead step erases them.
            listener.earn(agent, reward)
        self._find_mover(listener)

    def _find_mover(self, listener: Listener) -> None:
        """Take the dead steps that are due, and show the agent that moves next, if one does."""
        env = self.env
        ended: set[Agent] = set()
        removed: set[Agent] = set()
        while agents := set(env.agents):
            selected = env.agent_selection
            if not self._is_done(selected):
                self._show(selected, listener)
                break
            if selected in removed:
                raise BrokenRule(f"{selected} is done, but step(None) did not remove it")
            # Every last observation is read before any dead step, which may change them all.
            for agent in filter(self._is_done, env.agents):
                if agent not in ended:
                    self._show(agent, listener)
                    ended.add(agent)
            env.step(None)
            removed.add(selected)
        for agent in self._present - agents - ended:  # Removed without a word.
            listener.show(agent, None, True, False, None)
        self._present = agents

    def _is_done(self, agent: Agent) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _show(self, agent: Agent, listener: Listener) -> None:
        env = self.env
        ending = env.terminations[agent], env.truncations[agent]
        listener.show(agent, env.observe(agent), *ending, env.infos.get(agent))


def _step_results(result: Any) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise BrokenRule("step() must return (observation, reward, terminated, truncated, info)")
    return result


def _reset_results(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise BrokenRule("reset() must return (observation, info), and info must be a dict")
    return result[0], result[1]


def _pettingzoo_spaces(env: Any) -> dict[Agent, tuple[Space, Space]]:
    if not hasattr(env, "possible_agents"):
        raise BrokenRule("it must list every agent that can appear in possible_agents")
    return {
        agent: (env.observation_space(agent), env.action_space(agent))
        for agent in env.possible_agents
    }
