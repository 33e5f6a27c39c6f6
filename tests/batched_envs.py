"""Batched envs for tests: others' envs in batches, and ones that break a rule."""

import os
import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import marl
from marl_client.simulator.serial import SerialEnv


def serial(num_envs, env, together=False, **kwargs):
    """A toy's name, or an upstream id. With `together`, its copies cannot wait."""
    from marl_server.envs.registry import find

    make = find(env, {env: f"tests.toy_envs:{env}"} if env.isalpha() else {}).make
    return (Together if together else SerialEnv)(partial(make, **kwargs), num_envs)


class Together(SerialEnv):
    partial_steps = False

    def step(self, actions):
        return self.step_copies(np.arange(self.num_envs), actions)


def vector(num_envs, mode="NextStep", kind="sync", wrapped=False, env="CartPole-v1", limit=20):
    more = {} if kind == "vector_entry_point" else {"vector_kwargs": {"autoreset_mode": mode}}
    made = gymnasium.make_vec(env, num_envs, kind, max_episode_steps=limit, **more)
    if wrapped == "shifted":
        return gymnasium.wrappers.vector.TransformReward(made, lambda reward: reward - 0.5)
    return gymnasium.vector.VectorWrapper(made) if wrapped else made


def listed_masks(num_envs, mode):
    """Its mask is a list, and the last info has none."""

    class Masks(gymnasium.Wrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {"action_mask": [0, 1]}

        def step(self, action):
            *results, _ = self.env.step(action)
            return *results, {} if any(results[2:]) else {"action_mask": [0, 1]}

    made = [lambda: Masks(gymnasium.make("CartPole-v1"))] * num_envs
    return gymnasium.vector.SyncVectorEnv(made, autoreset_mode=mode)


def vmas_wrapper(num_envs=2):
    import vmas

    return vmas.make_env("balance", num_envs, wrapper="gymnasium_vec", terminated_truncated=True)


def without_num_envs():
    return Clock(2)


def plain(num_envs=7):
    return gymnasium.make("CartPole-v1", max_episode_steps=num_envs)


class Clock(marl.BatchedEnv):
    """Both agents see the time and earn 1 a step, for 3 steps. After `at` steps it has a fault."""

    possible_agents = ("a", "b")
    observation_spaces = dict.fromkeys("ab", Box(0, 3, (2,)))
    action_spaces = dict.fromkeys("ab", Discrete(2))

    def __init__(self, num_envs, fault=None, at=0, pause=0.0):
        self.num_envs = num_envs - (fault == "too few")
        self._fault, self._at, self._pause, self._steps = fault, at, pause, 0
        self._time = np.zeros(num_envs)

    def reset(self, copies, seeds):
        self._time[copies] = 0
        return self._show(copies)

    def step(self, actions):
        self._time += 1
        self._steps += 1
        time.sleep(self._pause)
        step, ones = self._show(np.arange(self.num_envs)), np.ones(self.num_envs)
        step.rewards, step.terminated = {"a": ones, "b": ones}, self._time == 3
        step.infos = {"a": {"time": self._time}}
        match self._fault if self._steps > self._at else None:
            case "transposed":
                step.observations["b"] = np.ones((2, self.num_envs + 1))
            case "no rewards":
                step.rewards = None
            case "column":
                step.rewards["b"] = ones[:, None]
            case "nan":
                step.rewards["b"] = ones * np.nan
            case "lacks":
                del step.observations["b"]
            case "tuple":
                return step.observations, step.rewards, step.terminated, step.terminated, {}
            case "late mask":
                step.masks = {"a": np.ones((self.num_envs, 2))}
            case "late reward":
                step.terminated = {"a": self._time == 1, "b": self._time == 3}
            case "raises":
                raise ZeroDivisionError("on purpose")
            case "dies":
                os._exit(3)
            case "hangs":
                time.sleep(3600)
        return step

    def close(self):
        print("closed", flush=True)

    def _show(self, copies):
        now, count = self._time[copies], len(copies)
        step = marl.TimeStep(dict.fromkeys("ab", np.column_stack([now, now])))
        if self._fault == "nobody":
            step.acting = dict.fromkeys("ab", np.zeros(count, bool))
        if self._fault == "empty mask":
            step.masks = {"a": np.zeros((count, 2))}
        return step
