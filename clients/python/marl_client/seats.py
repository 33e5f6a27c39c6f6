"""One seat of a shared match as a single-agent env, for trainers that know nothing of us."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.errors import ArenaError, OutOfOrderError
from marl.rows import Rows
from marl_client.sitting import Sitting

Info = dict[str, Any]


class SeatEnv(gymnasium.Env[Any, Any]):
    """A step lasts until the seat's next move, and its reward is all that the seat earned."""

    def __init__(self, sitting: Sitting) -> None:
        self._sitting = sitting
        self.observation_space = sitting.seat.observation_space
        self.action_space = sitting.seat.action_space
        self._latest: Rows | None = None  # While an episode is being played.

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Resigns an unfinished episode, and skips any in which the seat never moves.

        The match's seed decides the episodes, so `seed` does not.
        """
        super().reset(seed=seed)
        self._latest = _begin(self._sitting)
        return self._show(self._latest)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        before = _require(self._latest)
        self._sitting.answer(_as_batch(self._sitting, [action]))
        row = self._sitting.pull()[:1]
        reward = float(_earned(before, row)[0])
        self._latest = row if row.acts[0] else None
        if row.void[0]:
            self._sitting.see_out()
        observation, info = self._show(before if row.void[0] else row)
        terminated, truncated = bool(row.terminated[0]), bool(row.truncated[0] or row.void[0])
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> Array:
        """Which actions are legal now."""
        mask: Array = _masks(self._sitting, _require(self._latest))[0]
        return mask

    def close(self) -> None:
        """Leave the match, which ends it."""
        self._sitting.close()

    def _show(self, row: Rows) -> tuple[Any, Info]:
        (observation,) = spaces.unstack(
            self.observation_space, batch.apply(np.copy, row.observation)
        )
        return observation, {} if row.info is None else dict(row.info[0])


class SeatVectorEnv(VectorEnv[Any, Any, Any]):
    """The seat in every copy. An episode that ends is reset in the same step."""

    def __init__(self, sitting: Sitting) -> None:
        self._sitting, self.num_envs = sitting, sitting.copies
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = sitting.seat.observation_space
        self.single_action_space = sitting.seat.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._latest: Rows | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self._latest = self._whole(_begin(self._sitting))
        return self._latest.observation, self._infos(self._latest)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        before = _require(self._latest)
        self._sitting.answer(actions)
        rows, self._latest = self._sitting.pull(), None
        if rows.void.any():
            self._sitting.see_out()
        self._latest = now = self._whole(self._sitting.asked)
        outcome = rows[np.unique(rows.copy, return_index=True)[1]]  # Each copy's first row.
        batch.put(outcome.observation, outcome.void, before[outcome.void].observation)
        infos = self._infos(now)
        if len(ended := np.flatnonzero(~outcome.acts)):
            finals = spaces.unstack(self.single_observation_space, outcome[ended].observation)
            for copy, observation in zip(ended.tolist(), finals, strict=True):
                info = {} if outcome.info is None else outcome.info[copy]
                self._add_info(infos, {"final_obs": observation, "final_info": info}, copy)
        return (
            now.observation,
            _earned(before, outcome),
            outcome.terminated,
            outcome.truncated | outcome.void,
            infos,
        )

    def action_masks(self) -> Array:
        """Which actions are legal now, as [copies, actions]."""
        return _masks(self._sitting, _require(self._latest))

    def close_extras(self, **_: Any) -> None:
        self._sitting.close()

    def _whole(self, rows: Rows | None) -> Rows:
        if rows is None or len(rows) < self.num_envs:
            raise ArenaError("the match has ended, or has no episode left for some of its copies")
        return rows

    def _infos(self, rows: Rows) -> Info:
        infos: Info = {}
        for copy, info in enumerate(() if rows.info is None else rows.info):
            self._add_info(infos, info, copy)
        return infos


def _begin(sitting: Sitting) -> Rows:
    """The first rows of new episodes."""
    if sitting.asked and sitting.asked.move.any():
        sitting.resign()
    while not sitting.asked:
        sitting.pull()
    return sitting.asked


def _earned(before: Rows, after: Rows) -> Array:
    """What a seat earned before its first move goes with that move, so that its return is whole."""
    earned: Array = after.reward + np.where(before.move == 0, before.reward, 0.0)
    return earned


def _masks(sitting: Sitting, rows: Rows) -> Array:
    shape = (len(rows), spaces.mask_size(sitting.seat.action_space))
    return np.ones(shape, bool) if rows.mask is None else rows.mask.copy()


def _as_batch(sitting: Sitting, actions: list[Any]) -> Batch:
    try:
        return spaces.stack(sitting.seat.action_space, actions)
    except (LookupError, TypeError, ValueError):
        return actions  # It is refused by name when it is written.


def _require(rows: Rows | None) -> Rows:
    if rows is None:
        raise OutOfOrderError("no episode is under way: call reset() first")
    return rows
