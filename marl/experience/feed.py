"""The way from a team's rows and actions to the rows of its table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from marl.batch import Array, Batch
from marl.description import Seat
from marl.experience.assembler import Assembler
from marl.experience.joint import side_by_side
from marl.experience.multistep import MultiStep
from marl.experience.transitions import Transitions, empty, to_columns
from marl.experience.views import View, Viewer
from marl.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a row of a team's table holds. See `TeamTable` in play.proto."""

    n_step: int = 1
    gamma: float = 1.0
    joint: bool = False
    view: View | None = None
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


class Feed:
    """For each seat: view its rows, assemble its transitions, and lengthen them."""

    def __init__(self, layout: Layout, seats: Sequence[Seat], copies: int) -> None:
        self._layout = layout
        view = layout.view
        self._viewers = {seat.name: Viewer(view, seat, copies) for seat in seats if view}
        self._seats = [view.seat(seat) if view else seat for seat in seats]
        self._nothing = {seat.name: empty(seat, layout.extras) for seat in self._seats}
        self._assemblers = {
            seat.name: Assembler(seat, copies, extras=layout.extras) for seat in self._seats
        }
        self._multisteps = {
            name: MultiStep(layout.n_step, layout.gamma, copies, nothing)
            for name, nothing in self._nothing.items()
            if layout.n_step > 1
        }

    def observe(self, rows: Mapping[str, Rows]) -> dict[str, Transitions]:
        """The transitions that a tick's rows complete, for each seat that has any."""
        completed = {}
        for name, assembler in self._assemblers.items():
            if own := rows.get(name):
                transitions = assembler.observe(self._viewers[name](own) if self._viewers else own)
                if self._multisteps:
                    transitions = self._multisteps[name].add(transitions, own.copy[own.void])
                if transitions:
                    completed[name] = transitions
        return completed

    def acted(self, seat: str, actions: Batch, extras: Mapping[str, Array]) -> None:
        stored = {name: values for name, values in extras.items() if name in self._layout.extras}
        self._assemblers[seat].acted(actions, stored)

    def columns(self, completed: Mapping[str, Transitions]) -> list[dict[str, Array]]:
        """What to add to the table, in seat order."""
        if self._layout.joint:
            all_seats = {**self._nothing, **completed}
            return [side_by_side({s.index: to_columns(all_seats[s.name], s) for s in self._seats})]
        return [to_columns(some, self._seats[0]) for some in completed.values()]

    def no_rows(self) -> dict[str, Array]:
        """The table's columns, empty."""
        return self.columns(self._nothing)[0]
