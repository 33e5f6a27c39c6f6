"""Preprocessing for networks and replay buffers: resizing, greyscale and frame stacking."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from numpy.typing import ArrayLike
from PIL import Image

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.errors import InputError
from marl.replay.frames import push
from marl.rows import Rows
from marl.spaces import Space

_BRIGHTEST = 255
_SMALLEST_IMAGE = 16
_LARGEST_SIDE = 4096
_MOST_FRAMES = 64


def is_image(space: Space) -> bool:
    """Whether it is uint8 up to 255, with a height, a width and perhaps channels, first or last.

    A smaller grid, or one with a lower bound, is a board: its cells must not be blurred together.
    """
    return (
        isinstance(space, Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(image_shape(space.shape)[:2]) >= _SMALLEST_IMAGE
        and bool(space.high.max(initial=0) == _BRIGHTEST)
    )


def has_channels_first(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] < _SMALLEST_IMAGE


def image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """An image's height, width and channels, however its array is laid out."""
    return (*shape[1:], shape[0]) if has_channels_first(shape) else (*shape, 1)[:3]


@dataclass(frozen=True, kw_only=True)
class View:
    """How to preprocess an observation. Each image becomes uint8 [height, width, channels]."""

    size: tuple[int, int] | None = None
    """Height and width. Each new pixel is the mean of those that it covers."""
    greyscale: bool = False
    frames: int = 1
    """How many of the episode's latest images are stacked as channels, oldest first. An observation
    that has no image is stacked whole, along the last axis of each of its arrays."""

    def __post_init__(self) -> None:
        if self.size and not all(_SMALLEST_IMAGE <= side <= _LARGEST_SIDE for side in self.size):
            raise InputError(
                f"a view's sides must be from {_SMALLEST_IMAGE} to {_LARGEST_SIDE}, not {self.size}"
            )
        if not 1 <= self.frames <= _MOST_FRAMES:
            raise InputError(f"a view stacks from 1 to {_MOST_FRAMES} frames, not {self.frames}")
        if self.size and math.prod(self.size) * self.frames > _LARGEST_SIDE**2:
            raise InputError(
                f"a view has at most {_LARGEST_SIDE**2:,} pixels in all its frames, "
                f"unlike {self.frames} of {self.size}"
            )

    def seat(self, seat: Seat) -> Seat:
        """The seat with the observation space that it has through this view."""
        leaves, changed = spaces.leaves(seat.observation_space), self.changes(seat)
        viewed = (
            self._space(leaf.space) if i in changed else leaf.space for i, leaf in enumerate(leaves)
        )
        return replace(seat, observation_space=_nested(seat.observation_space, viewed))

    def changes(self, seat: Seat) -> list[int]:
        """The positions of the leaves that it applies to: the images, or else all but text."""
        leaves = spaces.leaves(seat.observation_space)
        if images := [i for i, leaf in enumerate(leaves) if is_image(leaf.space)]:
            return images
        observes = f"seat {seat.name} observes {spaces.brief(seat.observation_space)}"
        if self.size or self.greyscale:
            raise InputError(
                f"resizing and greyscale are for uint8 images, and {observes}. An image goes up "
                f"to {_BRIGHTEST}, and its sides are at least {_SMALLEST_IMAGE}."
            )
        if self.frames == 1:
            return []
        if arrays := [i for i, leaf in enumerate(leaves) if not isinstance(leaf.space, Text)]:
            return arrays
        raise InputError(f"frame stacking is for images and numbers, and {observes}")

    def _space(self, space: Space) -> Space:
        def tiled(values: ArrayLike) -> Array:
            return np.tile(values, self.frames)

        if isinstance(space, Discrete):
            return MultiDiscrete(tiled(space.n), space.dtype, start=tiled(space.start))
        if isinstance(space, MultiDiscrete):
            return MultiDiscrete(tiled(space.nvec), space.dtype, start=tiled(space.start))
        if isinstance(space, MultiBinary):
            return MultiBinary(tiled(np.zeros(space.shape)).shape)
        assert isinstance(space, Box)
        if not is_image(space):
            return Box(tiled(space.low), tiled(space.high), dtype=space.dtype)
        *size, channels = image_shape(space.shape)
        shape = (*(self.size or size), (1 if self.greyscale else channels) * self.frames)
        return Box(0, _BRIGHTEST, shape, np.uint8)


def _nested(space: Space, leaves: Iterator[Space]) -> Space:
    """A space that nests as this one does, with other leaves."""
    if isinstance(space, Dict):
        return Dict([(key, _nested(part, leaves)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_nested(part, leaves) for part in space])
    return next(leaves)


class ImagePreprocessor:
    """Applies a view to one seat's rows. It must see each row that acts, and may see the rest."""

    def __init__(self, view: View, seat: Seat, copies: int) -> None:
        self._view, self._space = view, seat.observation_space
        self.seat = view.seat(seat)
        given, viewed = spaces.leaves(self._space), spaces.leaves(self.seat.observation_space)
        self._images = [i for i, leaf in enumerate(given) if is_image(leaf.space)]
        # For each leaf that is stacked, by its position: each copy's latest stack.
        self._stacks = {
            i: np.zeros((copies, *viewed[i].shape), viewed[i].dtype)
            for i in view.changes(seat)
            if view.frames > 1
        }

    def __call__(self, rows: Rows) -> Rows:
        arrays = self.frames(rows)
        for i, latest in self._stacks.items():
            frames = arrays[i] if arrays[i].ndim > 1 else arrays[i][:, None]
            arrays[i] = push(frames, latest, rows)
        return replace(rows, observation=spaces.nest(self._space, arrays))

    def frames(self, rows: Rows) -> list[Array]:
        """The observation's leaves, before they are stacked."""
        arrays = spaces.flatten(self._space, rows.observation)
        for i in self._images:
            arrays[i] = _channels_last(arrays[i])
            if self._view.size or self._view.greyscale:
                arrays[i] = np.stack([self._shrink(image) for image in arrays[i]])
        return arrays

    def _shrink(self, image: Array) -> Array:
        size, greyscale = self._view.size, self._view.greyscale
        if image.shape[2] == 3:
            colour = Image.fromarray(image)
            planes = [colour.convert("L") if greyscale else colour]
        elif greyscale:
            planes = [Image.fromarray(image.mean(axis=2).round().astype(np.uint8))]
        else:
            planes = [Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0)]
        if size:
            planes = [plane.resize(size[::-1], Image.Resampling.BOX) for plane in planes]
        return np.dstack([np.asarray(plane) for plane in planes])


def _channels_last(images: Array) -> Array:
    if has_channels_first(images.shape[1:]):
        return np.moveaxis(images, 1, 3)
    return images if images.ndim == 4 else images[..., None]
