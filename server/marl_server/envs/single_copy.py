"""One copy of a `BatchedEnv` as a PettingZoo env, for private envs and for rendering."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from marl import spaces
from marl.envs.batched import BatchedEnv
from marl.envs.masks import MASK
from marl.spaces import Space
from marl_server.envs.batched import BatchedCopies
from marl_server.envs.columns import blank
from marl_server.envs.interface import Actions, EnvConfig, EpisodeSchedule, StepResult
from marl_server.envs.time_steps import check_declaration


def single_copy(id: str, env: BatchedEnv, render_mode: str | None) -> "SingleCopy":
    return (_AecCopy if env.turn_based else _ParallelCopy)(id, env, render_mode)


class SingleCopy:
    """Keeps each agent's latest row, in the attributes of an AEC env."""

    def __init__(self, id: str, env: BatchedEnv, render_mode: str | None) -> None:
        check_declaration(env, 1)
        self._env, self._config = env, EnvConfig(id, grant_info=True, grant_state=True)
        self.possible_agents, self.state_space = list(env.possible_agents), env.state_space
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"]}
        self.render_mode, self._rng = render_mode, np.random.default_rng()

    def observation_space(self, agent: str) -> Space:
        return self._env.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self._env.action_spaces[agent]

    def state(self) -> Any:
        if self.state_space is None:
            raise NotImplementedError("this env has no global state")
        return self._state

    def render(self) -> Any:
        return self._env.render(0)

    def close(self) -> None:
        self._env.close()

    def _reset(self, seed: int | None) -> None:
        if seed is None:
            seed = int(self._rng.integers(2**31))
        else:
            self._rng = np.random.default_rng(seed)
        once = EpisodeSchedule(0, 1, np.zeros(1, np.int64), 1, fixed=np.array([seed % 2**31]))
        self._copies = BatchedCopies(self._env, self._config, once)
        self._observations = {a: blank(self.observation_space(a)) for a in self.possible_agents}
        self.terminations = dict.fromkeys(self.possible_agents, False)
        self.truncations = dict(self.terminations)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.possible_agents}
        self._read(self._copies.start())

    def _step(self, actions: Mapping[str, Any]) -> None:
        copy, given = np.zeros(1, np.int32), {}
        for agent in self._acting:
            space = self.action_space(agent)
            given[agent] = Actions(copy, spaces.typed(space, actions[agent]))
        self._read(self._copies.step(given))

    def _read(self, result: StepResult) -> None:
        self._acting = [agent for agent, row in result.rows.items() if row.acts[0]]
        self._earned = {agent: float(row.reward[0]) for agent, row in result.rows.items()}
        for agent, row in result.rows.items():
            (self._observations[agent],) = spaces.unstack(
                self.observation_space(agent), row.observation
            )
            self.terminations[agent] = bool(row.terminated[0])
            self.truncations[agent] = bool(row.truncated[0])
            assert row.info is not None
            self.infos[agent] = row.info[0]
            if row.mask is not None:
                self.infos[agent][MASK] = row.mask[0].astype(np.int8)
            if self.state_space is not None:
                (self._state,) = spaces.unstack(self.state_space, row.state)


class _ParallelCopy(SingleCopy, ParallelEnv):  # type: ignore[misc]
    def reset(self, seed: int | None = None, options: object = None) -> tuple[Any, ...]:
        self._reset(seed)
        self.agents = self._acting
        return self._shown(self._observations), self._shown(self.infos)

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        self._step(actions)
        self.agents = [
            agent
            for agent in self.possible_agents
            if (agent in self.agents or agent in self._acting)
            and not (self.terminations[agent] or self.truncations[agent])
        ]
        results = self._observations, self._earned, self.terminations, self.truncations, self.infos
        return tuple(map(self._shown, results))

    def _shown(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {agent: values[agent] for agent in self._earned}


class _AecCopy(SingleCopy, AECEnv):  # type: ignore[misc]
    """An agent is paid, and its observation renewed, when its turn comes."""

    def reset(self, seed: int | None = None, options: object = None) -> None:
        self._reset(seed)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._select()

    def observe(self, agent: str) -> Any:
        return self._observations[agent]

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0.0
        self._step({agent: action})
        self._select()

    def _select(self) -> None:
        self.rewards = {agent: self._earned.get(agent, 0.0) for agent in self.agents}
        self._accumulate_rewards()
        self.agent_selection: str = next(iter(self._acting or self.agents))
        self._deads_step_first()
