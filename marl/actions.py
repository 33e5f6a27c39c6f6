"""Validates and samples batches of actions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Text

from marl import spaces
from marl.batch import Array, Batch
from marl.description import Seat
from marl.errors import InputError
from marl.rows import Rows
from marl.spaces import Leaf, Space


class ActionError(InputError):
    """An action that is invalid for its space or mask, and so is kept from the env."""


def conform(space: Space, actions: Batch, rows: Rows) -> Batch:
    """The actions for `rows` as the env will receive them: cast, clipped to a Box, and legal."""
    try:
        arrays = [np.asarray(part) for part in spaces.flatten(space, actions)]
    except (LookupError, TypeError, ValueError):
        raise ActionError(
            f"seat {rows.seat}: the actions have unequal shapes, or do not nest as "
            f"{spaces.brief(space)} does"
        ) from None
    parts = zip(spaces.leaves(space), arrays, strict=True)
    return spaces.nest(space, [_conform(leaf, array, rows) for leaf, array in parts])


def binding(seat: Seat, rows: Rows) -> Rows:
    """The rows to `conform` to: without their masks, if those are only advice."""
    return replace(rows, mask=None) if seat.advisory_mask else rows


def _conform(leaf: Leaf, given: Array, rows: Rows) -> Array:
    space, what = leaf.space, f"action{leaf.path}"

    def require(good: Array, fault: Callable[[], str]) -> None:
        if np.count_nonzero(good) < good.size:
            row = int(np.argmin(good.reshape(len(given), -1).all(axis=1)))
            shown = " ".join(np.array2string(given[row, ...], separator=", ", threshold=12).split())
            raise ActionError(f"seat {rows.seat}, copy {rows.copy[row]}: {what} {shown} {fault()}")

    def outside() -> str:
        return f"is outside {spaces.brief(space)}"

    if given.shape != (len(rows), *leaf.shape):
        raise ActionError(
            f"seat {rows.seat}: the {what}s have the shape {given.shape}, but {len(rows)} rows of "
            f"{spaces.brief(space)} need {(len(rows), *leaf.shape)}"
        )
    if given.dtype.kind not in ("U" if isinstance(space, Text) else "biuf"):
        require(np.zeros(len(given), bool), outside)
    if isinstance(space, Text):
        require(np.array([text in space for text in given.tolist()]), outside)
        return given.astype(leaf.dtype)
    if isinstance(space, Box):
        require(given == given, lambda: "holds a NaN")
        with np.errstate(over="ignore", invalid="ignore"):
            cast: Array = given.astype(leaf.dtype)
        # Not `clip`, which passes through float64: that cannot hold the bounds of an int64.
        np.copyto(cast, space.low, where=given < space.low)
        np.copyto(cast, space.high, where=given >= space.high)
        require(np.isfinite(cast), lambda: "is not finite")
        return cast

    start, count = choices(space)
    if given.dtype.kind == "f":
        require(given == np.floor(given), lambda: f"is not an integer of {spaces.brief(space)}")
    require((given >= start) & (given <= start + (count - 1)), outside)
    cast = given.astype(leaf.dtype)
    if rows.mask is not None:
        offsets = np.cumsum(count) - np.ravel(count)
        columns = (cast.astype(np.int64) - start).reshape(len(cast), len(offsets)) + offsets
        require(rows.mask[np.arange(len(cast))[:, None], columns], lambda: "is masked as illegal")
    return cast


def choices(space: Space) -> tuple[Array | int, Array | int]:
    """The first choice and the number of choices, for each integer of a discrete action."""
    if isinstance(space, Discrete):
        return int(space.start), int(space.n)
    if isinstance(space, MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    assert isinstance(space, MultiBinary)
    return 0, 2


def uniform(space: Space, count: int, mask: Array | None) -> Array:
    """The chance that `sample` gives each choice, laid out as a mask is."""
    if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        raise InputError(f"only discrete actions have probabilities, not {spaces.brief(space)}")
    counts = np.broadcast_to(choices(space)[1], space.shape or ()).ravel()
    legal = np.ones((count, counts.sum())) if mask is None else mask.astype(np.float64)
    totals = np.add.reduceat(legal, counts.cumsum() - counts, axis=1)
    return np.asarray(legal / totals.repeat(counts, axis=1))


def sample(space: Space, count: int, mask: Array | None, rng: np.random.Generator) -> Batch:
    """`count` actions, uniform over the legal ones."""
    return spaces.nest(space, [_sample(leaf, count, mask, rng) for leaf in spaces.leaves(space)])


def _sample(leaf: Leaf, count: int, mask: Array | None, rng: np.random.Generator) -> Array:
    space, shape = leaf.space, (count, *leaf.shape)
    if isinstance(space, Text):
        lengths = rng.integers(space.min_length, space.max_length, count, endpoint=True)
        alphabet = sorted(space.character_set)
        return np.array(["".join(rng.choice(alphabet, n)) for n in lengths], leaf.dtype)
    if isinstance(space, Box):
        return _sample_box(space, shape, rng)
    start, sizes = choices(space)
    if mask is None:
        drawn = rng.integers(sizes, size=shape)
    elif isinstance(space, Discrete):
        drawn = _sample_legal(mask, rng)
    else:
        parts = np.split(mask, np.cumsum(sizes)[:-1], axis=1)
        drawn = np.stack([_sample_legal(part, rng) for part in parts], axis=1).reshape(shape)
    return np.asarray(drawn + start, leaf.dtype)


def _sample_legal(mask: Array, rng: np.random.Generator) -> Array:
    legal_so_far = mask.cumsum(axis=1)
    rank = rng.random(len(mask)) * legal_so_far[:, -1]
    return np.asarray((legal_so_far > rank[:, None]).argmax(axis=1))


def _sample_box(space: Box, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Uniform between real bounds. Where one is missing or huge: normal, then clipped."""
    low: Array = space.low
    high: Array = space.high
    if low.dtype.kind != "f":
        return np.asarray(rng.integers(low, high, shape, low.dtype, endpoint=True))
    bounded = spaces.bounded(space)
    low, high = np.where(bounded, low, 0), np.where(bounded, high, 0)
    share = rng.random(shape)
    drawn = low * (1 - share) + high * share
    if not bounded.all():
        drawn = np.where(bounded, drawn, rng.normal(size=shape).clip(space.low, space.high))
    return np.asarray(drawn, space.dtype)
