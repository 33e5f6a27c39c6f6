"""Image preprocessing for networks and replay buffers: resizing, greyscale and frame stacking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Dict, Tuple
from PIL import Image

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.errors import InputError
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
    """How to preprocess an observation's images. Each becomes uint8 [height, width, channels]."""

    size: tuple[int, int] | None = None
    """Height and width. Each new pixel is the mean of those that it covers."""
    greyscale: bool = False
    frames: int = 1
    """How many of the episode's latest images are stacked as channels, oldest first."""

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
        if not any(is_image(leaf.space) for leaf in spaces.leaves(seat.observation_space)):
            raise InputError(
                f"resizing, greyscale and frame stacking are for uint8 images, and seat "
                f"{seat.name} observes {spaces.brief(seat.observation_space)}. An image goes up "
                f"to {_BRIGHTEST}, and its sides are at least {_SMALLEST_IMAGE}."
            )
        return replace(seat, observation_space=self._space(seat.observation_space))

    def _space(self, space: Space) -> Space:
        if isinstance(space, Dict):
            return Dict([(key, self._space(part)) for key, part in space.items()])
        if isinstance(space, Tuple):
            return Tuple(map(self._space, space))
        if not (isinstance(space, Box) and is_image(space)):
            return space
        *size, channels = image_shape(space.shape)
        shape = (*(self.size or size), (1 if self.greyscale else channels) * self.frames)
        return Box(0, _BRIGHTEST, shape, np.uint8)


class ImagePreprocessor:
    """Applies a view to one seat's rows. It must see each row that acts, and may see the rest."""

    def __init__(self, view: View, seat: Seat, copies: int) -> None:
        self._view, self._space = view, seat.observation_space
        self.seat = view.seat(seat)
        # For each image leaf, by its position: each copy's latest stack.
        self._stacks = {
            position: np.zeros((copies if view.frames > 1 else 0, *leaf.shape), np.uint8)
            for position, leaf in enumerate(spaces.leaves(self.seat.observation_space))
            if is_image(leaf.space)
        }

    def __call__(self, rows: Rows) -> Rows:
        arrays = spaces.flatten(self._space, rows.observation)
        for position, stacks in self._stacks.items():
            frames = _channels_last(arrays[position])
            if self._view.size or self._view.greyscale:
                frames = np.stack([self._shrink(image) for image in frames])
            arrays[position] = _stack(frames, stacks, rows) if self._view.frames > 1 else frames
        return replace(rows, observation=spaces.nest(self._space, arrays))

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


def _stack(frames: Array, latest: Array, rows: Rows) -> Array:
    """Each frame after those of its copy's `latest` stack. An episode's first fills the stack."""
    channels = frames.shape[3]
    stacks = np.concatenate([latest[rows.copy, :, :, channels:], frames], axis=3)
    first = rows.move == 0
    stacks[first] = np.tile(frames[first], latest.shape[3] // channels)
    latest[rows.copy[rows.acts]] = stacks[rows.acts]
    return stacks
