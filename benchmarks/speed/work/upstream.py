"""Steps a second of the upstream envs, played at random by the loops that their docs show."""

from collections.abc import Iterator
from contextlib import closing

import gymnasium
import mpe2  # noqa: F401  Registers mpe/.
import pettingzoo
from gymnasium.vector import AutoresetMode

from benchmarks.speed.work.timing import per_second


def parallel_loop(env_id: str, seconds: float) -> float:
    env = pettingzoo.make("parallel", env_id)
    env.reset(seed=0)

    def play() -> Iterator[int]:
        while True:
            while env.agents:
                env.step({agent: env.action_space(agent).sample() for agent in env.agents})
                yield 1
            env.reset()

    return per_second(play(), seconds)


def aec_loop(env_id: str, seconds: float) -> float:
    """Only moves count as steps, as in a match."""
    env = pettingzoo.make("aec", env_id)
    env.reset(seed=0)

    def play() -> Iterator[int]:
        while True:
            for agent in env.agent_iter():
                observation, _, terminated, truncated, _ = env.last()
                if terminated or truncated:
                    env.step(None)
                else:
                    env.step(env.action_space(agent).sample(observation["action_mask"]))
                    yield 1
            env.reset()

    return per_second(play(), seconds)


def async_vector(env_id: str, processes: int, seconds: float) -> float:
    # By default a reset takes the place of a step, which would then be counted as one.
    options = {"autoreset_mode": AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec(env_id, processes, vectorization_mode="async", vector_kwargs=options)

    def play() -> Iterator[int]:
        envs.reset(seed=0)
        while True:
            envs.step(envs.action_space.sample())
            yield processes

    with closing(envs):
        return per_second(play(), seconds)
