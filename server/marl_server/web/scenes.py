"""One row, as a person is shown it."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from gymnasium.spaces import Discrete

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.rows import Rows
from marl_server.envs.pictures import data_url
from marl_server.matches.tap import Take
from marl_server.web.news import Json

_MOST_NUMBERS = 2048
_LEAST_IMAGE_SIDE = 16


@dataclass
class Scene:
    """It waits for the person's action or, if its row is final, to be dismissed."""

    number: int
    seat: Seat
    row: Rows
    earned: float
    """The seat's return so far."""
    take: Take | None
    """None if the person may have no picture."""
    steps: int
    """Those of the take that led here."""

    @property
    def acts(self) -> bool:
        return bool(self.row.acts[0])

    def actions(self) -> range:
        space = self.seat.action_space
        assert isinstance(space, Discrete)
        return range(int(space.start), int(space.start + space.n))

    def legal(self) -> list[int]:
        if not self.acts:
            return []
        mask = self.row.mask
        return list(self.actions() if mask is None else compress(self.actions(), mask[0]))

    def shown(self) -> Json:
        space, actions = self.seat.observation_space, self.actions()
        leaves = zip(spaces.leaves(space), spaces.flatten(space, self.row.observation), strict=True)
        return {
            "number": self.number,
            "seat": self.seat.name,
            "episode": int(self.row.episode[0]),
            "kind": "move" if self.acts else "void" if self.row.void[0] else "result",
            "earned": self.earned,
            "actions": [actions.start, actions.stop],
            "legal": self.legal(),
            "observation": [
                {"path": leaf.path, **_leaf(np.asarray(column[0]))}
                for leaf, column in leaves
                if leaf.path != "/action_mask"
            ],
        }


def _leaf(value: Array) -> Json:
    is_image = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3
    if is_image and min(value.shape[:2]) >= _LEAST_IMAGE_SIDE:
        return {"picture": data_url(value)}
    return {"shape": value.shape, "cells": list(map(_cell, value.ravel()[:_MOST_NUMBERS].tolist()))}


def _cell(value: float | str) -> str:
    """Text, since JSON has no NaN."""
    if isinstance(value, float):
        return format(round(value, 3), "z.4g")
    return value if isinstance(value, str) else str(int(value))
