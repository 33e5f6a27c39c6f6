"""A tournament's games, as all that rates them sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["duel", "roles", "free-for-all", "coop"]
Fault: TypeAlias = Literal["late", "illegal", "crashed", "absent", "resigned"]


@dataclass(frozen=True)
class Forfeit:
    fault: Fault
    detail: str


@dataclass(frozen=True, kw_only=True)
class Game:
    """One episode. The games of one pairing that have the same `block` number are a block."""

    id: int
    pairing: tuple[str, ...]
    """Who meets. In `roles` it is each side's entrant, in order; otherwise the names are sorted."""
    block: int
    block_size: int
    """How many games the block has when it is complete."""
    seats: Mapping[str, str]
    """Each seat's entrant, in the env's order."""
    returns: Mapping[str, float]
    """By seat, as the env paid them, after a forfeit too. Empty if the game was never begun."""
    forfeits: Mapping[str, Forfeit]
    """By seat. An entrant's fault is charged to all the seats that it holds on that side."""
    digest: str
    """Equal for games in which the same entrants took the same actions for the same returns."""
