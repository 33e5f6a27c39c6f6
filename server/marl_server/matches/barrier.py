"""Holds rows back for players that join `whole`, which need a row of every copy at once."""

from collections.abc import Mapping, Sequence

import numpy as np

from marl import batch
from marl.batch import Array
from marl.description import Names
from marl.rows import Rows, merge, without
from marl_server.envs.interface import Actions, merged_actions
from marl_server.matches.stand_in import StandIn


class TickBarrier:
    def __init__(self, whole: Sequence[Names], copies: int, stand_in: StandIn) -> None:
        """`whole` has the seats of each player that needs a row from every copy at once."""
        self._whole, self._copies, self._stand_in = whole, copies, stand_in
        self._held: dict[str, Rows] = {}
        self._postponed: dict[str, Actions] = {}  # Others' actions in the copies that are put back.

    def let_through(self, rows: Mapping[str, Rows], live: Array) -> dict[str, Rows]:
        """The rows that may go now. `live` says which copies have episodes left."""
        pending = merged(self._held, rows)
        needs = [need for seats in self._whole if (need := self._need(pending, seats)).any()]
        self._held = {}
        if all(need[live].all() for need in needs) and (needs or not live.any()):
            return pending
        waiting = np.logical_or.reduce([np.zeros(self._copies, bool), *needs])
        passed: dict[str, Rows] = {}
        for seat, own in pending.items():
            stays = waiting[own.copy]
            if any(seat in seats for seats in self._whole):
                stays |= ~self._stand_in.holds(own)  # Its final rows wait for its next turn.
            for side, part in ((self._held, own[stays]), (passed, own[~stays])):
                if part:
                    side[seat] = part
        return passed

    def put_back(self, rows: Mapping[str, Rows], actions: dict[str, Actions]) -> None:
        """Hold rows again that a player was asked. Their copies' actions are taken out."""
        self._held = merged(self._held, rows)
        copies = np.concatenate([own.copy for own in rows.values()])
        for seat, given in actions.items():
            waits = np.isin(given.copy, copies)
            actions[seat] = Actions(*batch.take(given, ~waits))
            if seat not in rows:
                self._postponed[seat] = Actions(*batch.take(given, waits))

    def release(self, actions: dict[str, Actions]) -> None:
        """Add the actions that `put_back` took out, once the player has answered its rows."""
        if self._postponed and not actions.keys().isdisjoint(self._whole[0]):
            for seat, own in self._postponed.items():
                actions[seat] = merged_actions([own, *filter(None, [actions.get(seat)])])
            self._postponed = {}

    def forget(self, episodes: Sequence[int]) -> None:
        voided = np.array(episodes) % self._copies
        for seat, own in self._postponed.items():
            self._postponed[seat] = Actions(*batch.take(own, ~np.isin(own.copy, voided)))
        rest = {seat: without(own, episodes) for seat, own in self._held.items()}
        self._held = {seat: own for seat, own in rest.items() if own}

    def drain(self) -> dict[str, Rows]:
        """Release the final rows that are still held, when the match ends."""
        held, self._held = self._held, {}
        finals = {seat: own[~own.acts & ~self._stand_in.holds(own)] for seat, own in held.items()}
        return {seat: own for seat, own in finals.items() if own}

    def _need(self, pending: Mapping[str, Rows], seats: Names) -> Array:
        need = np.zeros(self._copies, bool)
        for own in (pending[seat] for seat in seats if seat in pending):
            need[own.copy[own.acts & ~self._stand_in.holds(own)]] = True
        return need


def merged(first: Mapping[str, Rows], second: Mapping[str, Rows]) -> dict[str, Rows]:
    both = {seat: merge([first[seat], second[seat]]) for seat in first.keys() & second.keys()}
    return {**first, **second, **both}
