"""Turns a team's rows and actions into rows of its replay buffer: one-step, n-step or joint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from marl import batch
from marl.batch import Array, Batch
from marl.description import Seat
from marl.replay.preprocessing import ImagePreprocessor, View
from marl.replay.transitions import TransitionAssembler, Transitions, empty, to_columns
from marl.rows import Rows


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """What a row of a team's table holds. See `TeamTable` in play.proto."""

    n_step: int = 1
    gamma: float = 1.0
    joint: bool = False
    view: View | None = None
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


class TransitionAdder:
    """Per seat: preprocesses images, assembles transitions, and folds them into n steps."""

    def __init__(self, layout: TableLayout, seats: Sequence[Seat], copies: int) -> None:
        self._layout = layout
        view = layout.view
        self._preprocessors = {
            seat.name: ImagePreprocessor(view, seat, copies) for seat in seats if view
        }
        self._seats = [view.seat(seat) if view else seat for seat in seats]
        self._empty = {seat.name: empty(seat, layout.extras) for seat in self._seats}
        self._assemblers = {
            seat.name: TransitionAssembler(seat, copies, extras=layout.extras)
            for seat in self._seats
        }
        self._folders = {
            name: NStepFolder(layout.n_step, layout.gamma, copies, template)
            for name, template in self._empty.items()
            if layout.n_step > 1
        }

    def observe(self, rows: Mapping[str, Rows]) -> dict[str, Transitions]:
        """The transitions that a tick's rows complete, for each seat that has any."""
        completed = {}
        for name, assembler in self._assemblers.items():
            if own := rows.get(name):
                transitions = assembler.observe(
                    self._preprocessors[name](own) if self._preprocessors else own
                )
                if self._folders:
                    transitions = self._folders[name].add(transitions, own.copy[own.void])
                if transitions:
                    completed[name] = transitions
        return completed

    def acted(self, seat: str, actions: Batch, extras: Mapping[str, Array]) -> None:
        stored = {name: values for name, values in extras.items() if name in self._layout.extras}
        self._assemblers[seat].acted(actions, stored)

    def columns(self, completed: Mapping[str, Transitions]) -> list[dict[str, Array]]:
        """What to add to the table, in seat order."""
        if self._layout.joint:
            all_seats = {**self._empty, **completed}
            return [join_columns({s.index: to_columns(all_seats[s.name], s) for s in self._seats})]
        return [to_columns(some, self._seats[0]) for some in completed.values()]

    def no_rows(self) -> dict[str, Array]:
        """The table's columns, empty."""
        return self.columns(self._empty)[0]


class NStepFolder:
    """Folds one seat's transitions into n-step ones, cut short where a trajectory ends or breaks.

    Over k moves the reward is r₁ + γ r₂ + … and the discount is γᵏ⁻¹, or 0 at a terminal state. So
    the target is reward + γ × discount × value(next_observation), as it is for one move.
    """

    def __init__(self, n: int, gamma: float, copies: int, empty: Transitions) -> None:
        self._n, self._gamma, self._copies = n, gamma, copies
        self._open = empty
        self._spans = np.zeros(0, np.int32)

    def add(self, new: Transitions, broken: Array) -> Transitions:
        """Add a turn's transitions, and return finished ones. `broken` copies had a void row."""
        position = np.full(self._copies, -1)
        position[new.copy] = np.arange(len(new))
        growing = np.flatnonzero(position[self._open.copy] >= 0)
        self._extend(growing, new[position[self._open.copy[growing]]])

        both = Transitions.concatenate([self._open, new])
        spans = np.concatenate([self._spans, np.ones(len(new), np.int32)])
        whole = (spans == self._n) | both.last | np.isin(both.copy, broken)
        self._open, self._spans = both[~whole], spans[~whole]
        return both[whole]

    def _extend(self, growing: Array, following: Transitions) -> None:
        earlier, weight = self._open, self._gamma ** self._spans[growing].astype(np.float64)
        earlier.reward[growing] += weight * following.reward
        earlier.discount[growing] = weight * following.discount
        earlier.last[growing] = following.last
        batch.put(earlier.next_observation, growing, following.next_observation)
        batch.put(earlier.next_mask, growing, following.next_mask)
        self._spans[growing] += 1


def join_columns(columns: Mapping[int, Mapping[str, Array]]) -> dict[str, Array]:
    """The columns of a joint table, from each `Seat.index`'s own. An absent seat's are zeros."""
    copies = np.unique(np.concatenate([own["copy"] for own in columns.values()]))
    joint = {}
    for index, own in columns.items():
        present = joint[f"{index}/present"] = np.isin(copies, own["copy"])
        for name, values in own.items():
            column = np.zeros((len(copies), *values.shape[1:]), values.dtype)
            column[present] = values
            joint[f"{index}/{name}"] = column
    return joint


def split_columns(joint: Mapping[str, Array], seats: Sequence[Seat]) -> dict[str, dict[str, Array]]:
    """The inverse of `join_columns`, by seat name. `present` stays among the columns."""
    return {
        seat.name: {
            name.partition("/")[2]: column
            for name, column in joint.items()
            if name.startswith(f"{seat.index}/")
        }
        for seat in seats
    }
