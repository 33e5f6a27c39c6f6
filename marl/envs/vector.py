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
from marl.envs.masks import MASK, flat_mask
from marl.errors import UnsupportedError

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
        self._mask_size = spaces.mask_size(env.single_action_space)
        self._is_masked: bool | None = None
        self._latest: tuple[Batch, Mapping[str, Any], Array]
        """The last step's observations and info, and where it ended an episode."""

    def reset(self, copies: Array, seeds: Array) -> TimeStep | None:
        by_copy = dict(zip(copies.tolist(), seeds.tolist(), strict=True))
        each = [by_copy.get(copy) for copy in range(self.num_envs)] if self._takes_seeds else None
        if len(copies) == self.num_envs:
            observation, info = reset_results(self._env.reset(seed=each or by_copy[0]))
            if self._is_masked is None:
                self._is_masked = MASK in info and self._mask_size > 0
            return self._time_step(observation, info)
        if self._takes_mask:
            options = {"reset_mask": np.isin(np.arange(self.num_envs), copies)}
            observation, info = reset_results(self._env.reset(seed=each, options=options))
        else:
            observation, info, has_ended = self._latest
            if not has_ended[copies].all():
                raise UnsupportedError(
                    "a VectorEnv that resets by itself cannot begin one copy anew in the middle of "
                    "an episode, as --max-episode-steps needs. Give the env its own time limit."
                )
            if self._mode == "NextStep":
                return None
        step = self._time_step(observation, info)
        parts = step.observations, step.masks, step.infos
        observations, masks, infos = (batch.take(part, copies) for part in parts)
        return TimeStep(observations, masks=masks, infos=infos)

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        observation, reward, terminated, truncated, info = step_results(
            self._env.step(actions[AGENT])
        )
        self._latest = observation, info, np.logical_or(terminated, truncated)
        step = self._time_step(observation, info)
        if self._mode == "SameStep" and len(ended := np.flatnonzero(self._latest[2])):
            step = self._before_autoreset(observation, info, ended)
        return replace(step, rewards={AGENT: reward}, terminated=terminated, truncated=truncated)

    def render(self, copy: int) -> Array | None:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        return None if frames is None else frames[copy]

    def close(self) -> None:
        self._env.close()

    def _before_autoreset(
        self, observation: Batch, info: Mapping[str, Any], ended: Array
    ) -> TimeStep:
        """With the last observations, masks and infos put back where an episode has ended."""
        if (finals := info.get("final_obs", info.get("final_observation"))) is None:
            raise ApiViolation("it resets in the same step, so its info must hold `final_obs`")
        observation, arrays = batch.apply(np.copy, (observation, self._arrays(info)))
        batch.put(observation, ended, spaces.stack(self.observation_spaces[AGENT], finals[ended]))
        if isinstance(last := info.get("final_info"), Mapping):
            for name, values in self._arrays(last).items():
                arrays.setdefault(name, np.zeros_like(values))[ended] = values[ended]
        return self._time_step(observation, arrays)

    def _time_step(self, observation: Batch, info: Mapping[str, Any]) -> TimeStep:
        arrays = self._arrays(info)
        masks = {AGENT: arrays[MASK]} if self._is_masked else None
        return TimeStep({AGENT: observation}, masks=masks, infos={AGENT: arrays})

    def _arrays(self, info: Mapping[str, Any]) -> dict[str, Array]:
        """A vector info's numbers. `_KEY` says which copies have KEY, and the others get NaN."""
        arrays = {}
        for name, values in info.items():
            is_numbers = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
            if is_numbers and values.ndim and not str(name).startswith("_"):
                given = info.get(f"_{name}", True)
                is_sparse = values.ndim == 1 and not np.all(given)
                arrays[name] = np.where(given, values, np.nan) if is_sparse else values
        if self._is_masked:  # As for a single env, an info without a mask allows every action.
            arrays[MASK] = masks = np.ones((self.num_envs, self._mask_size), bool)
            for copy in np.flatnonzero(info.get(f"_{MASK}", [MASK in info] * self.num_envs)):
                masks[copy] = flat_mask(info[MASK][copy])
        return arrays
