"""Turns a team's rows and actions into rows of its replay buffer: one-step, n-step or joint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium.spaces import Box, Tuple

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import Seat
from marl.replay.buffer import ReplayBuffer
from marl.replay.columns import Packing
from marl.replay.frames import push
from marl.replay.pools import PoolLayout, next_name
from marl.replay.preprocessing import ImagePreprocessor, View
from marl.replay.sequences import PREVIOUS, Trajectories, Window
from marl.replay.transitions import TransitionAssembler, Transitions, empty, to_columns
from marl.rows import Rows
from marl.spaces import Space


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """What a row of a team's table holds, and how it is drawn. See `TeamTable` in play.proto."""

    n_step: int = 1
    gamma: float = 1.0
    joint: bool = False
    view: View | None = None
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    sequence_length: int = 0
    burn_in: int = 0
    state: bool = False

    @property
    def window(self) -> Window | None:
        return Window(self.burn_in, self.sequence_length) if self.sequence_length else None


def no_rows(
    layout: TableLayout, seats: Sequence[Seat], state_space: Space | None = None
) -> dict[str, Array]:
    """The columns of a team's table, empty."""
    viewed = [layout.view.seat(seat) if layout.view else seat for seat in seats]
    own = {seat.index: to_columns(empty(seat, layout.extras), seat) for seat in viewed}
    if not layout.joint:
        return own[seats[0].index]
    columns = join_columns(own)
    if layout.state and state_space is not None:
        for leaf in spaces.leaves(state_space):
            none = np.zeros((0, *leaf.shape), leaf.dtype)
            columns["state" + leaf.path] = columns["next_state" + leaf.path] = none
    return columns


class TransitionAdder:
    """Fills a team's table, which has its `packing` and the columns of `no_rows`.

    An observation goes into the table's pool as it arrives. From then on its entry stands for it,
    in frame stacks, in transitions and over n steps.
    """

    def __init__(
        self,
        layout: TableLayout,
        seats: Sequence[Seat],
        copies: int,
        state_space: Space | None = None,
    ) -> None:
        state_space = state_space if layout.state else None
        self._joint = layout.joint
        self._seats = {seat.name: _SeatAdder(layout, seat, copies, state_space) for seat in seats}
        self._state = None if state_space is None else _StateAdder(state_space, copies)
        self._trajectories = Trajectories(copies)
        self._users: dict[PoolLayout, list[_SeatAdder]] = {}
        for own in self._seats.values():
            for pool in own.pools:
                self._users.setdefault(pool, []).append(own)
        pools = [*self._users, *([self._state.pool] if self._state else [])]
        self.packing = Packing(tuple(pools), linked=layout.window is not None)

    def add(self, table: ReplayBuffer, rows: Mapping[str, Rows]) -> dict[str, int]:
        """Add the transitions that a tick's rows complete, in seat order. Counts each seat's."""
        for pool, users in self._users.items():
            table.make_room(pool.name, sum(len(rows.get(own.seat.name, ())) for own in users))
        completed = {
            name: transitions
            for name, own in self._seats.items()
            if rows.get(name) and (transitions := own.observe(table, rows[name]))
        }
        if not self._joint:
            for name, some in completed.items():
                self._append_own(table, name, some)
        elif completed:
            self._append_joint(table, completed)
        for pool, users in self._users.items():
            table.pools[pool.name].pinned = [e for own in users for e in own.pending(pool)]
        return {name: len(some) for name, some in completed.items()}

    def acted(self, seat: str, actions: Batch, extras: Mapping[str, Array]) -> None:
        self._seats[seat].acted(actions, extras)

    def _append_own(self, table: ReplayBuffer, name: str, some: Transitions) -> None:
        own = self._seats[name]
        columns = own.columns(some)
        if self.packing.linked:
            where = some.copy, some.episode, some.move
            columns[PREVIOUS] = own.trajectories.previous(table.inserted, *where)
        table.append(columns, len(some))

    def _append_joint(self, table: ReplayBuffer, completed: Mapping[str, Transitions]) -> None:
        seats = {own.seat.index: own for own in self._seats.values()}
        columns = join_columns(
            {i: own.columns(completed.get(own.seat.name, own.empty)) for i, own in seats.items()}
        )

        def highest(name: str) -> Array:
            """An absent seat's are zeros."""
            return np.asarray(np.max([columns[f"{i}/{name}"] for i in seats], axis=0))

        copy = highest("copy")
        if self._state:
            columns[self._state.pool.name] = self._state.put(table, copy, completed.values())
        if self.packing.linked:  # The team's trajectory goes on as long as any seat's does.
            where = copy, highest("episode"), highest("move")
            columns[PREVIOUS] = self._trajectories.previous(table.inserted, *where)
        table.append(columns, len(copy))


class _SeatAdder:
    """Preprocesses and stores one seat's observations, and assembles transitions of entries."""

    def __init__(
        self, layout: TableLayout, seat: Seat, copies: int, state_space: Space | None
    ) -> None:
        view, self._space, self._extras = layout.view, seat.observation_space, layout.extras
        self._preprocessor = ImagePreprocessor(view, seat, 0) if view else None
        self._prefix = f"{seat.index}/" if layout.joint else ""
        names = ["observation" + leaf.path for leaf in spaces.leaves(self._space)]
        names = [self._prefix + name for name in (*names, *["mask"] * seat.masked)]
        frames = view.frames if view else 1
        stacked = view.changes(seat) if view and frames > 1 else []
        others = [i for i in range(len(names)) if i not in stacked]
        self.pools = {
            PoolLayout(tuple(names[i] for i in leaves), n): leaves
            for leaves, n in ((stacked, frames), (others, 1))
            if leaves
        }
        """Each with the positions of its columns among the observation's leaves, and the mask."""
        entries = Tuple([Box(0, 2**62, (pool.frames,), np.int64) for pool in self.pools])
        self.seat = replace(seat, observation_space=entries, masked=False)
        self.empty = empty(self.seat, layout.extras)
        self._assembler = TransitionAssembler(self.seat, copies, state_space, layout.extras)
        self.trajectories = Trajectories(copies)
        self._stacks = spaces.zeros(entries, copies)
        self._folder = None
        if layout.n_step > 1:
            self._folder = NStepFolder(layout.n_step, layout.gamma, copies, self.empty)

    def observe(self, table: ReplayBuffer, rows: Rows) -> Transitions:
        view = self._preprocessor
        arrays = view.frames(rows) if view else spaces.flatten(self._space, rows.observation)
        if rows.mask is not None:
            arrays.append(rows.mask)
        observation = []
        for (pool, leaves), latest in zip(self.pools.items(), self._stacks, strict=True):
            entries = table.put(pool.name, [arrays[i] for i in leaves])[:, None]
            observation.append(push(entries, latest, rows) if pool.frames > 1 else entries)
        completed = self._assembler.observe(
            replace(rows, observation=tuple(observation), mask=None)
        )
        return self._folder.add(completed, rows.copy[rows.void]) if self._folder else completed

    def acted(self, actions: Batch, extras: Mapping[str, Array]) -> None:
        self._assembler.acted(actions, {n: v for n, v in extras.items() if n in self._extras})

    def columns(self, transitions: Transitions) -> dict[str, Array]:
        """As the table keeps them, but for the seat's index before each name in a joint one."""
        columns = to_columns(transitions, self.seat)
        for i, pool in enumerate(self.pools):
            both = columns.pop(name := f"observation/{i}"), columns.pop(next_name(name))
            columns[pool.name.removeprefix(self._prefix)] = np.concatenate(both, axis=1)
        return columns

    def pending(self, pool: PoolLayout) -> list[Array]:
        """The entries in a pool that transitions still to come will name."""
        waiting = [self._assembler.observation]
        if self._folder:
            waiting += self._folder.open.observation, self._folder.open.next_observation
        return [observation[list(self.pools).index(pool)] for observation in waiting]


class _StateAdder:
    """Stores the global state of joint rows. A row's is mostly its predecessor's next."""

    def __init__(self, space: Space, copies: int) -> None:
        self._space, self._latest = space, np.zeros(copies, np.int64)
        self.pool = PoolLayout(tuple("state" + leaf.path for leaf in spaces.leaves(space)))

    def put(self, table: ReplayBuffer, copy: Array, completed: Iterable[Transitions]) -> Array:
        """The entries of the states and next states in these copies, which are in order."""
        both = spaces.zeros(self._space, len(copy)), spaces.zeros(self._space, len(copy))
        missing = np.ones(len(copy), bool)
        for some in completed:
            batch.put(both, rows := copy.searchsorted(some.copy), (some.state, some.next_state))
            missing[rows] = False
            if not missing.any():
                break
        states, next_states = (spaces.flatten(self._space, each) for each in both)
        name = self.pool.name
        table.pools[name].pinned = [self._latest]
        table.make_room(name, 2 * len(copy))
        entries = self._latest[copy]
        new = ~table.pools[name].holds(entries, states)
        entries[new] = table.put(name, [array[new] for array in states])
        self._latest[copy] = table.put(name, next_states)
        return np.stack([entries, self._latest[copy]], axis=1)


class NStepFolder:
    """Folds one seat's transitions into n-step ones, cut short where a trajectory ends or breaks.

    Over k moves the reward is r₁ + γ r₂ + … and the discount is γᵏ⁻¹, or 0 at a terminal state. So
    the target is reward + γ × discount × value(next_observation), as it is for one move.
    """

    def __init__(self, n: int, gamma: float, copies: int, empty: Transitions) -> None:
        self._n, self._gamma, self._copies = n, gamma, copies
        self.open = empty
        self._spans = np.zeros(0, np.int32)

    def add(self, new: Transitions, broken: Array) -> Transitions:
        """Add a turn's transitions, and return finished ones. `broken` copies had a void row."""
        position = np.full(self._copies, -1)
        position[new.copy] = np.arange(len(new))
        growing = np.flatnonzero(position[self.open.copy] >= 0)
        self._extend(growing, new[position[self.open.copy[growing]]])

        both = Transitions.concatenate([self.open, new])
        spans = np.concatenate([self._spans, np.ones(len(new), np.int32)])
        whole = (spans == self._n) | both.last | np.isin(both.copy, broken)
        self.open, self._spans = both[~whole], spans[~whole]
        return both[whole]

    def _extend(self, growing: Array, following: Transitions) -> None:
        earlier, weight = self.open, self._gamma ** self._spans[growing].astype(np.float64)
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
