"""Instances of a PettingZoo or Gymnasium env, stepped one after another as a `BatchedEnv`."""

import random
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from marl import spaces
from marl.batch import Array, Batch
from marl.envs.adapters import (
    Agent,
    ApiViolation,
    EnvAdapter,
    Info,
    TupleAdapter,
    adapt,
    as_float,
    limits_time,
    state_space_of,
)
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.masks import MASK, flat_mask, mask_method
from marl.spaces import Space


class SerialEnv(BatchedEnv):
    def __init__(self, make: Callable[[], Any], num_envs: int) -> None:
        with closing(adapt(make()).env) as spare:
            is_tuple = TupleAdapter.fits(spare) and TupleAdapter.pays_each_agent(spare)
            self._adapters = [
                (TupleAdapter if is_tuple else adapt)(make()) for _ in range(num_envs)
            ]
        first, self.num_envs = self._adapters[0], num_envs
        if len({id(adapter.env) for adapter in self._adapters}) < num_envs:
            raise ApiViolation("its factory must return a new env from each call")
        own = first.spaces()
        self._agents = {str(agent): agent for agent in own}
        self.possible_agents = list(self._agents)
        self.observation_spaces = {str(agent): both[0] for agent, both in own.items()}
        self.action_spaces = {str(agent): both[1] for agent, both in own.items()}
        self.metadata = getattr(first.env, "metadata", None) or {}
        self.turn_based, self.has_time_limit = first.api == "aec", limits_time(first.env)
        self._movers: list[list[str]] = [[] for _ in range(num_envs)]
        self._mask_methods = list(map(mask_method, self._adapters))
        first.reset(0, probe := _Collector(self, 1))
        self._is_masked = probe.has_seen_a_mask or self._mask_methods[0] is not None
        self.state_space = state_space_of(first)

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        def reset(adapter: EnvAdapter, to: _Collector) -> None:
            random.seed(seed := int(seeds[to.row]))  # For an env that draws from them.
            np.random.seed(seed)
            adapter.reset(seed, to)

        return self._each(copies, reset)

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        values = {name: spaces.unstack(self.action_spaces[name], actions[name]) for name in actions}

        def step(adapter: EnvAdapter, to: _Collector) -> None:
            movers = self._movers[copies[to.row]]
            adapter.step({self._agents[name]: values[name][to.row] for name in movers}, to)

        return self._each(copies, step)

    def render(self, copy: int) -> Array | None:
        env = self._adapters[copy].env
        # In another mode it might open a window.
        if getattr(env.unwrapped, "render_mode", "rgb_array") == "rgb_array":
            with suppress(NotImplementedError):
                return picture if isinstance(picture := env.render(), np.ndarray) else None
        return None

    def close(self) -> None:
        for adapter in self._adapters:
            adapter.env.close()

    def _each(self, copies: Array, call: Callable[[EnvAdapter, "_Collector"], None]) -> TimeStep:
        collector, states = _Collector(self, len(copies)), []
        for collector.row, copy in enumerate(copies.tolist()):
            call(adapter := self._adapters[copy], collector)
            self._movers[copy] = collector.finish_row(adapter, self._mask_methods[copy])
            if self.with_state and self.state_space is not None:
                states.append(adapter.env.state())
        step = collector.step
        if states and self.state_space is not None:
            step.state = spaces.stack(self.state_space, states)
        if not self._is_masked:
            step.masks = None
        return step


class _Collector:
    """Implements `StepListener`, and writes what it hears into one row of a time step."""

    def __init__(self, env: BatchedEnv, count: int) -> None:
        self.row, self.has_seen_a_mask, self._count = 0, False, count
        self._spaces, names = env.observation_spaces, env.possible_agents
        self._rewards = {name: np.zeros(count) for name in names}
        self._terminated, self._truncated, self._acting = (
            {name: np.zeros(count, bool) for name in names} for _ in range(3)
        )
        sizes = {name: spaces.mask_size(env.action_spaces[name]) for name in names}
        self._masks = {name: np.ones((count, size), bool) for name, size in sizes.items() if size}
        self._infos: dict[str, dict[str, Array]] = {name: {} for name in names}
        self._movers: dict[Agent, Info] = {}
        self.step = TimeStep(
            {name: spaces.zeros(self._spaces[name], count) for name in names},
            self._rewards,
            self._terminated,
            self._truncated,
            self._masks,
            self._acting,
            infos=self._infos,
        )

    def on_reward(self, agent: Agent, reward: Any) -> None:
        self._rewards[self._name(agent)][self.row] += as_float(agent, reward)

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        name, row = self._name(agent), self.row
        if self._terminated[name][row] or self._truncated[name][row]:
            return
        self._terminated[name][row], self._truncated[name][row] = terminated, truncated
        if observation is not None:
            self._write(name, observation)
        elif not terminated:
            raise ApiViolation(f"it gave {name} no observation")
        if not (terminated or truncated):
            self._acting[name][row], self._movers[agent] = True, info
        for key, value in (info or {}).items():
            if key == MASK and name in self._masks:
                self._masks[name][row], self.has_seen_a_mask = flat_mask(value), True
            elif isinstance(value, int | float | np.integer | np.floating | np.bool_):
                self._infos[name].setdefault(str(key), np.full(self._count, np.nan))[row] = value

    def on_warning(self, cause: str, text: str) -> None:
        """The protocol has no warnings. `marl check` gives them, where it can import the env."""

    def finish_row(self, adapter: EnvAdapter, mask_of: Callable[[Agent], Any] | None) -> list[str]:
        """Add what the env does not say unasked. Returns the agents that must act."""
        movers, self._movers = self._movers, {}
        for agent, info in movers.items():
            if mask_of and MASK not in (info or {}) and str(agent) in self._masks:
                self._masks[str(agent)][self.row] = flat_mask(mask_of(agent))
        if adapter.api == "aec":  # In case the episode is cut off here.
            for agent in filter(lambda agent: agent not in movers, adapter.env.agents):
                self._write(str(agent), adapter.env.observe(agent))
        if not movers:  # It is over, for any agents that never appeared too.
            for name, terminated in self._terminated.items():
                terminated[self.row] |= not self._truncated[name][self.row]
        return list(map(str, movers))

    def _name(self, agent: Agent) -> str:
        if (name := str(agent)) not in self._spaces:
            raise ApiViolation(f"its agent {agent!r} is not among its possible_agents")
        return name

    def _write(self, name: str, observation: Any) -> None:
        space: Space = self._spaces[name]
        columns = spaces.flatten(space, self.step.observations[name])
        for column, part in zip(columns, spaces.flatten(space, observation), strict=True):
            if np.shape(part) != column.shape[1:]:
                raise ApiViolation(
                    f"{name}'s observation has the shape {np.shape(part)}, but its space is "
                    f"{spaces.brief(space)}"
                )
            column[self.row] = part
