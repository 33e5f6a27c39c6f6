"""Which seats of a batched env get rows, and what is in them.

A slot is a copy's index in the env. Arrays here have the slots on their last axis, and any that has
two axes has a row for each seat, or else one row for all seats alike.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marl import batch
from marl.batch import Array, Batch, Index
from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv
from marl.rows import Rows
from marl_server.envs.columns import json_safe
from marl_server.envs.time_steps import Step

ALL = slice(None)


class Bookkeeping(NamedTuple):
    """Some slots' next rows, without what the env shows in them."""

    copy: Array
    episode: Array
    move: Array
    reward: Array
    terminated: Array
    truncated: Array
    due: Array
    """Which seats get a row."""


class SeatTracker:
    """Each seat's part in each slot's episode, where seats take turns or end one by one."""

    def __init__(self, env: BatchedEnv, rows_so_far: Array, *, checks: bool) -> None:
        self._agents, self._turn_based, self._checks = env.possible_agents, env.turn_based, checks
        self._moves = np.tile(rows_so_far, (len(self._agents), 1))
        self._pending = np.zeros(self._moves.shape)
        self._playing = np.ones(self._moves.shape, bool)

    def begin(self, slots: Array, acting: Array | bool) -> None:
        """`acting` is the seats that get a first row now."""
        self._moves[:, slots], self._pending[:, slots], self._playing[:, slots] = acting, 0, True
        if self._checks and isinstance(acting, np.ndarray):
            self._require_movers(acting, np.zeros(len(slots), bool))

    def advance(self, slots: Array, where: Index, step: Step) -> tuple[Array, ...]:
        """Each seat's move and reward, who gets a row, whose episode ends, and which are over."""
        played, moves = self._playing.take(slots, 1), self._moves.take(slots, 1)
        ends = (step.terminated | step.truncated) & played
        playing = played ^ ends
        acts = playing if step.acting is None else step.acting & playing
        over = ~np.logical_or.reduce(playing)
        if self._checks:
            self._require_movers(acts, over)
            if (late := ~played & (step.rewards != 0)).any():
                raise ApiViolation(
                    f"{self._agents[late.any(axis=1).argmax()]} got a reward after it was "
                    "terminated or truncated. Keep an agent in play for as long as it can earn."
                )
        # As in PettingZoo, an agent that never appeared has a final row only in a turn-based game.
        due = acts | (ends if self._turn_based else ends & (moves > 0))
        reward = self._pending[:, where] + step.rewards
        self._pending[:, where] = np.where(due, 0.0, reward)
        self._moves[:, where], self._playing[:, where] = moves + due, playing
        return moves, np.ascontiguousarray(reward), due, ends, over

    def _require_movers(self, acts: Array, over: Array) -> None:
        movers = acts.sum(axis=0)
        if (~over & (movers == 0)).any():
            raise ApiViolation("no agent is `acting` in a copy whose episode has not ended for all")
        if self._turn_based and (movers > 1).any():
            raise ApiViolation("it is turn-based, but several agents are `acting` in one copy")


def assemble_rows(
    seats: Sequence[str], parts: Sequence[tuple[Bookkeeping, Step]], *, with_info: bool
) -> dict[str, Rows]:
    """The rows of a step, and of any resets that followed it, in order of copy."""
    (books, step), order, later = parts[0], None, None
    if len(parts) > 1:
        more, later = parts[1]
        books = Bookkeeping(*[np.concatenate(pair, -1) for pair in zip(books, more, strict=True)])
        order = books.copy.argsort(kind="stable")
    rows, count = {}, len(seats)
    for first in range(len(books.due)):
        if (chosen := _chosen(books.due[first], order)) is None:
            continue
        copy, episode, move = books.copy[chosen], books.episode[chosen], books.move[first][chosen]
        terminated, truncated = books.terminated[first][chosen], books.truncated[first][chosen]
        flags = terminated, truncated, np.zeros(len(copy), bool), ~(terminated | truncated)
        state = None if step.state is None else _gather(step.state, later and later.state, chosen)
        for index in range(count) if len(books.due) == 1 else (first,):  # Those that share them.
            seat, info = seats[index], None
            seen = _gather(step.observations[seat], later and later.observations[seat], chosen)
            if (mask := step.masks.get(seat)) is not None:
                mask = _gather(mask, later and later.masks[seat], chosen)
            if with_info:
                info = _gather(_dicts(step, seat), later and _dicts(later, seat), chosen)
            reward = books.reward[index][chosen]
            rows[seat] = Rows(seat, copy, episode, move, seen, mask, reward, *flags, info, state)
    return rows


def _chosen(due: Array, order: Array | None) -> Index | None:
    if (count := np.count_nonzero(due)) == len(due):
        return ALL if order is None else order
    if not count:
        return None
    return due.nonzero()[0] if order is None else order[due[order]]


def _gather(first: Batch, later: Batch, chosen: Index) -> Batch:
    if later is None:
        return first if chosen is ALL else batch.take(first, chosen)
    if type(first) is np.ndarray:
        return batch.take(np.concatenate((first, later)), chosen)
    keys = first if type(first) is dict else range(len(first))
    parts = {key: _gather(first[key], later[key], chosen) for key in keys}
    return parts if keys is first else tuple(parts.values())


def _dicts(step: Step, seat: str) -> Array:
    info: Mapping[str, Array] = step.infos.get(seat, {})
    rows = range(step.rewards.shape[1])
    return np.array([json_safe({name: info[name][row] for name in info}) for row in rows], object)
