"""The supported Gymnasium spaces, and conversion between their values and batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl.batch import Array, Batch
from marl.errors import InputError

Space: TypeAlias = spaces.Space[Any]
_ARRAYS = (Box, Discrete, MultiDiscrete, MultiBinary)
_HUGE, _HUGE_BOTH_WAYS = 1e15, 1e9


class Leaf(NamedTuple):
    """A space that does not nest, and where it is within one that may."""

    path: str
    """A JSON Pointer: "" for the whole space, "/board" for a Dict's entry."""
    space: Space
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def leaves(space: Space, path: str = "") -> list[Leaf]:
    """The leaves of a space, depth first. Refuses a space that cannot be hosted."""
    if isinstance(space, _ARRAYS):
        return [Leaf(path, space, np.dtype(space.dtype), space.shape or ())]
    if isinstance(space, Text):
        return [Leaf(path, space, np.dtype((np.str_, max(space.max_length, 1))), ())]
    if isinstance(space, Tuple):
        return [leaf for i, part in enumerate(space) for leaf in leaves(part, f"{path}/{i}")]
    if isinstance(space, Dict):
        if not all(isinstance(key, str) for key in space):
            raise InputError(f"a Dict space needs strings as keys, not {list(space)}")
        escaped = {key.replace("~", "~0").replace("/", "~1"): space[key] for key in space}
        return [leaf for key, part in escaped.items() for leaf in leaves(part, f"{path}/{key}")]
    raise InputError(
        f"a {type(space).__name__} space{f' (at {path})' if path else ''} cannot be hosted. "
        "Use Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple."
    )


def without_mask(space: Space) -> dict[int, Leaf]:
    """The leaves by position, but a Dict's "action_mask", which a policy gets as `Rows.mask`."""
    numbered = enumerate(leaves(space))
    return {i: leaf for i, leaf in numbered if not leaf.path.endswith("/action_mask")}


def flatten(space: Space, nested: Any) -> list[Any]:
    """What a value or a batch holds at each of the space's leaves."""
    if not isinstance(nested, np.ndarray) or space.shape is None:
        if isinstance(space, Dict):
            return [part for key in space for part in flatten(space[key], nested[key])]
        if isinstance(space, Tuple):
            return [part for pair in zip(space, nested, strict=True) for part in flatten(*pair)]
    return [nested]


def nest(space: Space, parts: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _nest(space, iter(parts))


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if space.shape is None:  # Asked first because isinstance is slow for these two.
        if isinstance(space, Dict):
            return {key: _nest(part, parts) for key, part in space.items()}
        if isinstance(space, Tuple):
            return tuple(_nest(part, parts) for part in space)
    return next(parts)


def zeros(space: Space, rows: int) -> Batch:
    return nest(space, (np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in leaves(space)))


def stack(space: Space, values: Sequence[Any]) -> Batch:
    """One or more values as a batch. They are neither cast nor checked."""
    columns = zip(*(flatten(space, value) for value in values), strict=True)
    return nest(space, map(np.array, columns))


def unstack(space: Space, batch: Batch) -> list[Any]:
    """A batch as the values that an env takes and gives: an int for a Discrete, a str for Text."""
    columns = [
        _values(leaf.space, array)
        for leaf, array in zip(leaves(space), flatten(space, batch), strict=True)
    ]
    if space.shape is not None:
        return columns[0]
    return [nest(space, parts) for parts in zip(*columns, strict=True)]


def _values(space: Space, array: Array) -> list[Any]:
    if isinstance(space, Discrete | Text):
        return list(array.tolist())
    return [array[row, ...] for row in range(len(array))]


def typed(space: Space, value: Any) -> Batch:
    """One value, perhaps from JSON, as a batch of one row with the space's dtypes."""
    parts = zip(leaves(space), flatten(space, value), strict=True)
    return nest(space, [np.array([part], leaf.dtype) for leaf, part in parts])


def convert(space: Any) -> Space:
    """Gymnasium's form of a space of gym's or JaxMARL's, whose classes have the same names."""
    match type(space).__name__:
        case "Box":
            low, high = (
                np.full(space.shape, each, space.dtype) for each in (space.low, space.high)
            )
            return Box(low, high, dtype=low.dtype.type)
        case "Discrete":
            return Discrete(int(space.n))
        case "MultiDiscrete":
            return MultiDiscrete(np.array(space.nvec))
        case "Dict":
            return Dict([(key, convert(part)) for key, part in space.spaces.items()])
    raise InputError(f"a {type(space).__name__} space of another library cannot be hosted")


def mask_size(space: Space) -> int:
    """The width of a mask over this action space; 0 if it cannot have one."""
    if isinstance(space, Discrete):
        return int(space.n)
    return int(space.nvec.sum()) if isinstance(space, MultiDiscrete) else 0


def bounded(space: Box) -> Array:
    """Which numbers of a floating-point Box lie between two real bounds.

    Many envs say "unbounded" with a huge number, such as the largest of the dtype, or ±1e10.
    """
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    huge = min(_HUGE, float(np.finfo(space.low.dtype.name).max))
    nominal = (low == -high) & (high >= _HUGE_BOTH_WAYS)
    return np.asarray((low > -huge) & (high < huge) & ~nominal)


class Validator:
    """Finds NaNs, infinities and choices that do not exist. A Box's bounds are not enforced."""

    def __init__(self, leaf: Leaf, *, bits: bool = True) -> None:
        """Without `bits`, a MultiBinary may hold any integers."""
        self._leaf, space = leaf, leaf.space
        self._range: tuple[Any, Any] | None = None
        if isinstance(space, Discrete):
            self._range = space.start, space.start + (space.n - 1)
        elif isinstance(space, MultiDiscrete):
            self._range = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, MultiBinary) and bits:
            self._range = 0, 1

    def first_invalid(self, column: Array) -> tuple[int, str] | None:
        """The first such row of a batch, and words to follow its name, as in "/x[1] is NaN"."""
        if self._range:
            valid = (column >= self._range[0]) & (column <= self._range[1])
        elif column.dtype.kind == "f":
            valid = np.isfinite(column)
        else:
            return None
        if np.count_nonzero(valid) == valid.size:
            return None
        row, where, value = locate(self._leaf, column, ~valid)
        outside = f", outside {brief(self._leaf.space)}" if self._range else ""
        return row, f"{where} is {'NaN' if value != value else value!s}{outside}"


def locate(leaf: Leaf, column: Array, marked: Array) -> tuple[int, str, Any]:
    """The row of the first number that is marked, its place, as in "/x[1]", and the number."""
    row, *index = np.argwhere(marked)[0].tolist()
    return row, f"{leaf.path}{index or ''}", column[(row, *index)]


def brief(space: Space) -> str:
    """A space in one short line, for tables and errors."""
    if isinstance(space, Dict):
        return f"Dict({', '.join(f'{key}: {brief(part)}' for key, part in space.items())})"
    if isinstance(space, Tuple):
        return f"Tuple({', '.join(map(brief, space))})"
    if isinstance(space, Text):
        return f"Text({space.min_length}, {space.max_length})"
    if isinstance(space, Box) and space.low.size:
        low, high = float(space.low.min()), float(space.high.max())
        return f"Box({low:g}, {high:g}, {space.shape}, {space.dtype})"
    return " ".join(str(space).split())
