"""Stable-Baselines3's learners, with the settings of ours."""

from collections.abc import Iterator
from contextlib import closing

import mpe2  # noqa: F401  Registers mpe/.
import numpy as np
import pettingzoo
import stable_baselines3 as sb3
import supersuit
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.speed.work import recipes
from benchmarks.speed.work.recipes import DDPG, PPO
from benchmarks.speed.work.timing import per_second
from marl.system.processes import cores

_DDPG_TICKS_PER_CALL = 25


def ppo(seconds: float) -> float:
    """Env steps a second, over whole rollouts and their updates."""
    seats = supersuit.pettingzoo_env_to_vec_env_v1(pettingzoo.make("parallel", recipes.PPO_ENV))
    envs = supersuit.concat_vec_envs_v1(
        seats, recipes.PPO_COPIES, num_cpus=cores(), base_class="stable_baselines3"
    )
    with closing(envs):
        model = sb3.PPO(
            "MlpPolicy",
            envs,
            policy_kwargs={"net_arch": list(PPO.hidden)},
            n_steps=PPO.horizon,
            batch_size=PPO.batch_size,
            n_epochs=PPO.epochs,
            learning_rate=PPO.lr,
            gamma=PPO.gamma,
            gae_lambda=PPO.gae_lambda,
            clip_range=PPO.clip,
            vf_coef=PPO.value_weight,
            ent_coef=PPO.entropy_weight,
            max_grad_norm=PPO.max_grad_norm,
            device="cpu",
        )
        # It counts a timestep for each seat.
        return per_second(_timesteps(model, PPO.rollout), seconds) / recipes.PPO_SEATS


def ddpg(seconds: float) -> float:
    """Updates a second, with the acting and the env's steps between them."""
    envs = make_vec_env(recipes.DDPG_ENV, recipes.DDPG_COPIES, seed=0)
    shape = envs.action_space.shape
    model = sb3.DDPG(
        "MlpPolicy",
        envs,
        policy_kwargs={"net_arch": list(DDPG.hidden)},
        batch_size=DDPG.batch_size,
        train_freq=1,
        gradient_steps=round(DDPG.rate * recipes.DDPG_COPIES),
        buffer_size=DDPG.capacity,
        learning_starts=DDPG.warmup,
        learning_rate=DDPG.lr,
        gamma=DDPG.gamma,
        tau=DDPG.tau,
        action_noise=NormalActionNoise(np.zeros(shape), np.full(shape, DDPG.sigma)),
        device="cpu",
    )
    # The first call, which is not timed, takes it past the warm-up.
    timesteps = DDPG.warmup + _DDPG_TICKS_PER_CALL * recipes.DDPG_COPIES
    return per_second(_timesteps(model, timesteps), seconds) * DDPG.rate


def _timesteps(model: BaseAlgorithm, per_call: int) -> Iterator[int]:
    model.set_logger(Logger(None, []))  # Or each call makes a folder for its logs.
    while True:
        before = model.num_timesteps
        model.learn(per_call, reset_num_timesteps=False)
        yield model.num_timesteps - before
