"""VMAS: Bettini et al., "A vectorized multi-agent simulator for collective robot learning"."""

import io
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import Api
from marl.envs.batched import BatchedEnv, TimeStep


def names() -> dict[str, Api]:
    """Found as files, since importing VMAS imports torch."""
    if not ((spec := find_spec("vmas")) and spec.origin):
        raise ModuleNotFoundError(name="vmas")
    files = Path(spec.origin).with_name("scenarios").rglob("[!_]*.py")
    return {file.stem: "parallel" for file in files}


class VmasEnv(BatchedEnv):
    """Takes the arguments of `vmas.make_env`, such as `device` and `n_agents`.

    Each episode begins from its own seed, but a scenario's noise is drawn for all copies at once.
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
        self.num_envs, self.has_time_limit = num_envs, max_steps is not None
        self.possible_agents = agents = [agent.name for agent in env.agents]
        self.observation_spaces = {a: spaces.convert(env.observation_space[a]) for a in agents}
        self.action_spaces = {a: spaces.convert(env.action_space[a]) for a in agents}
        rivals = [agent.name for agent in env.agents if agent.adversary or "_red_" in agent.name]
        self.metadata = {"sides": [rivals, [a for a in agents if a not in rivals]]}

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        for copy, seed in zip(copies.tolist(), seeds.tolist(), strict=True):
            self._env.seed(seed)
            self._env.reset_at(copy, return_observations=False)
        (observations,) = self._env.get_from_scenario(True, False, False, False)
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
