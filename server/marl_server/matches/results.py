"""A match's finished episodes and metrics, kept until it is deleted or they grow too large."""

import asyncio
import hashlib
import random
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from sys import getsizeof
from typing import NamedTuple

from marl.errors import InputError, LimitError
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import write_tensor
from marl_server.envs.interface import Episodes
from marl_server.limits import Limits

NAME_LENGTH, MOST_NAMES = 200, 1000
"""Of one player's metrics, and of the numbers in one seat's infos."""

_PAGE_BYTES = 1 << 20
_ENTRY_BYTES = getsizeof(b"") + 24  # With its place in the list, and the allocator's rounding.
_MOST_DROPPED = 4096
_CURSORS, _EPOCHS = 1 << 40, 1 << 23
"""A cursor is a position among the entries, plus the epoch times `_CURSORS`."""


class SavedResults(NamedTuple):
    epoch: int
    first: int
    """The position of the first of `unread`."""
    unread: list[bytes]
    restarts: dict[int, tuple[int, int]]
    """For each earlier epoch, the position and the step from which the match went on after it."""


class EpisodeResults:
    """The oldest go past `results_bytes`, but never those of the latest call that added any.

    If they are `followed`, none goes until it has been read, and the match waits instead.
    """

    def __init__(self, limits: Limits, *, followed: bool = False) -> None:
        self.warnings: dict[str, str] = {}
        self.changed = asyncio.Event()
        """Wakes a match that waits while they are `full`."""
        # Serialised pages of one entry each. They are compact, and joining them merges them.
        self._entries: list[bytes] = []
        self._limits, self._followed = limits, followed
        self._size = self._dropped = 0
        self._needed = 0  # The cursor of the first entry that may not be dropped.
        self._names = defaultdict[tuple[str, str], set[str]](set)
        self.epoch = 0
        """Drawn anew at each restart of the server. A count would repeat if it was not saved."""
        self._restarts: dict[int, tuple[int, int]] = {}

    @property
    def full(self) -> bool:
        """Whether the match must wait for its reader."""
        return self._followed and self._size > self._limits.results_bytes

    def add_episodes(self, step: int, episodes: Episodes, records: Iterable[str]) -> None:
        entries = [*self._episode_entries(step, episodes)]
        self._add(entries + [pb.ReadResultsResponse(records=[record]) for record in records])

    def add_metrics(self, step: int, seat: str, values: Mapping[str, float]) -> None:
        # Sorted, so that which names are admitted does not depend on a protobuf map's order.
        names = ((self._admit("metrics", seat, name), name) for name in sorted(values))
        kept = {stored: values[name] for stored, name in names if stored is not None}
        self._add([pb.ReadResultsResponse(metrics=[pb.Metrics(step=step, seat=seat, values=kept)])])

    def save(self) -> SavedResults:
        """Those that a following reader has yet to get."""
        first = self._needed if self._followed else self._dropped + len(self._entries)
        unread = self._entries[first - self._dropped :]
        return SavedResults(self.epoch, first, unread, self._restarts)

    def recover(self, saved: SavedResults, step: int) -> None:
        self._dropped = self._needed = saved.first
        self._entries, self._size = saved.unread, _memory(saved.unread)
        self._restarts = {**saved.restarts, saved.epoch: (saved.first + len(saved.unread), step)}
        while not self.epoch or self.epoch in self._restarts:
            self.epoch = secrets.randbelow(_EPOCHS)

    def page(self, cursor: int) -> pb.ReadResultsResponse:
        """Asking from a cursor says that the entries before it have been read."""
        epoch, position = divmod(cursor, _CURSORS)
        if self._restarts and epoch != self.epoch:
            # An epoch that was never saved began from the same snapshot as this one.
            kept, step = self._restarts.get(epoch) or [*self._restarts.values()][-1]
            page = self._page(max(min(position, kept), self._dropped))
            page.rewound_to = step
        else:
            page = self._page(cursor - _CURSORS * self.epoch)
        page.cursor += _CURSORS * self.epoch
        return page

    def _page(self, cursor: int) -> pb.ReadResultsResponse:
        if cursor > (end := self._dropped + len(self._entries)):
            raise InputError(f"the cursor {cursor} is past the end, {end}")
        if cursor < self._dropped:
            raise LimitError(
                f"the results before the cursor {self._dropped} are gone: "
                f"they were {self._limits.beyond('results_bytes')}"
            )
        if self._followed and cursor > self._needed:
            self._needed = cursor
            self._trim()
            self.changed.set()
        start = stop = cursor - self._dropped
        size = 0
        while stop < len(self._entries):
            size += len(self._entries[stop])
            if size > _PAGE_BYTES and stop > start:
                break
            stop += 1
        page = pb.ReadResultsResponse.FromString(b"".join(self._entries[start:stop]))
        page.cursor, page.more = self._dropped + stop, stop < len(self._entries) or self.full
        return page

    def sample(self, cursor: int, most: int) -> pb.ReadResultsResponse:
        """At most `most` entries from the cursor on, at a cost that does not grow with the match.

        They are drawn at random, since a stride could always land on the same kind.
        """
        end = len(self._entries)
        places = range(max(0, cursor - self._dropped), end)
        most = min(most, len(places), 1 + _PAGE_BYTES * end // max(1, self._size))
        chosen = (self._entries[place] for place in random.Random(cursor).sample(places, most))
        page = pb.ReadResultsResponse.FromString(b"".join(chosen))
        page.cursor = self._dropped + end
        return page

    def _episode_entries(self, step: int, episodes: Episodes) -> Iterator[pb.ReadResultsResponse]:
        """As many as it takes for each to fit a page."""
        infos = [
            (seat, stored, values)
            for (seat, name), values in episodes.infos.items()
            if (stored := self._admit("infos", seat, name)) is not None
        ]
        count, seats = episodes.returns.shape
        at_once = max(1, _PAGE_BYTES // (8 * (2 + seats + len(infos))))
        for some in (slice(at, at + at_once) for at in range(0, count, at_once)):
            entry = pb.ReadResultsResponse()
            message = entry.episodes.add(step=step)
            write_tensor(message.episode, episodes.episode[some])
            write_tensor(message.length, episodes.length[some])
            write_tensor(message.returns, episodes.returns[some])
            for seat, name, values in infos:
                write_tensor(message.infos.add(seat=seat, name=name).values, values[some])
            yield entry

    def _admit(self, kind: str, seat: str, name: str) -> str | None:
        """The name as it is stored; None if the seat has too many others."""
        known = self._names[kind, seat]
        if name in known:
            return name
        stored = as_utf8(name)
        if len(stored) > NAME_LENGTH:
            digest = hashlib.sha256(stored.encode()).hexdigest()[:8]  # Keeps long names apart.
            stored = f"{stored[: NAME_LENGTH - 50]}~{digest}~{stored[-40:]}"
            self.warnings.setdefault(
                f"long names of {kind}",
                f"a name in {seat}'s {kind} has over {NAME_LENGTH} characters, "
                f"and is shortened to {stored!r}",
            )
        if stored not in known and len(known) == MOST_NAMES:
            self.warnings.setdefault(
                f"many names of {kind}",
                f"{seat}'s {kind} have over {MOST_NAMES:,} names, "
                f"so {stored!r} and any further ones are left out",
            )
            return None
        known.add(stored)
        return stored

    def _add(self, entries: Sequence[pb.ReadResultsResponse]) -> None:
        if not self._followed:
            self._needed = self._dropped + len(self._entries)
        serialised = [entry.SerializeToString() for entry in entries]
        self._entries += serialised
        self._size += _memory(serialised)
        self._trim()

    def _trim(self) -> None:
        while self._size > self._limits.results_bytes and self._dropped < self._needed:
            # Many at once, since all the rest must move.
            count = min(1 + len(self._entries) // 8, _MOST_DROPPED, self._needed - self._dropped)
            self._size -= _memory(self._entries[:count])
            self._dropped += count
            del self._entries[:count]


def as_utf8(text: str) -> str:
    """Text that protobuf takes. A Python string may hold lone surrogates, which are spelt out."""
    return text.encode(errors="backslashreplace").decode()


def _memory(entries: Sequence[bytes]) -> int:
    return sum(map(len, entries)) + _ENTRY_BYTES * len(entries)
