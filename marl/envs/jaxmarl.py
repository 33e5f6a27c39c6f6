"""JaxMARL: Rutherford et al., "Multi-agent RL environments and algorithms in JAX", 2024.

Each copy has a key of its own, made from its episode's seed, and split once for each step.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import Api
from marl.envs.batched import BatchedEnv, TimeStep
from marl.errors import InputError, suggestion

_STATE = "world_state"
_RESET_SHARE = 16
"""JAX compiles for each size, so copies are reset in groups of one size: this share of them all."""


def names() -> dict[str, Api]:
    parallel = ("HeuristicEnemySMAX", "SMAX", "overcooked", "overcooked_v2")
    return {"hanabi": "aec", **dict.fromkeys(parallel, "parallel")}


class _Copy(NamedTuple):
    key: Any
    state: Any
    length: Any


class JaxEnv(BatchedEnv):
    """Takes the env's arguments, with SMAX's `map` and Overcooked's `layout` by name.

    A unit that dies in SMAX stays in play with one legal action, since it is still paid.
    """

    has_time_limit = True

    def __init__(
        self, name: str, /, num_envs: int, render_mode: str | None = None, **kwargs: Any
    ) -> None:
        self._compiled = compiled = _compiled(name, json.dumps(kwargs, sort_keys=True))
        self.num_envs, self.turn_based = num_envs, names()[name] == "aec"
        self.possible_agents = agents = list(compiled.env.agents)
        # Some declare another shape than they give.
        shapes = {key: array.shape for key, array in compiled.first_observations.items()}
        declared = {agent: compiled.env.observation_space(agent) for agent in agents}
        self.observation_spaces = {a: Box(s.low, s.high, shapes[a]) for a, s in declared.items()}
        self.action_spaces = {a: spaces.convert(compiled.env.action_space(a)) for a in agents}
        self.state_space = Box(-np.inf, np.inf, shapes[_STATE]) if _STATE in shapes else None
        enemies = [agent for agent in agents if agent.startswith("enemy")]
        self.metadata = {"sides": [[a for a in agents if a not in enemies], enemies]}
        self._copies = compiled.blank(num_envs)

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        size, shown = -(-self.num_envs // _RESET_SHARE), []
        for start in range(0, len(copies), size):
            group = (np.resize(each[start : start + size], size) for each in (copies, seeds))
            self._copies, some = self._compiled.reset(self._copies, *group)
            shown.append(some)
        return TimeStep(**batch.take(batch.concatenate(shown), slice(len(copies))))

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        self._copies, shown = self._compiled.step(self._copies, dict(actions))
        return TimeStep(**batch.apply(np.asarray, shown))

    def render(self, copy: int) -> Array | None:
        return self._compiled.render(self._copies, copy)


class _Compiled:
    """An upstream env, and its functions for many copies, which are compiled when first called."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        import jax
        import jaxmarl
        from jaxmarl.environments.overcooked import overcooked_layouts
        from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

        self._jax, self._name, self._is_smax = jax, name, name.endswith("SMAX")
        if self._is_smax and "map" in kwargs:
            kwargs["scenario"] = _named("map", kwargs.pop("map"), MAP_NAME_TO_SCENARIO)
        if name == "overcooked" and "layout" in kwargs:
            kwargs["layout"] = _named("layout", kwargs["layout"], overcooked_layouts)
        self.env = jaxmarl.make(name, **kwargs)
        self._like, first = jax.eval_shape(self._begin, 0)
        self.first_observations = first["observations"]
        self.reset = jax.jit(self._reset, donate_argnums=0)
        self.step = jax.jit(jax.vmap(self._step))

    def blank(self, count: int) -> _Copy:
        blank: _Copy = self._jax.tree.map(
            lambda x: np.zeros((count, *x.shape), x.dtype), self._like
        )
        return blank

    def render(self, copies: _Copy, copy: int) -> Array | None:
        _, state, length = self._jax.tree.map(lambda array: array[copy], copies)
        if self._is_smax:
            from matplotlib.backends.backend_agg import FigureCanvasAgg
            from matplotlib.figure import Figure

            env, units = getattr(self.env, "_env", self.env), getattr(state, "state", state)
            axes = FigureCanvasAgg(Figure((5, 5))).figure.subplots()
            attacks = dict(zip(env.agents, units.prev_attack_actions, strict=True))
            return np.asarray(env.init_render(axes, (None, units, attacks), 0, length).get_array())
        if self._name == "overcooked":
            from jaxmarl.viz.overcooked_visualizer import TILE_PIXELS, OvercookedVisualizer

            edge = self.env.agent_view_size - 2
            grid = np.asarray(state.maze_map[edge:-edge, edge:-edge])
            held = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
            return np.asarray(OvercookedVisualizer._render_grid(grid, TILE_PIXELS, **held))
        if self._name == "overcooked_v2":
            from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

            return np.asarray(OvercookedV2Visualizer()._render_state(state))
        return None

    def _reset(self, copies: _Copy, chosen: Any, seeds: Any) -> tuple[_Copy, dict[str, Any]]:
        new, shown = self._jax.vmap(self._begin)(seeds)
        return self._jax.tree.map(lambda old, x: old.at[chosen].set(x), copies, new), shown

    def _begin(self, seed: Any) -> tuple[_Copy, dict[str, Any]]:
        key, own = self._jax.random.split(self._jax.random.PRNGKey(seed))
        observations, state = self.env.reset(own)
        return _Copy(key, state, 0), self._show(observations, state)

    def _step(self, copy: _Copy, actions: dict[str, Any]) -> tuple[_Copy, dict[str, Any]]:
        key, own = self._jax.random.split(copy.key)
        # Not `step`, which would reset a copy that ends, and drop its last observation.
        observations, state, rewards, dones, info = self.env.step_env(own, copy.state, actions)
        done, length, agents = dones["__all__"], copy.length + 1, self.env.agents
        timed_out = length >= getattr(self.env, "max_steps", np.inf)
        infos = {a: {name: each[a] for name, each in info.items()} for a in agents}
        if self._is_smax:
            alive, allies = getattr(state, "state", state).unit_alive, self.env.num_allies
            ours, theirs = alive[:allies].any(), alive[allies:].any()
            timed_out &= ours & theirs
            infos = {
                a: {"won": (ours > theirs) if "ally" in a else (theirs > ours)} for a in agents
            }
        shown = self._show(observations, state) | {
            "rewards": {agent: rewards[agent] for agent in agents},
            "terminated": done & ~timed_out,
            "truncated": done & timed_out,
            "infos": infos,
        }
        # With the types that it had, or this would be compiled again.
        after = self._jax.tree.map(
            lambda x, old: x.astype(old.dtype), _Copy(key, state, length), copy
        )
        return after, shown

    def _show(self, observations: dict[str, Any], state: Any) -> dict[str, Any]:
        shown = {"observations": observations, "state": observations.get(_STATE)}
        if self._is_smax and self.env.action_type == "discrete":
            shown["masks"] = self.env.get_avail_actions(state)
        elif self._name == "hanabi":  # Its last action is for the players that wait.
            shown["masks"] = masks = self.env.get_legal_moves(state)
            shown["acting"] = {agent: mask[-1] == 0 for agent, mask in masks.items()}
        return shown


@lru_cache(maxsize=4)
def _compiled(name: str, kwargs_json: str) -> _Compiled:
    """Kept, so that a worker compiles once for all the matches of a tournament."""
    return _Compiled(name, json.loads(kwargs_json))


def _named(what: str, name: object, known: Mapping[str, Any]) -> Any:
    if name not in list(known):
        raise InputError(f"JaxMARL has no {what} {name!r}.{suggestion(str(name), known)}")
    return known[str(name)]
