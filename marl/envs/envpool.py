"""EnvPool: Weng et al., "A highly parallel reinforcement learning environment execution engine"."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import envpool
import numpy as np

from marl.batch import Array, Batch
from marl.description import Api
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.vector import AGENT
from marl.errors import InputError


def names() -> dict[str, Api]:
    return dict.fromkeys(envpool.list_all_envs(), "parallel")


class PoolEnv(BatchedEnv):
    """Takes the arguments of `envpool.make`. A pool takes seeds only when it is built."""

    possible_agents = (AGENT,)
    weak_seeds = True
    _pool: Any = None

    def __init__(self, name: str, /, num_envs: int, **kwargs: Any) -> None:
        if ours := kwargs.keys() & {"batch_size", "env_seed", "seed"}:
            raise InputError(f"env 'envpool/{name}': the match sets {min(ours)}. Leave it out.")
        spec = envpool.make_spec(name, **kwargs)
        if spec.config.max_num_players > 1:
            raise InputError(f"env 'envpool/{name}' has several players: only one can be hosted")
        self._make = partial(envpool.make_gymnasium, name, num_envs=num_envs, **kwargs)
        self.num_envs = num_envs
        self.observation_spaces = {AGENT: spec.gymnasium_observation_space}
        self.action_spaces = {AGENT: spec.gymnasium_action_space}
        self.has_time_limit = spec.config.max_episode_steps < np.iinfo(np.int32).max

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        if len(copies) == self.num_envs:
            self.close()
            self._pool = self._make(seed=seeds.tolist())
        observation, _ = self._pool.reset(copies.astype(np.int32))
        return TimeStep({AGENT: observation})

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        observation, reward, terminated, truncated, info = self._pool.step(actions[AGENT], copies)
        numbers = {name: values for name, values in info.items() if not isinstance(values, dict)}
        del numbers["env_id"]
        return TimeStep(
            {AGENT: observation}, {AGENT: reward}, terminated, truncated, infos={AGENT: numbers}
        )

    def render(self, copy: int) -> Array | None:
        return self._pool.render(copy)[0] if self._pool.render_mode else None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
