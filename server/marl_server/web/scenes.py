"""What a person is shown of a game. It is made from the rows of the person's own seats."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal, Self

from gymnasium.spaces import Discrete

from marl.description import Seat
from marl.rows import Rows
from marl_server.matches.records import LoggedEpisode
from marl_server.web.observations import moves_remembered, shown_leaves
from marl_server.web.streaming import Json


@dataclass
class Scene:
    """One row, as a person sees it. A move waits for an action, and the others to be dismissed."""

    number: int
    kind: Literal["move", "result", "void"]
    """A game that is void or forfeited has no last position, so its scene has the one before."""
    seat: Seat
    game: Callable[[], Json]
    """Who plays, and what is known by now of how it ends."""
    row: Rows | None = None
    earned: float = 0.0
    """The seat's return so far."""
    earlier: deque[Json] = field(default_factory=deque)
    """The seat's latest observations in this episode, each with what was legal and played."""
    played: int | None = None
    logged: LoggedEpisode | None = None
    """None if the person may have no picture."""
    steps: int = 0
    """How many of the logged steps led here."""

    def followed_by(self, number: int, row: Rows, logged: LoggedEpisode | None) -> Self:
        """The scene of the seat's next row in the episode."""
        earlier = deque(self.earlier, moves_remembered(self.seat.observation_space))
        if self.row and earlier.maxlen:
            seen = {"observation": self._observation(), "legal": self.legal()}
            earlier.append(seen | {"action": self.played})
        return replace(
            self,
            number=number,
            kind="move" if row.acts[0] else "result",
            row=row,
            earned=self.earned + float(row.reward[0]),
            earlier=earlier,
            played=None,
            logged=logged,
            steps=len(logged.steps) if logged else 0,
        )

    def actions(self) -> range:
        space = self.seat.action_space
        assert isinstance(space, Discrete)
        return range(int(space.start), int(space.start + space.n))

    def legal(self) -> list[int]:
        if not (self.row and self.row.acts[0]):
            return []
        mask = self.row.mask
        return list(self.actions() if mask is None else compress(self.actions(), mask[0]))

    def summary(self) -> Json:
        """Enough to say how the game stands, or ended."""
        row = self.row
        return {
            "number": self.number,
            "kind": self.kind,
            "seat": self.seat.name,
            "game": self.game(),
            "earned": self.earned,
            "truncated": bool(row and row.truncated[0] and not row.terminated[0]),
        }

    def shown(self) -> Json:
        return self.summary() | {
            "actions": [self.actions().start, self.actions().stop],
            "names": list(self.seat.action_names),
            "legal": self.legal(),
            "played": self.played,
            "observation": self._observation(),
            "earlier": list(self.earlier),
        }

    def _observation(self) -> list[Json] | None:
        return shown_leaves(self.seat.observation_space, self.row.observation) if self.row else None
