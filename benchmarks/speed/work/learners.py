"""Our learners, training through a server."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import marl_arena
from benchmarks.speed.work import recipes
from benchmarks.speed.work.recipes import DDPG, PPO
from marl.learners.settings.base import Settings


def ppo(rollouts: int) -> float:
    """Env steps a second, with one set of weights for all seats."""
    steps = rollouts * PPO.horizon * recipes.PPO_COPIES
    trained = _train(recipes.PPO_ENV, PPO, steps=steps, copies=recipes.PPO_COPIES, pipeline=True)
    updates, due = trained.learners[0].updates, rollouts * PPO.epochs * recipes.PPO_MINIBATCHES
    if updates != due:
        raise RuntimeError(f"PPO made {updates} updates, where the peer would make {due}")
    return trained.steps / trained.seconds


def ddpg(updates: int) -> float:
    """Updates a second, with the acting and the env's steps between them."""
    steps = DDPG.warmup + round(updates / DDPG.rate)
    trained = _train(recipes.DDPG_ENV, DDPG, steps=steps, copies=recipes.DDPG_COPIES)
    return trained.learners[0].updates / trained.seconds


def _train(env_id: str, settings: Settings, **options: Any) -> marl_arena.Training:
    with TemporaryDirectory() as folder:
        return marl_arena.train(
            env_id,
            group={"*": settings.algorithm},
            set=settings.model_dump(mode="json"),
            device="cpu",
            out=Path(folder, "run"),
            progress=False,
            **options,
        )
