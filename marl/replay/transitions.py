"""Transitions: how they are assembled from rows, and how they are stored as named columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter

import numpy as np

from marl import batch, spaces
from marl.batch import Array, Batch, Index
from marl.description import Seat
from marl.rows import Rows

_PLAIN = {
    "seat": np.int32,
    "copy": np.int32,
    "episode": np.int64,
    "move": np.int32,
    "reward": np.float64,
    "discount": np.float32,
    "last": np.bool_,
}
_MASKS = ("mask", "next_mask")
_EXTRAS = "extras/"


@dataclass(slots=True)
class Transitions:
    """A batch of (observation, action, reward, next observation), as columns.

    A trajectory is the transitions of one seat and episode, in order of `move`. It breaks at
    `last`, and where a move is missing.
    """

    seat: Array
    """int32. The `Seat.index` of the seat that acted."""
    copy: Array
    episode: Array
    move: Array
    observation: Batch
    mask: Array | None
    action: Batch
    """As the env received it."""
    reward: Array
    """float64. All that the seat earned until its next row, on other seats' moves too."""
    discount: Array
    """float32. The target is reward + γ × discount × value(next_observation). It is 0 at a
    terminal state, but not at a time limit."""
    next_observation: Batch
    next_mask: Array | None
    """May be all false where the episode ended."""
    last: Array
    """The episode ended here, whether terminated or truncated."""
    extras: dict[str, Array] = field(default_factory=dict)
    """float32. What the agent gave with its action."""
    state: Batch = None
    """The env's global state, if the match grants it. In a lesson, if `LessonRequest.state`."""
    next_state: Batch = None

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, index: Index) -> "Transitions":
        """Some of the transitions, by a slice, a boolean array or an array of positions."""
        return Transitions(*(batch.take(column, index) for column in self._columns()))

    @staticmethod
    def concatenate(parts: Sequence["Transitions"]) -> "Transitions":
        """Extras that only some parts have are NaN in the others."""
        extras = {name: array for part in parts for name, array in part.extras.items()}
        columns = zip(*(part._with(extras)._columns() for part in parts), strict=True)
        return Transitions(*map(_joined, columns))

    def _with(self, extras: Mapping[str, Array]) -> "Transitions":
        absent = {
            name: np.full((len(self), *like.shape[1:]), np.nan, np.float32)
            for name, like in extras.items()
            if name not in self.extras
        }
        return replace(self, extras=self.extras | absent) if absent else self

    def _columns(self) -> tuple[Batch, ...]:
        return _columns_of(self)


_columns_of = attrgetter(*(column.name for column in fields(Transitions)))


def _joined(parts: Sequence[Batch]) -> Batch:
    return np.concatenate(parts) if type(parts[0]) is np.ndarray else batch.concatenate(parts)


def empty(seat: Seat, extras: Mapping[str, tuple[int, ...]] | None = None) -> Transitions:
    """Zero transitions, with the dtypes and shapes of this seat and these extras."""
    mask = np.zeros((0, spaces.mask_size(seat.action_space)), bool) if seat.masked else None
    return Transitions(
        **{name: np.zeros(0, dtype) for name, dtype in _PLAIN.items()},
        **{name: spaces.zeros(space, 0) for name, space in _nested(seat).items()},
        mask=mask,
        next_mask=mask,
        extras={name: np.zeros((0, *shape), np.float32) for name, shape in (extras or {}).items()},
    )


def to_columns(transitions: Transitions, seat: Seat) -> dict[str, Array]:
    """One array per name, as `Lessons` in play.proto lists them."""
    columns = {name: getattr(transitions, name) for name in (*_PLAIN, *_MASKS * seat.masked)}
    for name, space in _nested(seat).items():
        arrays = spaces.flatten(space, getattr(transitions, name))
        columns |= zip((name + leaf.path for leaf in spaces.leaves(space)), arrays, strict=True)
    return columns | {_EXTRAS + name: array for name, array in transitions.extras.items()}


def from_columns(columns: Mapping[str, Array], seat: Seat) -> Transitions:
    return Transitions(
        **{name: columns[name] for name in _PLAIN},
        **{
            name: spaces.nest(space, (columns[name + leaf.path] for leaf in spaces.leaves(space)))
            for name, space in _nested(seat).items()
        },
        mask=columns.get("mask"),
        next_mask=columns.get("next_mask"),
        extras={
            name.removeprefix(_EXTRAS): array
            for name, array in columns.items()
            if name.startswith(_EXTRAS)
        },
    )


def _nested(seat: Seat) -> dict[str, spaces.Space]:
    return {
        "observation": seat.observation_space,
        "action": seat.action_space,
        "next_observation": seat.observation_space,
    }


class TransitionAssembler:
    """Pairs each of one seat's actions with the row that follows it.

    Call `observe` with each turn's rows, and then `acted` if any of them act. All that it keeps or
    returns is a copy, so the caller may write to its arrays.
    """

    def __init__(
        self,
        seat: Seat,
        copies: int,
        state_space: spaces.Space | None = None,
        extras: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """Transitions have the state if given its space, and `extras` even if none is given."""
        self._seat = seat
        # Each copy's latest acting row, and the answer to it.
        self._episode = np.full(copies, -1, np.int64)
        self._move = np.zeros(copies, np.int32)
        self._observation = spaces.zeros(seat.observation_space, copies)
        mask_shape = (copies, spaces.mask_size(seat.action_space))
        self._mask = np.zeros(mask_shape, bool) if seat.masked else None
        self._action = spaces.zeros(seat.action_space, copies)
        self._state = None if state_space is None else spaces.zeros(state_space, copies)
        self._extras = {
            name: np.full((copies, *shape), np.nan, np.float32)
            for name, shape in (extras or {}).items()
        }
        self._asked = np.zeros(0, np.int32)

    def observe(self, rows: Rows) -> Transitions:
        """The transitions that these rows complete. One whose predecessor is unknown gives none."""
        follows = (
            (self._episode[rows.copy] == rows.episode)
            & (self._move[rows.copy] + 1 == rows.move)
            & ~rows.void
        )
        found = np.flatnonzero(follows)
        copy = rows.copy[found]
        transitions = Transitions(
            seat=np.full(len(found), self._seat.index, np.int32),
            copy=copy,
            episode=self._episode[copy],
            move=self._move[copy],
            observation=batch.take(self._observation, copy),
            mask=batch.take(self._mask, copy),
            action=batch.take(self._action, copy),
            reward=rows.reward[found],
            discount=(~rows.terminated[found]).astype(np.float32),
            next_observation=batch.take(rows.observation, found),
            next_mask=batch.take(rows.mask, found),
            last=~rows.acts[found],
            extras=batch.take(self._extras, copy),
            state=batch.take(self._state, copy),
            next_state=None if self._state is None else batch.take(rows.state, found),
        )
        acting = rows.acting()
        self._asked = acting.copy.copy()
        self._episode[self._asked] = acting.episode
        self._move[self._asked] = acting.move
        batch.put(self._observation, self._asked, acting.observation)
        batch.put(self._mask, self._asked, acting.mask)
        batch.put(self._state, self._asked, acting.state)
        return transitions

    @property
    def observation(self) -> Batch:
        """Of each copy's latest acting row."""
        return self._observation

    def acted(self, actions: Batch, extras: Mapping[str, Array]) -> None:
        """Note the answer to the acting rows that were last observed."""
        batch.put(self._action, self._asked, actions)
        for name, values in extras.items():
            if name not in self._extras:
                shape = (len(self._episode), *values.shape[1:])
                self._extras[name] = np.full(shape, np.nan, np.float32)
        for name, column in self._extras.items():
            column[self._asked] = extras.get(name, np.nan)
