"""What learners need of their seats and machine. Each check raises InputError with a remedy."""

import os
import shutil
import sys
from typing import NoReturn

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Text, flatdim

from marl import spaces
from marl.agent import Setup
from marl.description import Names, Seat
from marl.errors import InputError
from marl.replay.preprocessing import is_image
from marl.spaces import Space

_DISCRETE = Discrete | MultiDiscrete | MultiBinary


def inputs(space: Space) -> dict[int, Space]:
    """The leaves of an observation that a network reads, by their positions among all leaves."""
    return {position: leaf.space for position, leaf in spaces.without_mask(space).items()}


def is_readable(space: Space | None) -> bool:
    """Whether a central critic can use it. Images are left out: a rollout would take gigabytes."""
    leaves = [] if space is None else inputs(space).values()
    return bool(leaves) and not any(isinstance(leaf, Text) or is_image(leaf) for leaf in leaves)


def numeric_observations(algorithm: str, seat: Seat) -> None:
    leaves = inputs(seat.observation_space).values()
    if any(isinstance(leaf, Text) for leaf in leaves) or not sum(map(flatdim, leaves)):
        raise InputError(
            f"{algorithm} needs numbers to observe, not Text or a mask alone, and seat {seat.name} "
            f"observes {spaces.brief(seat.observation_space)}. Wrap the env so that it gives some."
        )


def plain_actions(algorithm: str, seat: Seat) -> None:
    """Choices or real numbers, but not a Dict or Tuple of them."""
    if not (isinstance(seat.action_space, _DISCRETE) or _is_continuous(seat.action_space)):
        needs = "Discrete, MultiDiscrete, MultiBinary or floating-point Box actions"
        _refuse(algorithm, seat, needs, "Wrap the env so that it takes one of those.")


def discrete_actions(algorithm: str, seat: Seat) -> None:
    """One choice or several, but not a Dict or Tuple of them."""
    if not isinstance(seat.action_space, _DISCRETE):
        wrap = "Wrap the env so that it takes one of those."
        remedy = "Use ddpg or ppo." if _is_continuous(seat.action_space) else wrap
        _refuse(algorithm, seat, "Discrete, MultiDiscrete or MultiBinary actions", remedy)


def bounded_actions(algorithm: str, seat: Seat) -> None:
    """Real numbers, each between two finite bounds."""
    space = seat.action_space
    if isinstance(space, _DISCRETE):
        remedy = "Use ppo, or the env's continuous form (in MPE, --kw continuous_actions=true)."
        _refuse(algorithm, seat, "continuous actions", remedy)
    if not _is_continuous(space):
        remedy = "Wrap the env so that it takes one."
        _refuse(algorithm, seat, "a floating-point Box of actions", remedy)
    if isinstance(space, Box) and not spaces.bounded(space).all():
        remedy = "Use ppo, or give the Box finite bounds. Huge ones count as none."
        _refuse(algorithm, seat, "bounded actions", remedy)


def sides_held(setup: Setup) -> list[Names]:
    """The agent's own seats, grouped by who wins together."""
    own = (tuple(name for name in side if name in setup.seats) for side in setup.sides)
    return list(filter(None, own))


def two_sides(algorithm: str, setup: Setup) -> None:
    if len(sides_held(setup)) < 2:
        remedy = (
            f"Give it both, as with --group '*={algorithm}'."
            if len(setup.sides) > 1
            else "This env has only one side: leave pool at 0."
        )
        raise InputError(
            f"{algorithm} with a pool plays against itself, so it needs seats of two sides, and "
            f"it holds only {', '.join(setup.seats)}. {remedy}"
        )


def compiler(algorithm: str) -> None:
    """Check for the C++ compiler now, since torch would miss it only at the first update."""
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(name := os.environ.get("CXX", usual)):
        raise InputError(
            f"{algorithm} with compile=true needs a C++ compiler, and {name!r} is not found. "
            "Install it, name another in CXX, or leave compile off."
        )


def bounded_or_discrete_actions(algorithm: str, seat: Seat) -> None:
    """Choices, or real numbers between finite bounds."""
    plain_actions(algorithm, seat)
    if not isinstance(seat.action_space, _DISCRETE):
        bounded_actions(algorithm, seat)


def _is_continuous(space: Space) -> bool:
    return isinstance(space, Box) and np.dtype(space.dtype).kind == "f"


def _refuse(algorithm: str, seat: Seat, needs: str, remedy: str) -> NoReturn:
    has = spaces.brief(seat.action_space)
    raise InputError(f"{algorithm} needs {needs}, and seat {seat.name} has {has}. {remedy}")
