"""Converts observations to a network's features, and a network's outputs to actions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, flatdim
from torch import Tensor

from marl import batch, spaces
from marl.actions import choices
from marl.batch import Array, Batch
from marl.description import Seat
from marl.errors import ArenaError
from marl.learners.common.normaliser import Normaliser, has_unit_range
from marl.learners.common.transfers import Device, send, tensor
from marl.learners.settings.base import Settings
from marl.learners.settings.requirements import inputs
from marl.replay.transitions import Transitions
from marl.spaces import Space

STATISTICS = "normaliser."
"""How the names of an encoder's statistics begin, among a learner's weights."""
ILLEGAL_LOGIT = -1e30
"""Gives a probability of exactly 0, where -inf would make the entropy's 0 × log 0 a NaN."""
_SEAT = -1
"""Stands for the one-hot seat, among the positions of an observation's leaves."""


class DiscreteLayout:
    """How a network holds a discrete space, whose parts are the integers in one value.

    Flat, the parts' choices lie side by side, as in a mask: [rows, width]. Padded, every part is
    as long as the longest: [rows, *shape], where `shape` is (parts, most choices).
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self.start, count = (np.broadcast_to(n, space.shape or ()).ravel() for n in choices(space))
        self._offsets = count.cumsum() - count
        self.exists = np.arange(count.max()) < count[:, None]
        self.columns = (self._offsets[:, None] + np.arange(count.max())) * self.exists
        """Each padded choice's place among the flat ones, or 0 where none `exists`."""
        self.counts: list[int] = count.tolist()
        self.width = sum(self.counts)
        self.shape, self.padded_width = self.exists.shape, self.exists.size

    def legal(self, mask: Array | None, device: Device) -> Tensor:
        return tensor(self.padded_mask(mask), device, torch.bool)

    def padded_mask(self, mask: Array | None) -> Array:
        """bool [rows, *shape]. With no mask, one row that stands for all.

        A final row's mask may allow nothing, and a time limit must bootstrap all the same. So a
        part that has no legal choice is given them all.
        """
        legal = self.exists[None]
        if mask is not None:
            allowed = np.zeros((len(mask), *self.shape), bool)
            allowed[:, self.exists] = mask
            legal = np.where(allowed.any(axis=2, keepdims=True), allowed, legal)
        return legal

    def to_env(self, choice: Array) -> Array:
        """Choices counted from 0, [rows, parts], to values of the space."""
        values = np.asarray(choice + self.start, self._space.dtype)
        return values.reshape(-1, *self._space.shape or ())

    def from_env(self, values: Array) -> Array:
        """The inverse of `to_env`."""
        return np.asarray(values.reshape(len(values), -1) - self.start, np.int64)

    def flat(self, padded: Array) -> Array:
        """[rows, *shape] to [rows, width]."""
        return padded[:, self.exists]

    def one_hot(self, values: Array, device: str) -> Tensor:
        """Values of the space as flat one-hot vectors."""
        return self.scatter(tensor(self.places(values), device, torch.int64))

    def places(self, values: Array) -> Array:
        """Where each part's choice lies among the flat ones; int64 [rows, parts]."""
        return np.asarray(self.from_env(values) + self._offsets, np.int64)

    def scatter(self, places: Tensor) -> Tensor:
        """`places` as flat one-hot vectors."""
        return torch.zeros(len(places), self.width, device=places.device).scatter_(1, places, 1.0)


class ObservationError(ArenaError):
    """An observation that no network can read."""


class Encoder:
    """Turns a batch of observations into float32 features, [rows, width], on a device.

    Choices become one-hot, and uint8 is scaled to at most 1. Other numbers are normalised, if that
    is asked for, unless they are integers from -1 to 1, as on a board. `traced.py` does the same
    for an exported model.

    It works in two steps, `columns` on the host and `features` on the device, so that a learner can
    send the columns along with others.
    """

    def __init__(
        self,
        space: Space,
        device: str,
        *,
        normalise: bool = False,
        agent_ids: int = 0,
        what: str = "observation",
    ) -> None:
        """With `agent_ids`, the features end with the seat, one-hot among that many."""
        self._space, self._device, self._what = space, device, what
        seen = inputs(space)
        self.leaves: list[Space] = [*seen.values(), *([Discrete(agent_ids)] if agent_ids else [])]
        """The spaces whose features lie side by side, each flattened."""
        self.width = sum(map(flatdim, self.leaves))
        every = spaces.leaves(space)
        self._validators = {i: spaces.Validator(every[i], bits=False) for i in seen}
        self._layouts = {
            position: DiscreteLayout(leaf)
            for position, leaf in seen.items()
            if isinstance(leaf, Discrete | MultiDiscrete)
        }
        self._positions = list(seen)
        if agent_ids:
            self._positions.append(_SEAT)
            self._layouts[_SEAT] = DiscreteLayout(Discrete(agent_ids))
        self.brightest = {
            position: float(leaf.high.max(initial=1))
            for position, leaf in seen.items()
            if isinstance(leaf, Box) and leaf.dtype == np.uint8
        }
        self._unscaled = {
            position: leaf
            for position, leaf in seen.items()
            if isinstance(leaf, Box) and position not in self.brightest and not _is_board(leaf)
        }
        self.normalisers = {i: Normaliser(box) for i, box in self._unscaled.items() if normalise}

    @classmethod
    def of(cls, seat: Seat, settings: Settings, device: str, agent_ids: int = 0) -> Self:
        """An encoder of the seat's observations, after any image preprocessing."""
        view = settings.view()
        space = (view.seat(seat) if view else seat).observation_space
        return cls(space, device, normalise=settings.normalise, agent_ids=agent_ids)

    def __call__(self, observation: Batch, seat: int | Array | None = None) -> Tensor:
        """`seat` is the `Seat.index` of all the rows, or of each. Only `agent_ids` need it."""
        return self.features(send(self.columns(observation, seat), self._device))

    def next(self, transitions: Transitions) -> Tensor:
        """The next observations' features."""
        return self.features(send(self.next_columns(transitions), self._device))

    def columns(self, observation: Batch, seat: int | Array | None = None) -> tuple[Array, ...]:
        """Checked and normalised, but still compact: images are bytes, and choices are places."""
        arrays = self._checked(observation)
        if _SEAT in self._layouts:
            assert seat is not None, "an encoder with agent_ids must be given the seat"
            arrays[_SEAT] = np.broadcast_to(seat, len(arrays[self._positions[0]]))
        return tuple(self._column(*leaf) for leaf in arrays.items())

    def features(self, columns: Sequence[Tensor]) -> Tensor:
        """Of any rows of `columns`, once they are on the device."""
        parts = [self._features(*leaf) for leaf in zip(self._positions, columns, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def next_columns(self, transitions: Transitions) -> tuple[Array, ...]:
        """Those of the next observations. A terminal one is never used, so it may be invalid."""
        try:
            return self.columns(transitions.next_observation, transitions.seat)
        except ObservationError:
            mended, terminal = (
                batch.apply(np.copy, transitions.next_observation),
                transitions.discount == 0,
            )
            batch.put(mended, terminal, batch.take(transitions.observation, terminal))
            return self.columns(mended, transitions.seat)

    def fit(self, observation: Batch) -> None:
        """Add these observations to the statistics by which all are normalised."""
        if self.normalisers and len(next(batch.arrays(observation))):
            arrays = self._checked(observation)
            for position, normaliser in self.normalisers.items():
                normaliser.fit(arrays[position])

    @contextmanager
    def fitting(self, observation: Batch) -> Iterator[None]:
        """`fit` a rollout once it has been learnt from, so that it is read as when it was played.

        The first is fitted beforehand, since there are no statistics yet.
        """
        is_first = not all(normaliser.is_fitted for normaliser in self.normalisers.values())
        if is_first:
            self.fit(observation)
        yield
        if not is_first:
            self.fit(observation)

    def state(self) -> dict[str, Array]:
        return {f"{STATISTICS}{i}": each.moments for i, each in self.normalisers.items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Weights that come without statistics were trained on raw numbers, and keep to them."""
        saved = {i: state[name] for i in self._unscaled if (name := f"{STATISTICS}{i}") in state}
        self.normalisers = {
            i: self.normalisers.get(i) or Normaliser(self._unscaled[i]) for i in saved
        }
        for position, moments in saved.items():
            self.normalisers[position].restore(moments)

    def _checked(self, observation: Batch) -> dict[int, Array]:
        """The arrays that are read, each as [rows, numbers], by their leaves' positions."""
        arrays, checked = spaces.flatten(self._space, observation), {}
        for position, validator in self._validators.items():
            array = arrays[position]
            if found := validator.first_invalid(array):
                raise ObservationError(
                    f"the {self._what}{found[1]}, and a network cannot read that. "
                    "Mend the env, or wrap it."
                )
            checked[position] = array.reshape(len(array), -1)
        return checked

    def _column(self, position: int, values: Array) -> Array:
        if layout := self._layouts.get(position):
            return layout.places(values)
        if normalise := self.normalisers.get(position):
            return normalise(values)
        return values if values.itemsize == 1 else values.astype(np.float32, copy=False)

    def _features(self, position: int, column: Tensor) -> Tensor:
        if layout := self._layouts.get(position):
            return layout.scatter(column)
        if brightest := self.brightest.get(position):
            return column / brightest
        return column if column.dtype == torch.float32 else column.float()


def _is_board(space: Box) -> bool:
    return space.low.dtype.kind != "f" and bool(has_unit_range(space).all())


class ActionScale:
    """Maps a Box of actions to the flat range from -1 to 1 in which networks work.

    A number that lacks a bound, or has a huge one, keeps the env's own scale.
    """

    def __init__(self, space: Space) -> None:
        assert isinstance(space, Box)
        self._space = space
        bounded = spaces.bounded(space).ravel()
        low = np.where(bounded, space.low.ravel(), -1).astype(np.float64)
        high = np.where(bounded, space.high.ravel(), 1).astype(np.float64)
        self.centre = (high + low) / 2
        self.radius = np.where(high > low, (high - low) / 2, 1.0)
        self.width = len(bounded)

    def to_env(self, scaled: Array) -> Array:
        """[rows, width] to actions, clipped to the Box."""
        actions = (self.centre + self.radius * scaled).reshape(-1, *self._space.shape)
        return np.asarray(actions.clip(self._space.low, self._space.high), self._space.dtype)

    def from_env(self, actions: Array) -> Array:
        """Actions to [rows, width]."""
        return np.asarray((actions.reshape(-1, self.width) - self.centre) / self.radius)
