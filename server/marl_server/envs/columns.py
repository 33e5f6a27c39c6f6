"""Checks the observations and masks that an env gives, and stacks them into rows."""

import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete, Text
from numpy.typing import ArrayLike

from marl import spaces
from marl.batch import Array, Batch
from marl.description import Seat
from marl.envs.adapters import ApiViolation, Info
from marl.envs.masks import MASK, flat_mask, observes_mask
from marl.rows import Rows
from marl.spaces import Leaf, Space


class ObservationReader:
    """Copies an env's observations or states, cast to their space and checked against it.

    A wrong shape is refused as it is read. Values are checked a column at a time, which is cheaper.
    """

    def __init__(self, space: Space, what: str, warnings: dict[str, str]) -> None:
        """`warnings` gets the first value that is invalid, and the first that its cast changes."""
        self._space, self._what, self._warnings = space, what, warnings
        self._leaves = spaces.leaves(space)
        self._validators = list(map(spaces.Validator, self._leaves))
        self._plain = space.shape is not None

    def read(self, value: Any) -> Any:
        if self._plain:
            return self._read_leaf(self._leaves[0], value)
        try:
            parts = spaces.flatten(self._space, value)
        except (LookupError, TypeError, ValueError):
            raise self._mismatch("", self._space, _abbreviated(value)) from None
        for leaf, part in zip(self._leaves, parts, strict=True):
            # NumPy would make a string of anything, and cut it to fit.
            space = leaf.space
            if isinstance(space, Text) and not (
                isinstance(part, str) and len(part) <= space.max_length
            ):
                raise self._mismatch(leaf.path, space, _abbreviated(part))
        return list(map(self._read_leaf, self._leaves, parts))

    def stack(self, values: tuple[Any, ...], episodes: tuple[int, ...]) -> Batch:
        """What `read` returned in these episodes, as a batch."""
        if self._plain:
            return self._column(0, values, episodes)
        columns = enumerate(zip(*values, strict=True))
        return spaces.nest(self._space, (self._column(*each, episodes) for each in columns))

    def read_batch(self, values: Batch, episodes: Array) -> Batch:
        """As `read` and `stack`, for an env that gives a row for each of these episodes."""
        try:
            arrays = [np.asarray(part) for part in spaces.flatten(self._space, values)]
        except (LookupError, TypeError, ValueError):
            raise self._mismatch("", self._space, _abbreviated(values)) from None
        for leaf, array in zip(self._leaves, arrays, strict=True):
            if array.dtype.kind not in ("U" if leaf.dtype.kind == "U" else "biuf"):
                raise self._mismatch(leaf.path, leaf.space, _abbreviated(array.tolist()))
            if array.shape != (shape := (len(episodes), *leaf.shape)):
                raise ApiViolation(
                    f"{self._what}{leaf.path} has the shape {array.shape}, but {shape[0]} copies "
                    f"of {spaces.brief(leaf.space)} need {shape}"
                )
        return spaces.nest(
            self._space, (self._column(*each, episodes) for each in enumerate(arrays))
        )

    def _read_leaf(self, leaf: Leaf, value: Any) -> Array:
        """Numbers keep their own dtype, for `_column` to cast them and compare."""
        is_numbers = type(value) is np.ndarray and value.dtype.kind in "biuf"
        try:
            array: Array = value.copy() if is_numbers else np.array(value, leaf.dtype, order="C")
        except (OverflowError, TypeError, ValueError):
            raise self._mismatch(leaf.path, leaf.space, _abbreviated(value)) from None
        if array.shape != leaf.shape:
            raise self._mismatch(leaf.path, leaf.space, f"has the shape {array.shape}")
        if is_numbers or type(value) is int or leaf.dtype.kind == "U":
            return array
        given = np.array(value, order="C")
        return given if given.dtype.kind in "biuf" else array

    def _column(self, position: int, values: ArrayLike, episodes: tuple[int, ...] | Array) -> Array:
        leaf, column = self._leaves[position], np.array(values, order="C")
        if leaf.dtype.kind == "U":
            return column.astype(leaf.dtype)
        if column.dtype != leaf.dtype:
            with np.errstate(invalid="ignore", over="ignore"):
                given, column = column, column.astype(leaf.dtype)
                # A float is expected to round, but not to lose a whole unit's worth.
                changed = abs(given - column) > 0.5 if leaf.dtype.kind == "f" else given != column
            if "cast" not in self._warnings and np.count_nonzero(changed):
                row, where, value = spaces.locate(leaf, given, changed)
                self._warnings["cast"] = (
                    f"episode {episodes[row]}: {self._what}{where} is {value!s}, and the cast to "
                    f"{spaces.brief(leaf.space)} loses that value: agents see "
                    f"{column[changed][0]!s}. Give the space a dtype that can hold it."
                )
        if "invalid" not in self._warnings and (
            invalid := self._validators[position].first_invalid(column)
        ):
            row, fault = invalid
            self._warnings["invalid"] = f"episode {episodes[row]}: {self._what}{fault}"
        return column

    def _mismatch(self, path: str, space: Space, found: str) -> ApiViolation:
        return ApiViolation(f"{self._what}{path} {found}, but its space is {spaces.brief(space)}")


class Columns:
    """Buffers one seat's rows until `take` returns them as a `Rows`."""

    def __init__(
        self,
        seat: Seat,
        grant_info: bool,
        states: ObservationReader | None,
        warnings: dict[str, str],
    ) -> None:
        self.seat, self._warnings = seat, warnings
        self._grant_info = grant_info
        self._states = states
        self._observations = ObservationReader(
            seat.observation_space, f"{seat.name}'s observation", warnings
        )
        self._mask_size = spaces.mask_size(seat.action_space)
        self._mask_in_observation = observes_mask(seat.observation_space)
        self._mask_parts: Array | None = None
        if isinstance(seat.action_space, MultiDiscrete):
            sizes = seat.action_space.nvec.astype(np.intp).ravel()
            self._mask_parts = sizes.cumsum() - sizes
        self._rows: list[tuple[Any, ...]] = []
        self._rewards: list[float] = []

    def add(
        self,
        place: tuple[int, int, int],
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Info,
        state: Any,
        mask_of: Callable[[], Any] | None = None,
    ) -> int:
        """Add the row of a copy, episode and move, and return its position.

        `state` has been read already. `mask_of` gives the mask, if the observation and info do not.
        """
        acts = not (terminated or truncated)
        if observation is None:
            observation = self._absent_observation(terminated)
        read = self._observations.read(observation)
        mask = None
        if self.seat.masked:
            holder = observation if self._mask_in_observation else info
            given = holder.get(MASK) if holder else None
            if given is None and mask_of and not terminated:
                given = self._from_method(mask_of, place[1], acts)
            mask = self._read_mask(given, acts)
        elif info and self._mask_size and MASK in info:
            raise ApiViolation(f"{self.seat.name}'s info has an {MASK}, but reset() gave none")
        safe_info = json_safe(info or {}) if self._grant_info else None
        self._rows.append((*place, read, mask, terminated, truncated, acts, safe_info, state))
        self._rewards.append(reward)
        return len(self._rows) - 1

    def add_reward(self, position: int, reward: float) -> None:
        """Add to the reward of a row that has not been taken yet."""
        self._rewards[position] += reward

    def take(self) -> Rows | None:
        if not self._rows:
            return None
        copy, episode, move, read, mask, terminated, truncated, acts, info, state = zip(
            *self._rows, strict=True
        )
        reward, self._rows, self._rewards = self._rewards, [], []
        return Rows(
            self.seat.name,
            np.array(copy, np.int32),
            np.array(episode, np.int64),
            np.array(move, np.int32),
            self._observations.stack(read, episode),
            np.array(mask) if self.seat.masked else None,
            np.array(reward, np.float64),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            np.zeros(len(copy), np.bool_),
            np.array(acts, np.bool_),
            np.array(info, object) if self._grant_info else None,
            self._states.stack(state, episode) if self._states else None,
        )

    def _absent_observation(self, terminated: bool) -> Any:
        """A blank can stand in only for a terminal observation, from which nothing bootstraps."""
        if not terminated:
            raise ApiViolation(f"it gave {self.seat.name} no observation")
        return blank(self.seat.observation_space)

    def _from_method(self, mask_of: Callable[[], Any], episode: int, acts: bool) -> Array | None:
        """Such an env was not written for us, so it is held only to what sb3-contrib asks."""
        if not acts:
            with suppress(Exception):  # Nothing else calls it once an episode is over.
                return self._read_mask(mask_of(), acts=False)
            return None
        if self._allows_an_action(mask := self._read_mask(mask_of(), acts=False)):
            return mask
        self._warnings.setdefault(
            "empty mask",
            f"episode {episode}: action_masks() gives {self.seat.name} no action, so all are legal",
        )
        return None

    def _read_mask(self, given: Any, acts: bool) -> Array:
        if given is None:
            return np.ones(self._mask_size, np.bool_)
        mask = flat_mask(given)
        if len(mask) != self._mask_size:
            raise ApiViolation(
                f"{self.seat.name}'s {MASK} has {len(mask)} entries, but "
                f"{spaces.brief(self.seat.action_space)} needs {self._mask_size}"
            )
        if acts and not self._allows_an_action(mask):
            raise ApiViolation(f"{self.seat.name} must act, but its {MASK} allows no action")
        return mask

    def _allows_an_action(self, mask: Array) -> bool:
        if self._mask_parts is None:
            return bool(np.count_nonzero(mask))
        return bool(np.logical_or.reduceat(mask, self._mask_parts).all())


def blank(space: Space) -> Any:
    """A value of zeros, but with the first choice where 0 may be none."""
    parts = (
        np.full(
            (1, *leaf.shape), getattr(leaf.space, "start", np.zeros((), leaf.dtype)), leaf.dtype
        )
        for leaf in spaces.leaves(space)
    )
    return spaces.unstack(space, spaces.nest(space, parts))[0]


def json_safe(value: Any) -> Any:
    """A copy that strict JSON can hold. NaN and infinity become None, and unknown objects text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_safe(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(part) for part in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)  # A subclass, such as an enum, could not be unpickled without the env.
    return value if value is None or isinstance(value, bool) else str(value)


def _abbreviated(value: Any) -> str:
    return f"is {reprlib.repr(value)}"
