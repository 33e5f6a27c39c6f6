"""A match's finished episodes and metrics, kept until the match is deleted."""

from collections.abc import Iterable, Mapping

from marl.errors import InputError
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import write_tensor
from marl_server.envs.copies import Episodes

_PAGE_BYTES = 1 << 20


class Results:
    def __init__(self) -> None:
        # Serialised pages of one entry each. They are compact, and joining them merges them.
        self._entries: list[bytes] = []

    def add_episodes(self, step: int, episodes: Episodes, records: Iterable[str]) -> None:
        entry = pb.ReadResultsResponse()
        message = entry.episodes.add(step=step)
        write_tensor(message.episode, episodes.episode)
        write_tensor(message.length, episodes.length)
        write_tensor(message.returns, episodes.returns)
        for (seat, name), values in episodes.infos.items():
            write_tensor(message.infos.add(seat=seat, name=name).values, values)
        self._entries.append(entry.SerializeToString())
        for record in records:
            self._entries.append(pb.ReadResultsResponse(records=[record]).SerializeToString())

    def add_metrics(self, step: int, seat: str, values: Mapping[str, float]) -> None:
        entry = pb.ReadResultsResponse(metrics=[pb.Metrics(step=step, seat=seat, values=values)])
        self._entries.append(entry.SerializeToString())

    def page(self, cursor: int) -> pb.ReadResultsResponse:
        if cursor > len(self._entries):
            raise InputError(f"the cursor {cursor} is past the end, {len(self._entries)}")
        stop, size = cursor, 0
        while stop < len(self._entries):
            size += len(self._entries[stop])
            if size > _PAGE_BYTES and stop > cursor:
                break
            stop += 1
        page = pb.ReadResultsResponse.FromString(b"".join(self._entries[cursor:stop]))
        page.cursor, page.more = stop, stop < len(self._entries)
        return page
