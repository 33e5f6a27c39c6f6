"""Replays episodes in JaxMARL's own loop, one copy at a time. Runs in JaxMARL's environment."""

import pickle
import sys
from collections import defaultdict
from pathlib import Path

import jax
import jaxmarl
import numpy as np
from jaxmarl.environments.overcooked import overcooked_layouts
from jaxmarl.environments.smax import map_name_to_scenario


def replay(env, legal_actions, seed, steps):
    """Each seat's observation, mask, reward and done, where it moves and at the end."""
    key, own = jax.random.split(jax.random.PRNGKey(seed))
    observations, state = env.reset(own)
    rows, earned, done = defaultdict(list), defaultdict(float), False
    for actions in [*steps, None]:
        masks = legal_actions(state)
        for agent in actions or env.agents:
            mask = masks and np.array(masks[agent], bool)
            rows[agent].append((np.array(observations[agent]), mask, earned.pop(agent, 0), done))
        if actions:
            key, own = jax.random.split(key)
            joint = {agent: actions.get(agent, 0) for agent in env.agents}
            observations, state, rewards, dones, _ = env.step_env(own, state, joint)
            done = bool(dones["__all__"])
            for agent in env.agents:
                earned[agent] += float(rewards[agent])
    return dict(rows)


MASKS = {
    "HeuristicEnemySMAX": lambda env: env.get_avail_actions,
    "hanabi": lambda env: env.get_legal_moves,
    "overcooked": lambda env: lambda state: None,
}

results = {}
for name, (kwargs, episodes) in pickle.load(sys.stdin.buffer).items():
    if "map" in kwargs:
        kwargs["scenario"] = map_name_to_scenario(kwargs.pop("map"))
    if "layout" in kwargs:
        kwargs["layout"] = overcooked_layouts[kwargs["layout"]]
    env = jaxmarl.make(name, **kwargs)
    env.reset, legal_actions = jax.jit(env.reset), jax.jit(MASKS[name](env))
    results[name] = [replay(env, legal_actions, *episode) for episode in episodes]
Path(sys.argv[1]).write_bytes(pickle.dumps(results))
