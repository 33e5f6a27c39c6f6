"""Adapters that give parallel, AEC and Gymnasium envs one interface, an instance at a time."""

import math
import reprlib
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Protocol, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Tuple
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from marl import spaces
from marl.description import Api
from marl.envs.batched import BatchedEnv
from marl.errors import InputError
from marl.spaces import Space

Agent: TypeAlias = Hashable
"""The env's own id for a seat, which need not be a string."""
Info: TypeAlias = Mapping[Any, Any] | None


class ApiViolation(Exception):
    """The env broke its API's rules. Whoever catches this adds the env and the episode."""


class StepListener(Protocol):
    """Receives a step's rewards and observations. It must copy them: envs reuse buffers."""

    def on_reward(self, agent: Agent, reward: Any) -> None: ...

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        """The agent must act, or its episode has ended. An ending may be reported repeatedly."""

    def on_warning(self, cause: str, text: str) -> None:
        """The env did something doubtful, and the step goes on."""


class EnvAdapter(Protocol):
    api: Api
    env: Any

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        """The observation and action space of every agent that can appear."""

    def reset(self, seed: int, listener: StepListener) -> None: ...

    def step(self, actions: dict[Agent, Any], listener: StepListener) -> None:
        """Take one step. The episode is over if no agent is then asked to act."""

    def report_waiting(self, listener: StepListener) -> None:
        """Report any agents that wait for their turn, since the episode is being cut off."""
        return


def api_of(env: Any) -> Api | None:
    """The light install lacks PettingZoo, but an env of its kind has imported it."""
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.ParallelEnv):
            return "parallel"
        if isinstance(env, pettingzoo.AECEnv):
            return "aec"
    return "gymnasium" if isinstance(env, gymnasium.Env) else None


def adapt(env: Any) -> EnvAdapter:
    kind = type(env).__name__
    if isinstance(env, BatchedEnv | VectorEnv):
        raise ApiViolation(
            f"its factory returned a {kind}, which holds many copies, so it needs a parameter "
            "`num_envs`, for their number"
        )
    if any(type(layer).__name__ == "GymnasiumVectorizedWrapper" for layer in layers(env)):
        raise ApiViolation(
            "VMAS's gymnasium_vec wrapper is neither one gymnasium.Env nor a VectorEnv, and cannot "
            "reset one copy. Name the env vmas/SCENARIO, or return a marl.BatchedEnv."
        )
    if (api := api_of(env)) is None:
        raise ApiViolation(
            f"its factory returned a {kind}, not a pettingzoo.ParallelEnv, a pettingzoo.AECEnv or "
            "a gymnasium.Env. With a parameter `num_envs`, it may also return a "
            "gymnasium.vector.VectorEnv or a marl.BatchedEnv."
        )
    return {"parallel": ParallelAdapter, "aec": AecAdapter}.get(api, GymnasiumAdapter)(env)


class GymnasiumAdapter(EnvAdapter):
    api: Api = "gymnasium"
    AGENT = "agent_0"

    def __init__(self, env: Any) -> None:
        self.env = env

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return {self.AGENT: (self.env.observation_space, self.env.action_space)}

    def reset(self, seed: int, listener: StepListener) -> None:
        observation, info = reset_results(self.env.reset(seed=seed))
        listener.on_observation(self.AGENT, observation, False, False, info)

    def step(self, actions: dict[Agent, Any], listener: StepListener) -> None:
        result = self.env.step(actions[self.AGENT])
        observation, reward, terminated, truncated, info = step_results(result)
        listener.on_reward(self.AGENT, reward)
        listener.on_observation(self.AGENT, observation, terminated, truncated, info)


class TupleAdapter(EnvAdapter):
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
        observations, actions = env.observation_space, env.action_space
        return (
            isinstance(observations, Tuple)
            and isinstance(actions, Tuple)
            and len(observations) == len(actions)
        )

    @staticmethod
    def pays_each_agent(env: Any) -> bool:
        """Whether a step returns a reward for each agent. It resets and steps the env."""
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

    def reset(self, seed: int, listener: StepListener) -> None:
        observations, info = reset_results(self.env.reset(seed=seed))
        for agent, observation in self._each(observations, "observation"):
            listener.on_observation(agent, observation, False, False, info)

    def step(self, actions: dict[Agent, Any], listener: StepListener) -> None:
        result = self.env.step(tuple(actions[agent] for agent in self._agents))
        observations, rewards, terminated, truncated, info = step_results(result)
        for agent, reward in self._each(rewards, "reward"):
            listener.on_reward(agent, reward)
        # Every step needs every agent's action, so one that is done plays on until all are.
        endings = np.zeros((len(self._agents), 2), bool)
        endings[:, 0], endings[:, 1] = terminated, truncated
        endings &= endings.any(axis=1).all()
        shown = zip(self._each(observations, "observation"), endings.tolist(), strict=True)
        for (agent, observation), ending in shown:
            listener.on_observation(agent, observation, ending[0], ending[1], info)

    def _each(self, values: Any, what: str) -> Iterator[tuple[Agent, Any]]:
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != len(self._agents):
            raise ApiViolation(
                f"it must give one {what} for each of its {len(self._agents)} agents"
            )
        return zip(self._agents, values, strict=True)


class ParallelAdapter(EnvAdapter):
    api: Api = "parallel"

    def __init__(self, env: Any) -> None:
        self.env = env

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return _pettingzoo_spaces(self.env)

    def reset(self, seed: int, listener: StepListener) -> None:
        observations, infos = reset_results(self.env.reset(seed=seed))
        for agent in self.env.agents:
            listener.on_observation(agent, observations.get(agent), False, False, infos.get(agent))

    def step(self, actions: dict[Agent, Any], listener: StepListener) -> None:
        acted = set(actions)
        result = self.env.step(actions)
        observations, rewards, terminations, truncations, infos = step_results(result)
        for agent, reward in rewards.items():
            listener.on_reward(agent, reward)
        living = set(self.env.agents)
        for agent in acted.union(living, terminations):
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False)
            if not (terminated or truncated or agent in living):
                if agent not in acted:
                    continue
                terminated = True  # It left `agents` without being marked as done.
            listener.on_observation(
                agent, observations.get(agent), terminated, truncated, infos.get(agent)
            )


class AecAdapter(EnvAdapter):
    api: Api = "aec"

    def __init__(self, env: Any) -> None:
        self.env = env
        self._present: set[Agent] = set()
        self._rewards = AecRewards()

    def spaces(self) -> dict[Agent, tuple[Space, Space]]:
        return _pettingzoo_spaces(self.env)

    def reset(self, seed: int, listener: StepListener) -> None:
        self.env.reset(seed=seed)
        self._present, self._rewards = set(), AecRewards()
        self._find_mover(listener)

    def step(self, actions: dict[Agent, Any], listener: StepListener) -> None:
        (action,) = actions.values()
        self.env.step(action)
        for agent, reward in self.env.rewards.items():  # Now, before a dead step erases them.
            self._rewards.pay(agent, as_float(agent, reward), listener)
        self._find_mover(listener)

    def report_waiting(self, listener: StepListener) -> None:
        for agent in self.env.agents:
            if agent != self.env.agent_selection:
                if not self._overrides_last:
                    self._rewards.settle(agent, self._last_reward(agent), listener)
                self._report(agent, listener)
            self._rewards.compare(agent, listener)

    def _find_mover(self, listener: StepListener) -> None:
        """Step the agents that are done with None, then report the agent that moves next."""
        env = self.env
        ended: set[Agent] = set()
        removed: set[Agent] = set()
        while agents := set(env.agents):
            selected = env.agent_selection
            if not self._is_done(selected):
                self._rewards.settle(selected, self._last_reward(selected), listener)
                self._report(selected, listener)
                break
            if selected in removed:
                raise ApiViolation(f"{selected} is done, but step(None) did not remove it")
            self._rewards.settle(selected, self._last_reward(selected), listener)
            self._rewards.compare(selected, listener)
            # Every last observation is read before any dead step, which may change them all.
            for agent in filter(self._is_done, env.agents):
                if agent not in ended:
                    self._report(agent, listener)
                    ended.add(agent)
            env.step(None)
            removed.add(selected)
        for agent in self._present - agents - ended:  # They left without being marked as done.
            listener.on_observation(agent, None, True, False, None)
        self._present = agents

    @property
    def _overrides_last(self) -> bool:
        return type(self.env).last is not sys.modules["pettingzoo"].AECEnv.last

    def _last_reward(self, agent: Agent) -> float:
        """What `last()` gives the agent. Calling it would build the observation twice."""
        if self._overrides_last:
            return as_float(agent, self.env.last()[1])
        return as_float(agent, getattr(self.env, "_cumulative_rewards", {}).get(agent, 0.0))

    def _is_done(self, agent: Agent) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _report(self, agent: Agent, listener: StepListener) -> None:
        env = self.env
        ending = env.terminations[agent], env.truncations[agent]
        listener.on_observation(agent, env.observe(agent), *ending, env.infos.get(agent))


class AecRewards:
    """Reconciles an episode's two accounts of reward: `rewards` after each step, and `last()`.

    PettingZoo's own loop reads `last()`, so that counts where they differ. But in some envs it is
    never fed, or never cleared, and then `rewards` is what their authors meant.
    """

    def __init__(self) -> None:
        self._since_turn: dict[Agent, float] = defaultdict(float)
        self._by_rewards: dict[Agent, float] = defaultdict(float)
        self._by_last: dict[Agent, float] = defaultdict(float)
        self._volume = 0.0
        self._last_counts: bool | None = None  # Decided when they first differ.

    def pay(self, agent: Agent, reward: float, listener: StepListener) -> None:
        listener.on_reward(agent, reward)
        if reward:
            self._since_turn[agent] += reward
            self._by_rewards[agent] += reward
            self._volume += abs(reward)

    def settle(self, agent: Agent, last: float, listener: StepListener) -> None:
        """Call it on the agent's turn, with the reward from `last()`."""
        paid = self._since_turn.pop(agent, 0.0)
        if self._differ(last, paid):
            if self._last_counts is None:
                never_fed = not (last or any(self._by_last.values()))
                never_cleared = last and not self._differ(last, self._by_rewards[agent])
                self._last_counts = not (never_fed or never_cleared)
            if self._last_counts:
                listener.on_reward(agent, last - paid)
        self._by_last[agent] += last

    def compare(self, agent: Agent, listener: StepListener) -> None:
        """Warn if the agent's return depends on the account."""
        rewards, last = self._by_rewards[agent], self._by_last[agent]
        if self._last_counts is None or not self._differ(rewards, last):
            return
        if not self._volume:
            listener.on_warning("last alone", f"{agent} is paid by last(), but not by `rewards`")
        else:
            listener.on_warning(
                "rewards",
                f"{agent}'s return is {last:g} by last() and {rewards:g} by `rewards`, and "
                f"{'last()' if self._last_counts else '`rewards`'} is used. In each step, zero the "
                "mover's _cumulative_rewards, set `rewards`, and call _accumulate_rewards().",
            )

    def _differ(self, one: float, other: float) -> bool:
        """By more than adding in float32 could explain."""
        return not math.isclose(one, other, rel_tol=0, abs_tol=1e-6 * self._volume)


def as_float(agent: Agent, reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise ApiViolation(f"{agent}'s reward is {reprlib.repr(reward)}, not a number") from None


def layers(env: Any) -> list[Any]:
    """An env's wrappers, the outermost first, and then the env itself."""
    held = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env"))
    inner = next((x for x in held if api_of(x)), None)
    return [env] if inner is None or inner is env else [env, *layers(inner)]


def limits_time(env: Any) -> bool:
    """Whether the env, or one of its wrappers, declares a time limit."""
    return any(
        isinstance(layer, TimeLimit)
        or isinstance(getattr(layer, "max_cycles", None), int)
        or getattr(getattr(layer, "spec", None), "kwargs", {}).get("max_num_frames_per_episode")
        for layer in layers(env)
    )


def state_space_of(adapter: EnvAdapter) -> Space | None:
    """None unless the env, which has been reset, gives a state of a space that can be hosted."""
    space = None if adapter.api == "gymnasium" else getattr(adapter.env, "state_space", None)
    if not isinstance(space, gymnasium.Space):
        return None
    try:
        spaces.leaves(space)
        adapter.env.state()
    except (InputError, NotImplementedError):
        return None
    return space


def step_results(result: Any) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise ApiViolation("step() must return (observation, reward, terminated, truncated, info)")
    return result


def reset_results(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise ApiViolation("reset() must return (observation, info), and info must be a dict")
    return result[0], result[1]


def _pettingzoo_spaces(env: Any) -> dict[Agent, tuple[Space, Space]]:
    if not hasattr(env, "possible_agents"):
        raise ApiViolation("it must list every agent that can appear in possible_agents")
    return {
        agent: (env.observation_space(agent), env.action_space(agent))
        for agent in env.possible_agents
    }
