"""Batched envs, played at random: by their libraries' own loops, and hosted."""

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

import marl
from benchmarks.speed.work.timing import per_second
from marl.agent import RandomAgent
from marl.batch import Batch
from marl.envs.families import family_of

SMAX = "jaxmarl/HeuristicEnemySMAX"
_ROW_SECONDS = 1e-4


class Millisecond(marl.BatchedEnv):
    """Two agents. A step of 256 copies multiplies matrices for 1 ms, and an episode has 100."""

    possible_agents: tuple[str, ...] = ("agent_0", "agent_1")
    observation_spaces = dict.fromkeys(possible_agents, Box(-1, 1, (16,)))
    action_spaces = dict.fromkeys(possible_agents, Discrete(5))

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self._steps = num_envs, np.zeros(num_envs, int)
        self._state = np.ones((num_envs, 16), np.float32)
        self._weights = np.eye(16, dtype=np.float32)

    def reset(self, copies: np.ndarray, seeds: np.ndarray) -> marl.TimeStep:
        self._steps[copies] = 0
        return marl.TimeStep(dict.fromkeys(self.possible_agents, self._state[copies]))

    def step(self, actions: Mapping[str, np.ndarray]) -> marl.TimeStep:
        until = time.thread_time() + 1e-3 * self.num_envs / 256
        observation = None
        while observation is None or time.thread_time() < until:
            observation = np.tanh(self._state @ self._weights)
        self._steps += 1
        observations = dict.fromkeys(self.possible_agents, observation)
        return marl.TimeStep(observations, actions, truncated=self._steps == 100)


def hosted(
    env_id: str, agent: str = "random", warm_up: int = 0, kw: Any = None, **options: Any
) -> float:
    """Steps a second, as in `marl eval` but with a budget of steps. JAX compiles in `warm_up`."""
    from marl_arena import console, evaluation
    from marl_arena.agents import lineup
    from marl_arena.launch.match import HostedMatch
    from marl_arena.launch.server import ServerOptions, connect
    from marl_client.services import describe, match_settings

    private = ServerOptions()
    with connect(private, private.factories(env_id)) as server, evaluation.log_folder() as logs:
        env = describe(server, env_id, kw or {})
        specs = lineup.from_flags(env, {"*": agent}, {})
        lineup.resolve(env, specs, {}, "cpu", trust=False)
        settings = match_settings(name="m", env=evaluation.as_described(env), **options)
        with HostedMatch(server, settings, specs, console.Warnings(False)) as match:
            match.start_players(logs)
            seen = [(0, 0.0), *((match.status.steps, match.status.seconds) for _ in match.follow())]
    (steps, seconds), *_, (all_steps, all_seconds) = (each for each in seen if each[0] >= warm_up)
    return (all_steps - steps) / (all_seconds - seconds)


class Sleepy(Millisecond):
    """One agent. A step sleeps for 0.1 ms a copy."""

    possible_agents = ("agent_0",)

    def step(self, actions: Mapping[str, np.ndarray]) -> marl.TimeStep:
        time.sleep(_ROW_SECONDS * self.num_envs)
        self._steps += 1
        return marl.TimeStep({"agent_0": self._state}, actions, truncated=self._steps == 100)


class SleepyAgent(RandomAgent):
    def act(self, rows: marl.Rows) -> Batch:
        time.sleep(_ROW_SECONDS * len(rows))
        return super().act(rows)


def numpy_loop(copies: int, seconds: float) -> float:
    env, rng = Millisecond(copies), np.random.default_rng(0)

    def play() -> Iterator[int]:
        while True:
            step = env.step({agent: rng.integers(5, size=copies) for agent in env.possible_agents})
            if len(ended := np.flatnonzero(step.truncated)):
                env.reset(ended, ended)
            yield copies

    return per_second(play(), seconds)


def vmas_loop(copies: int, steps: int) -> float:
    """As many steps as ours, since episodes end less often at first."""
    import vmas

    env = vmas.make_env("balance", copies, max_steps=200)
    began = time.perf_counter()
    for _ in range(steps // copies):
        _, _, done, _ = env.step(env.get_random_actions())
        for copy in done.nonzero().flatten().tolist():
            env.reset_at(copy, return_observations=False)
    return steps / (time.perf_counter() - began)


def envpool_loop(copies: int, seconds: float) -> float:
    import envpool

    env, rng = envpool.make_gymnasium("Pong-v5", num_envs=copies), np.random.default_rng(0)

    def play() -> Iterator[int]:
        env.reset()
        while True:
            env.step(rng.integers(env.action_space.n, size=copies))
            yield copies

    return per_second(play(), seconds)


def smax_loop(copies: int, seconds: float) -> float:
    """Masks, the choice of actions and the step are one compiled function of all the copies."""
    if python := family_of(SMAX).own_python:
        code = f"from {__name__} import smax_loop; print(smax_loop({copies}, {seconds}))"
        return float(subprocess.check_output([python, "-c", code], stderr=sys.stderr).split()[-1])
    import jax
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("2s3z"))

    @jax.jit
    @jax.vmap
    def step(key: Any, state: Any) -> Any:
        key, own, *keys = jax.random.split(key, 2 + env.num_agents)
        masks = env.get_avail_actions(state)
        actions = {
            agent: jax.random.categorical(each, jax.numpy.log(masks[agent]))
            for agent, each in zip(env.agents, keys, strict=True)
        }
        observations, state, *results = env.step(own, state, actions)
        return key, state, observations, results

    def play() -> Iterator[int]:
        keys = jax.random.split(jax.random.PRNGKey(0), copies)
        keys, state, *_ = step(keys, jax.vmap(env.reset)(keys)[1])
        while True:
            keys, state, *_ = jax.block_until_ready(step(keys, state))
            yield copies

    return per_second(play(), seconds)
