"""Checks what a `BatchedEnv` declares, and each `TimeStep` that it gives."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import MultiDiscrete, Space

from marl import spaces
from marl.batch import Array, Batch
from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.masks import MASK, observes_mask
from marl.rows import Rows
from marl_server.envs.columns import ObservationReader


class Step(NamedTuple):
    """A `TimeStep`, with nothing left out, and its numbers and flags stacked by agent."""

    observations: Mapping[str, Batch]
    masks: Mapping[str, Array]
    state: Batch
    rewards: Array
    """float64 [agents, rows]."""
    terminated: Array
    """bool [agents, rows], or [1, rows] for all agents alike."""
    truncated: Array
    acting: Array | None
    """bool [agents, rows]."""
    infos: Mapping[str, Mapping[str, Array]]


def check_declaration(env: BatchedEnv, copies: int) -> None:
    for name in ("num_envs", "possible_agents", "observation_spaces", "action_spaces"):
        if not hasattr(env, name):
            raise ApiViolation(f"a BatchedEnv must set the attribute {name}")
    if not (isinstance(env.num_envs, int | np.integer) and env.num_envs >= copies):
        raise ApiViolation(f"it was asked for num_envs={copies}, but has {env.num_envs!r}")
    agents = list(env.possible_agents)
    if not all(isinstance(agent, str) for agent in agents) or len(set(agents)) < len(agents):
        raise ApiViolation(f"its possible_agents must be different strings, not {agents}")
    for name in ("observation_spaces", "action_spaces"):
        given = getattr(env, name)
        if not (
            isinstance(given, Mapping) and all(isinstance(given.get(a), Space) for a in agents)
        ):
            raise ApiViolation(f"its {name} must be a dict with a Gymnasium space for each agent")


class TimeStepReader:
    """Reads the time steps of an env that keeps the rules, and gives new arrays each time."""

    def __init__(self, env: BatchedEnv, *, with_state: bool) -> None:
        self._agents, self._with_state = list(env.possible_agents), with_state
        self._no_rewards = np.zeros((len(self._agents), env.num_envs))
        self._no_endings = np.zeros((1, env.num_envs), bool)

    def read(self, step: TimeStep, episodes: Array, *, is_first: bool) -> Step:
        """`episodes` has an entry for each row, and `is_first` says that they have been reset."""
        count, paid = len(episodes), None if is_first else step.rewards
        none = self._no_endings[:, :count]
        return Step(
            step.observations,
            step.masks or {},
            step.state if self._with_state else None,
            self._stacked(paid) if paid else self._no_rewards[:, :count],
            none if is_first or step.terminated is None else self._stacked(step.terminated),
            none if is_first or step.truncated is None else self._stacked(step.truncated),
            None if step.acting is None else self._stacked(step.acting),
            step.infos or {},
        )

    def check_rows(self, rows: Rows) -> None:
        """Check what can be checked only once it is known which agents act."""

    def _stacked(self, given: Array | Mapping[str, Array]) -> Array:
        if type(given) is np.ndarray:
            return given[None]
        return np.array([given[agent] for agent in self._agents])


class CheckingReader(TimeStepReader):
    """Also copies, casts and checks each array. The first time step shows what will be given."""

    def __init__(self, env: BatchedEnv, warnings: dict[str, str], *, with_state: bool) -> None:
        super().__init__(env, with_state=with_state)
        self._action_spaces, self._turn_based = env.action_spaces, env.turn_based
        self._observations = {
            agent: ObservationReader(space, f"{agent}'s observation", warnings)
            for agent in self._agents
            for space in [env.observation_spaces[agent]]
        }
        self._observes_mask = [a for a in self._agents if observes_mask(env.observation_spaces[a])]
        self._states = None
        if with_state and env.state_space is not None:
            self._states = ObservationReader(env.state_space, "the state", warnings)
        self._first: TimeStep | None = None

    def read(self, step: TimeStep, episodes: Array, *, is_first: bool) -> Step:
        method, count = "reset" if is_first else "step", len(episodes)
        if not isinstance(step, TimeStep):
            raise ApiViolation(f"{method}() must return a marl.TimeStep, not {reprlib.repr(step)}")
        given = self._by_agent(step.observations, "observations")
        observations = {a: self._observations[a].read_batch(given[a], episodes) for a in given}
        checked = TimeStep(observations, masks=self._masks(step, observations, count))
        if self._states:
            checked.state = self._states.read_batch(step.state, episodes)
        if step.acting is not None or self._turn_based:
            checked.acting = self._columns(step.acting, "acting", count, bool)
        if not is_first:
            checked.rewards = self._rewards(step.rewards, count)
            checked.terminated = self._endings(step.terminated, "terminated", count)
            checked.truncated = self._endings(step.truncated, "truncated", count)
        checked.infos = self._infos(step.infos, count)
        self._require_same_parts(checked)
        return super().read(checked, episodes, is_first=is_first)

    def check_rows(self, rows: Rows) -> None:
        if rows.mask is None:
            return
        space = self._action_spaces[rows.seat]
        sizes = space.nvec.astype(np.intp).ravel() if isinstance(space, MultiDiscrete) else [0]
        allowed = np.logical_or.reduceat(rows.mask, np.cumsum(sizes) - sizes, axis=1).all(axis=1)
        if np.count_nonzero(rows.acts & ~allowed):
            raise ApiViolation(f"{rows.seat} must act, but its mask allows no action")

    def _require_same_parts(self, step: TimeStep) -> None:
        first = self._first = self._first or step
        for agent in (step.masks or {}).keys() ^ (first.masks or {}).keys():
            raise ApiViolation(f"it must give {agent} a mask always, or never")
        if first.acting is None and step.acting is not None:
            raise ApiViolation("it gives `acting`, but its first reset() gave none")

    def _by_agent(self, given: Any, field: str, *, some: bool = False) -> dict[str, Any]:
        """With `some`, agents may be missing."""
        if not isinstance(given, Mapping):
            found = f"a {type(given).__name__}" if given is not None else "missing"
            raise ApiViolation(f"`{field}` must be a dict by agent, but is {found}")
        if not some and (missing := [agent for agent in self._agents if agent not in given]):
            raise ApiViolation(f"`{field}` lacks the agent {missing[0]}")
        return {agent: given[agent] for agent in self._agents if agent in given}

    def _columns(self, given: Any, field: str, count: int, dtype: type) -> dict[str, Array]:
        return {
            agent: _array(values, f"`{field}` of {agent}", (count,), dtype)
            for agent, values in self._by_agent(given, field).items()
        }

    def _rewards(self, given: Any, count: int) -> dict[str, Array]:
        rewards = self._columns(given, "rewards", count, float)
        for agent, values in rewards.items():
            if not (finite := np.isfinite(values)).all():
                raise ApiViolation(
                    f"{agent}'s reward is {values[~finite][0]}".replace("nan", "NaN")
                )
        return rewards

    def _endings(self, given: Any, field: str, count: int) -> Array | dict[str, Array] | None:
        if isinstance(given, Mapping):
            return self._columns(given, field, count, bool)
        return None if given is None else _array(given, f"`{field}`", (count,), bool)

    def _masks(self, step: TimeStep, observations: Batch, count: int) -> dict[str, Array]:
        given = {agent: observations[agent][MASK] for agent in self._observes_mask}
        given |= self._by_agent({} if step.masks is None else step.masks, "masks", some=True)
        return {
            agent: _array(mask, f"{agent}'s mask", (count, size), bool)
            for agent, mask in given.items()
            if (size := spaces.mask_size(self._action_spaces[agent]))
        }

    def _infos(self, given: Any, count: int) -> dict[str, dict[str, Array]]:
        infos = {}
        for agent, info in self._by_agent(
            {} if given is None else given, "infos", some=True
        ).items():
            if not isinstance(info, Mapping):
                raise ApiViolation(f"`infos` of {agent} must be a dict of arrays")
            infos[agent] = {str(name): np.array(values) for name, values in info.items()}
            for name, values in infos[agent].items():
                if values.shape[:1] != (count,):
                    raise _misshapen(f"{agent}'s info {name!r}", values, (count, *values.shape[1:]))
        return infos


def _array(given: Any, what: str, shape: tuple[int, ...], dtype: type) -> Array:
    try:
        array: Array = np.array(given, dtype)
    except (TypeError, ValueError):
        raise ApiViolation(f"{what} is {reprlib.repr(given)}, not an array of numbers") from None
    if array.shape != shape:
        raise _misshapen(what, array, shape)
    return array


def _misshapen(what: str, array: Array, shape: Sequence[int]) -> ApiViolation:
    return ApiViolation(
        f"{what} has the shape {array.shape}, but must have {shape}: a row for each of the "
        f"{shape[0]} copies that were reset or stepped"
    )
