"""What a fast env must say about itself. `Vectorised` does the bookkeeping for all of them.

Arrays here have the copies on their last axis, so that NumPy's inner loops run over many copies
and not over two coordinates. A `state` is a C-contiguous [features, copies].
"""

from collections.abc import Sequence
from typing import Protocol

from marl.batch import Array, Batch


class Rules(Protocol):
    takes_turns: bool
    """Whether the seats move one by one, in order, and earn only when the episode ends."""
    truncates_when_terminal: bool
    """Whether an episode that terminates on its last allowed step is also marked truncated."""
    time_limit: int | None
    """The steps after which an episode is truncated."""

    def begin(self, seeds: Array) -> Array:
        """The first state of an episode for each seed."""

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        """Take a step in place, and return reward [seats, copies] and terminated [copies].

        `actions` has a batch for each seat or, if they take turns, just one for whoever is to move.
        """

    def observe(self, state: Array, seat: int) -> tuple[Batch, Array | None]:
        """The seat's observations and masks, as new arrays with a row per copy."""
