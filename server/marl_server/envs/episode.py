"""Tracks each seat's accumulated reward in one episode of one env instance, and writes its rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from marl.batch import Array
from marl.envs.adapters import Agent, ApiViolation, Info, as_float
from marl_server.envs.columns import Columns
from marl_server.envs.interface import Episodes

# Relative errors. An env may have added up many numbers for one reward.
_FLOAT32_ERROR, _FLOAT64_ERROR = 2.0**-22, 2.0**-44
_LEAST_ERROR = 2.0**-51
"""What is left when two numbers near 1 that should be equal are subtracted."""


@dataclass(slots=True)
class _SeatProgress:
    """One seat's rewards and moves in an episode."""

    columns: Columns
    moves: int = 0
    pending_reward: float = 0.0
    """The reward since its previous row."""
    total: float = 0.0
    ending: tuple[int, int] | None = None
    """The step in which it ended, and the position of its final row among that step's."""
    last_numbers: dict[str, float] = field(default_factory=dict)


class _ProgressByAgent(dict[Agent, _SeatProgress]):
    def __missing__(self, agent: Agent) -> _SeatProgress:
        raise ApiViolation(f"its agent {agent!r} is not among its possible_agents")


@dataclass(frozen=True, slots=True)
class Readers:
    """What is read from an env instance besides the results of its steps."""

    state: Callable[[], Any] | None
    mask: Callable[[Agent], Any] | None


class Episode:
    """Implements `StepListener`."""

    def __init__(
        self,
        copy: int,
        number: int,
        columns: Mapping[Agent, Columns],
        readers: Readers,
        warnings: dict[str, str],
    ) -> None:
        self.number = number
        self.length = 0
        self.waiting = False
        """Whether some seat has been asked to act since the last step."""
        self.is_cut_off = False
        """Once this is set, a seat that would go on is truncated."""
        self.seats = _ProgressByAgent(
            {agent: _SeatProgress(seat) for agent, seat in columns.items()}
        )
        self.generator_states: dict[str, Any] = {}
        self.rounding = 0.0
        """A bound on the rounding error in all the returns together."""
        self._copy, self._readers, self._warnings = copy, readers, warnings
        self._state: Any = None

    def count_step(self) -> None:
        """Call before each step."""
        self.length += 1
        self.waiting = False
        self._state = None

    def on_reward(self, agent: Agent, reward: Any) -> None:
        progress = self.seats[agent]
        if type(reward) is not float:
            reward = as_float(agent, reward)
        if not reward:
            return
        if not math.isfinite(reward):
            raise ApiViolation(f"{agent}'s reward is {'NaN' if math.isnan(reward) else reward}")
        if not progress.ending:
            progress.pending_reward += reward
        elif progress.ending[0] == self.length:
            progress.columns.add_reward(progress.ending[1], reward)
        else:
            raise ApiViolation(
                f"{agent} got the reward {reward} after it was terminated or truncated. "
                "Keep an agent in play for as long as it can earn."
            )
        progress.total += reward
        if (error := _rounding_error(reward)) or self.rounding:  # Exact numbers add up exactly.
            self.rounding += error + math.ulp(progress.total)

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        progress = self.seats[agent]
        truncated = truncated or (self.is_cut_off and not terminated)
        if ends := terminated or truncated:
            if progress.ending:
                return
            progress.last_numbers = _numbers(info)
        elif progress.ending:
            raise ApiViolation(f"{agent} came back after it was terminated or truncated")
        else:
            self.waiting = True
        readers = self._readers
        if readers.state and self._state is None:
            self._state = readers.state()
        position = progress.columns.add(
            (self._copy, self.number, progress.moves),
            observation,
            progress.pending_reward,
            bool(terminated),
            bool(truncated),
            info,
            self._state,
            readers.mask and partial(readers.mask, agent),
        )
        if ends:
            progress.ending = self.length, position
        progress.moves += 1
        progress.pending_reward = 0.0

    def on_warning(self, cause: str, text: str) -> None:
        self._warnings.setdefault(cause, f"episode {self.number}: {text}")


def _rounding_error(reward: float) -> float:
    """How far a reward may be from the number that was meant.

    A whole number, or a short binary fraction such as 0.25, is exact. Any other that a float32 can
    hold was most likely computed in one.
    """
    if (reward * 1024).is_integer():
        return 0.0
    is_single = (math.frexp(reward)[0] * 2**24).is_integer()
    return _LEAST_ERROR + abs(reward) * (_FLOAT32_ERROR if is_single else _FLOAT64_ERROR)


def rounding_errors(rewards: Array) -> Array:
    """`_rounding_error` of many rewards at once."""
    with np.errstate(over="ignore"):
        is_single, scaled = rewards.astype(np.float32) == rewards, rewards * 1024
    errors = _LEAST_ERROR + abs(rewards) * np.where(is_single, _FLOAT32_ERROR, _FLOAT64_ERROR)
    return np.where(scaled == np.floor(scaled), 0.0, errors)


def summarise(episodes: Sequence[Episode]) -> Episodes:
    infos: dict[tuple[str, str], Array] = {}
    for row, episode in enumerate(episodes):
        for progress in episode.seats.values():
            for name, value in progress.last_numbers.items():
                key = progress.columns.seat.name, name
                if key not in infos:
                    infos[key] = np.full(len(episodes), np.nan)
                infos[key][row] = value
    return Episodes(
        np.array([episode.number for episode in episodes], np.int64),
        np.array([episode.length for episode in episodes], np.int64),
        np.array([[a.total for a in episode.seats.values()] for episode in episodes]),
        np.array([episode.rounding for episode in episodes]),
        infos,
    )


def _numbers(info: Info) -> dict[str, float]:
    return {
        str(name): float(value)
        for name, value in (info or {}).items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
    }
