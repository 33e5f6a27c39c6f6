"""CartPole without its two velocities, which only an agent with a memory can balance.

marl train examples/configs/ppo_recurrent.toml
"""

import gymnasium
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation


def make(render_mode: str | None = None) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    whole = env.observation_space
    positions = Box(whole.low[::2], whole.high[::2])
    return TransformObservation(env, lambda observation: observation[::2], positions)
