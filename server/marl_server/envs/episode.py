"""The books of one episode: what each seat has earned, and which of its rows are due."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.batch import Array
from marl_server.envs.columns import Columns
from marl_server.envs.copies import Episodes
from marl_server.envs.games import Agent, BrokenRule, Info


@dataclass(slots=True)
class _Account:
    """One seat's part in an episode."""

    columns: Columns
    moves: int = 0
    untold: float = 0.0
    """The reward since its previous row."""
    total: float = 0.0
    ended: bool = False
    last_numbers: dict[str, float] = field(default_factory=dict)


class _Accounts(dict[Agent, _Account]):
    def __missing__(self, agent: Agent) -> _Account:
        raise BrokenRule(f"its agent {agent!r} is not among its possible_agents")


class Episode:
    """Listens to a game, and writes each seat's rows into that seat's columns."""

    def __init__(
        self,
        copy: int,
        number: int,
        columns: Mapping[Agent, Columns],
        read_state: Callable[[], Any] | None,
    ) -> None:
        self.number = number
        self.length = 0
        self.waiting = False
        """Whether some seat has been asked to act since the last step."""
        self.accounts = _Accounts({agent: _Account(seat) for agent, seat in columns.items()})
        self._copy = copy
        self._read_state = read_state
        self._state: Any = None

    def count_step(self) -> None:
        """Call before each step."""
        self.length += 1
        self.waiting = False
        self._state = None

    def earn(self, agent: Agent, reward: Any) -> None:
        account = self.accounts[agent]
        if type(reward) is not float:
            reward = _as_float(agent, reward)
        if not math.isfinite(reward):
            raise BrokenRule(f"{agent}'s reward is {'NaN' if math.isnan(reward) else reward}")
        if account.ended and reward:
            raise BrokenRule(
                f"{agent} got the reward {reward} after it was terminated or truncated. "
                "Keep an agent in play for as long as it can earn."
            )
        account.untold += reward
        account.total += reward

    def show(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        account = self.accounts[agent]
        if terminated or truncated:
            if account.ended:
                return
            account.ended = True
            account.last_numbers = _numbers(info)
        elif account.ended:
            raise BrokenRule(f"{agent} came back after it was terminated or truncated")
        else:
            self.waiting = True
        if self._read_state and self._state is None:
            self._state = self._read_state()
        place = self._copy, self.number, account.moves
        account.columns.add(
            place, observation, account.untold, bool(terminated), bool(truncated), info, self._state
        )
        account.moves += 1
        account.untold = 0.0


def summarise(episodes: Sequence[Episode]) -> Episodes:
    infos: dict[tuple[str, str], Array] = {}
    for row, episode in enumerate(episodes):
        for account in episode.accounts.values():
            for name, value in account.last_numbers.items():
                key = account.columns.seat.name, name
                if key not in infos:
                    infos[key] = np.full(len(episodes), np.nan)
                infos[key][row] = value
    return Episodes(
        np.array([episode.number for episode in episodes], np.int64),
        np.array([episode.length for episode in episodes], np.int64),
        np.array([[a.total for a in episode.accounts.values()] for episode in episodes]),
        infos,
    )


def _as_float(agent: Agent, reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise BrokenRule(f"{agent}'s reward is {reprlib.repr(reward)}, not a number") from None


def _numbers(info: Info) -> dict[str, float]:
    return {
        str(name): float(value)
        for name, value in (info or {}).items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
    }
