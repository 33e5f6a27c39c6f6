"""A seat's observations, as its page gets them."""

from typing import Any

import numpy as np

from marl import spaces
from marl.batch import Array
from marl_server.envs.images import data_url
from marl_server.web.streaming import Json

_MOST_NUMBERS = 2048
_LEAST_IMAGE_SIDE = 16


def shown_leaves(space: spaces.Space, observations: Any) -> list[Json]:
    """The first observation of a batch: each leaf's path, and its picture or shape and cells."""
    leaves = zip(spaces.leaves(space), spaces.flatten(space, observations), strict=True)
    return [
        {"path": leaf.path, **_leaf(np.asarray(column[0]))}
        for leaf, column in leaves
        if leaf.path != "/action_mask"
    ]


def moves_remembered(space: spaces.Space) -> int:
    """How many earlier observations a page gets: a whole hand of poker, but one board of go."""
    size = sum(int(np.prod(leaf.shape)) for leaf in spaces.leaves(space))
    return max(1, _MOST_NUMBERS // max(1, size))


def _leaf(value: Array) -> Json:
    is_image = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3
    if is_image and min(value.shape[:2]) >= _LEAST_IMAGE_SIDE:
        return {"picture": data_url(value)}
    if value.dtype == np.bool_:  # A board's planes go whole, as one string of 0s and 1s.
        return {"shape": value.shape, "cells": np.where(value, b"1", b"0").tobytes().decode()}
    return {"shape": value.shape, "cells": list(map(_cell, value.ravel()[:_MOST_NUMBERS].tolist()))}


def _cell(value: float | str) -> str:
    """Text, since JSON has no NaN."""
    if isinstance(value, float):
        return format(round(value, 3), "z.4g")
    return value if isinstance(value, str) else str(int(value))
