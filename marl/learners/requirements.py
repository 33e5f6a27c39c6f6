"""What learners need of a seat's spaces. Each check raises InputError with a remedy."""

from typing import NoReturn

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Text

from marl import spaces
from marl.description import Seat
from marl.errors import InputError
from marl.spaces import Space

_DISCRETE = Discrete | MultiDiscrete | MultiBinary


def numeric_observations(algorithm: str, seat: Seat) -> None:
    if any(isinstance(leaf.space, Text) for leaf in spaces.leaves(seat.observation_space)):
        raise InputError(
            f"{algorithm} cannot read Text, and seat {seat.name} observes "
            f"{spaces.brief(seat.observation_space)}. Wrap the env so that it gives numbers."
        )


def plain_actions(algorithm: str, seat: Seat) -> None:
    """Choices or real numbers, but not a Dict or Tuple of them."""
    if not (isinstance(seat.action_space, _DISCRETE) or _is_continuous(seat.action_space)):
        needs = "Discrete, MultiDiscrete, MultiBinary or floating-point Box actions"
        _refuse(algorithm, seat, needs, "Wrap the env so that it takes one of those.")


def bounded_actions(algorithm: str, seat: Seat) -> None:
    """Real numbers, each between two finite bounds."""
    space = seat.action_space
    if isinstance(space, _DISCRETE):
        remedy = "Use ppo, or the env's continuous form (in MPE, --kw continuous_actions=true)."
        _refuse(algorithm, seat, "continuous actions", remedy)
    if not _is_continuous(space):
        remedy = "Wrap the env so that it takes one."
        _refuse(algorithm, seat, "a floating-point Box of actions", remedy)
    if isinstance(space, Box) and not space.is_bounded():
        _refuse(algorithm, seat, "bounded actions", "Use ppo, or give the Box finite bounds.")


def _is_continuous(space: Space) -> bool:
    return isinstance(space, Box) and np.dtype(space.dtype).kind == "f"


def _refuse(algorithm: str, seat: Seat, needs: str, remedy: str) -> NoReturn:
    has = spaces.brief(seat.action_space)
    raise InputError(f"{algorithm} needs {needs}, and seat {seat.name} has {has}. {remedy}")
