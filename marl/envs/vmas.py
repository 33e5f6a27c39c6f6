"""VMAS: Bettini et al., "A vectorized multi-agent simulator for collective robot learning"."""

import io
import random
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import Api
from marl.envs.batched import BatchedEnv, TimeStep

_FEW = 32
"""Resetting one copy costs as much as resetting all, so only so few are always reset one by one."""


def names() -> dict[str, Api]:
    """Found as files, since importing VMAS imports torch."""
    if not ((spec := find_spec("vmas")) and spec.origin):
        raise ModuleNotFoundError(name="vmas")
    files = Path(spec.origin).with_name("scenarios").rglob("[!_]*.py")
    return {file.stem: "parallel" for file in files}


class VmasEnv(BatchedEnv):
    """Takes the arguments of `vmas.make_env`, such as `device` and `n_agents`.

    A copy that is reset alone begins from its own seed, but noise is drawn for all at once.
    """

    weak_seeds = True

    def __init__(
        self,
        name: str,
        /,
        num_envs: int,
        max_steps: int | None = 200,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        import torch

        with redirect_stderr(io.StringIO()):  # It imports gym, which prints a notice.
            import vmas
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")  # A misspelt one would be ignored.
            self._env = env = vmas.make_env(
                name,
                num_envs,
                max_steps=max_steps,
                dict_spaces=True,
                terminated_truncated=True,
                wrapper=None,
                **kwargs,
            )
        on_cpu = env.device.type == "cpu"  # Seeding every device takes longer than a reset.
        self._seed_torch = torch.default_generator.manual_seed if on_cpu else torch.manual_seed
        self.num_envs, self.has_time_limit = num_envs, max_steps is not None
        self.possible_agents = agents = [agent.name for agent in env.agents]
        self.observation_spaces = {a: spaces.convert(env.observation_space[a]) for a in agents}
        self.action_spaces = {a: spaces.convert(env.action_space[a]) for a in agents}
        rivals = [agent.name for agent in env.agents if agent.adversary or "_red_" in agent.name]
        self.metadata = {"sides": [rivals, [a for a in agents if a not in rivals]]}

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        env = self._env
        if len(copies) == self.num_envs:
            observations = env.reset(int(seeds[0]))  # This also seeds the noise of its steps.
            if self.num_envs > _FEW:
                return TimeStep(_numpy(observations))
        # As `seed` and `reset_at` do, but they swap three generators' states twice for each copy.
        for copy, seed in zip(copies.tolist(), seeds.tolist(), strict=True):
            self._seed_torch(seed)
            np.random.seed(seed)
            random.seed(seed)
            env.scenario.env_reset_world_at(copy)
        env.steps[copies] = 0
        (observations,) = env.get_from_scenario(True, False, False, False)
        return TimeStep(batch.take(_numpy(observations), copies))

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        results = _numpy(tuple(self._env.step(dict(actions))))
        observations, rewards, terminated, truncated, infos = results
        rewards = {agent: reward.ravel() for agent, reward in rewards.items()}  # Some give columns.
        return TimeStep(observations, rewards, terminated, truncated, infos=infos)

    def render(self, copy: int) -> Array:
        picture: Array = self._env.render("rgb_array", copy)
        return picture


def _numpy(tensors: Any) -> Batch:
    return batch.apply(lambda tensor: tensor.numpy(force=True), tensors)
