"""Gymnasium's `VectorEnv` as a `BatchedEnv`, in each of its autoreset modes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.envs.adapters import ApiViolation, GymnasiumAdapter, reset_results, step_results
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.masks import MASK

AGENT = GymnasiumAdapter.AGENT


def copies_parameter(factory: Callable[..., Any]) -> inspect.Parameter | None:
    """The `num_envs` by which a factory offers to make many copies at once."""
    try:
        return inspect.signature(factory).parameters.get("num_envs")
    except ValueError:  # A compiled class may have no signature.
        return None


def as_batched(env: Any) -> BatchedEnv | None:
    """None for an env that is not batched."""
    if isinstance(env, VectorEnv):
        return VectorAdapter(env)
    return env if isinstance(env, BatchedEnv) else None


class VectorAdapter(BatchedEnv):
    """Only Gymnasium's own two classes are known to reset some copies with seeds of their own.

    Others may ignore `reset_mask` and reset every copy, and wrappers may refuse it. So those are
    left to reset by themselves, unless their autoreset is disabled.
    """

    possible_agents = (AGENT,)

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs, self.spec = env, env.num_envs, getattr(env, "spec", None)
        self.observation_spaces = {AGENT: env.single_observation_space}
        self.action_spaces = {AGENT: env.single_action_space}
        self.metadata = dict(env.metadata or {})
        self.has_time_limit = bool(getattr(self.spec, "max_episode_steps", None)) or isinstance(
            getattr(env.unwrapped, "envs", [None])[0], TimeLimit
        )
        # Gymnasium has the modes, and resets some copies alone, from version 1.1 on.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or self.metadata.get("autoreset_mode")
        usual = "SameStep" if gymnasium.__version__.startswith("0.") else "NextStep"
        self._mode = getattr(mode, "value", mode) or usual
        self._takes_seeds = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._takes_mask = self._mode == "Disabled" or (
            self._takes_seeds and env is env.unwrapped and mode is not None
        )
        self.weak_seeds = not (self._takes_seeds and self._takes_mask)
        self._is_masked: bool | None = None
        self._autoreset: tuple[Batch, Mapping[str, Any]]

    def reset(self, copies: Array, seeds: Array) -> TimeStep | None:
        by_copy = dict(zip(copies.tolist(), seeds.tolist(), strict=True))
        each = [by_copy.get(copy) for copy in range(self.num_envs)] if self._takes_seeds else None
        if len(copies) == self.num_envs:
            observation, info = reset_results(self._env.reset(seed=each or by_copy[0]))
            if self._is_masked is None:
                self._is_masked = MASK in info
            return self._time_step(observation, info)
        if self._takes_mask:
            options = {"reset_mask": np.isin(np.arange(self.num_envs), copies)}
            observation, info = reset_results(self._env.reset(seed=each, options=options))
        elif self._mode == "SameStep":
            observation, info = self._autoreset
        else:
            return None
        return self._time_step(batch.take(observation, copies), batch.take(_arrays(info), copies))

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        observation, reward, terminated, truncated, info = step_results(
            self._env.step(actions[AGENT])
        )
        if self._mode == "SameStep" and len(ended := np.flatnonzero(terminated | truncated)):
            self._autoreset = observation, info
            observation, info = self._before_autoreset(observation, info, ended)
        step = self._time_step(observation, info)
        return replace(step, rewards={AGENT: reward}, terminated=terminated, truncated=truncated)

    def render(self, copy: int) -> Array | None:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        return None if frames is None else frames[copy]

    def close(self) -> None:
        self._env.close()

    def _before_autoreset(
        self, observation: Batch, info: Mapping[str, Any], ended: Array
    ) -> tuple[Batch, dict[str, Array]]:
        """The observations and info, with the last ones put back where an episode has ended."""
        if (finals := info.get("final_obs", info.get("final_observation"))) is None:
            raise ApiViolation("it resets in the same step, so its info must hold `final_obs`")
        observation = batch.apply(np.copy, observation)
        batch.put(observation, ended, spaces.stack(self.observation_spaces[AGENT], finals[ended]))
        arrays = batch.apply(np.copy, _arrays(info))
        if isinstance(last := info.get("final_info"), Mapping):
            for name, values in _arrays(last).items():
                arrays.setdefault(name, np.zeros_like(values))[ended] = values[ended]
        return observation, arrays

    def _time_step(self, observation: Batch, info: Mapping[str, Any]) -> TimeStep:
        arrays = _arrays(info)
        masks = {AGENT: arrays[MASK]} if self._is_masked and MASK in arrays else None
        return TimeStep({AGENT: observation}, masks=masks, infos={AGENT: arrays})


def _arrays(info: Mapping[str, Any]) -> dict[str, Array]:
    """A vector info's numbers. `_KEY` says which copies have KEY, and the others get NaN."""
    arrays = {}
    for name, values in info.items():
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim:
            given = info.get(f"_{name}")
            is_sparse = values.ndim == 1 and given is not None and not np.all(given)
            arrays[name] = np.where(info[f"_{name}"], values, np.nan) if is_sparse else values
    return {name: values for name, values in arrays.items() if not str(name).startswith("_")}
