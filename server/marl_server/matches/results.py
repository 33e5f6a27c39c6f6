"""A match's finished episodes and metrics, kept until it is deleted or they grow too large."""

import random
from collections.abc import Iterable, Mapping
from sys import getsizeof

from marl.errors import InputError, LimitError
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import write_tensor
from marl_server.envs.interface import Episodes
from marl_server.limits import Limits

_PAGE_BYTES = 1 << 20


class EpisodeResults:
    def __init__(self, limits: Limits) -> None:
        # Serialised pages of one entry each. They are compact, and joining them merges them.
        self._entries: list[bytes] = []
        self._limits, self._size, self._dropped = limits, 0, 0

    def add_episodes(self, step: int, episodes: Episodes, records: Iterable[str]) -> None:
        entry = pb.ReadResultsResponse()
        message = entry.episodes.add(step=step)
        write_tensor(message.episode, episodes.episode)
        write_tensor(message.length, episodes.length)
        write_tensor(message.returns, episodes.returns)
        for (seat, name), values in episodes.infos.items():
            write_tensor(message.infos.add(seat=seat, name=name).values, values)
        self._add(entry)
        for record in records:
            self._add(pb.ReadResultsResponse(records=[record]))

    def add_metrics(self, step: int, seat: str, values: Mapping[str, float]) -> None:
        entry = pb.ReadResultsResponse(metrics=[pb.Metrics(step=step, seat=seat, values=values)])
        self._add(entry)

    def page(self, cursor: int) -> pb.ReadResultsResponse:
        if cursor > (end := self._dropped + len(self._entries)):
            raise InputError(f"the cursor {cursor} is past the end, {end}")
        if cursor < self._dropped:
            raise LimitError(
                f"the results before the cursor {self._dropped} are gone: "
                f"they were {self._limits.beyond('results_bytes')}"
            )
        start = stop = cursor - self._dropped
        size = 0
        while stop < len(self._entries):
            size += len(self._entries[stop])
            if size > _PAGE_BYTES and stop > start:
                break
            stop += 1
        page = pb.ReadResultsResponse.FromString(b"".join(self._entries[start:stop]))
        page.cursor, page.more = self._dropped + stop, stop < len(self._entries)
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

    def _add(self, entry: pb.ReadResultsResponse) -> None:
        self._entries.append(entry.SerializeToString())
        self._size += getsizeof(self._entries[-1])
        while self._size > self._limits.results_bytes and len(self._entries) > 1:
            count = 1 + len(self._entries) // 8  # Many at once, since all the rest must move.
            self._size -= sum(map(getsizeof, self._entries[:count]))
            self._dropped += count
            del self._entries[:count]
