"""`ReplayService`: see replay.proto."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from marl.errors import InputError
from marl.replay.buffer import ReplayBuffer
from marl.v1 import replay_pb2 as pb
from marl.v1.replay_pb2_grpc import ReplayServiceServicer
from marl.wire import parts
from marl.wire.play import write_lessons
from marl.wire.tensors import decode_tensor, decode_tensors
from marl_server.limits import Limits
from marl_server.rpc.interceptor import AccessInterceptor, Context
from marl_server.state import ServerState
from marl_server.tables.budgets import Reservation

_RESPONSE_BYTES = parts.PART_BYTES // 2  # Larger is slower: its copies fall out of the cache.
_ID_AND_PROBABILITY_BYTES = 16


class ReplayService(ReplayServiceServicer):
    def __init__(self, state: ServerState, access: AccessInterceptor) -> None:
        self._tables, self._access, self._limits = state.tables, access, state.limits

    async def CreateTable(
        self, request: pb.CreateTableRequest, context: Context
    ) -> pb.CreateTableResponse:
        table = await self._tables.create(
            request.name, request.capacity, request.priority_exponent, request.writer
        )
        return pb.CreateTableResponse(table=_encode_table(request.name, table.buffer))

    async def GetTable(self, request: pb.GetTableRequest, context: Context) -> pb.GetTableResponse:
        self._access.admit_to_table(context, request.name)
        table = self._tables.get(request.name)
        return pb.GetTableResponse(table=_encode_table(request.name, table.buffer))

    async def ListTables(
        self, request: pb.ListTablesRequest, context: Context
    ) -> pb.ListTablesResponse:
        tables = self._tables.list()
        return pb.ListTablesResponse(tables=map(_encode_table, tables, tables.values()))

    async def DeleteTable(
        self, request: pb.DeleteTableRequest, context: Context
    ) -> pb.DeleteTableResponse:
        await self._tables.delete(request.name)
        return pb.DeleteTableResponse()

    async def Remember(
        self, request_iterator: AsyncIterator[pb.RememberRequest], context: Context
    ) -> pb.RememberResponse:
        held: list[memoryview] = []
        with Reservation(self._tables.transit, "these rows") as reservation:

            def admit(size: int) -> None:
                self._limits.require_message(size)
                reservation.resize(size)

            request = await _only_request(request_iterator, admit, held)
            self._access.admit_to_table(context, request.name)
            name, columns = request.name, decode_tensors(request.columns)
            table = await self._tables.remember(name, columns, request.writer, request.sequence)
        return pb.RememberResponse(table=_encode_table(name, table.buffer))

    async def Sample(self, request: pb.SampleRequest, context: Context) -> AsyncIterator[Any]:
        rng = np.random.default_rng(request.seed if request.HasField("seed") else None)
        left, batch_size = request.count or 1, request.batch_size
        while left:
            # Checked and looked up each time, since the table may be deleted or replaced.
            self._access.admit_to_table(context, request.name)
            table = self._tables.get(request.name)
            count = min(left, _batches_per_response(table.buffer, batch_size, self._limits))
            response, rows = pb.SampleResponse(), count * batch_size
            if (size := table.buffer.drawn_bytes(rows)) <= _RESPONSE_BYTES:
                write_lessons(response, await table.sample(rows, rng), count)
                yield response
            else:
                held: list[memoryview] = []
                with Reservation(self._tables.transit, "this batch") as reservation:
                    reservation.resize(size)
                    write_lessons(response, await table.sample(rows, rng), count, held)
                    for part in parts.serialise(response):
                        yield part
                    held.clear()
            left -= count

    async def UpdatePriorities(
        self, request: pb.UpdatePrioritiesRequest, context: Context
    ) -> pb.UpdatePrioritiesResponse:
        self._access.admit_to_table(context, request.name)
        ids, values = map(decode_tensor, (request.priorities.ids, request.priorities.values))
        await self._tables.get(request.name).update_priorities(ids, values)
        return pb.UpdatePrioritiesResponse()


async def _only_request(
    messages: AsyncIterator[pb.RememberRequest],
    check: Callable[[int], None],
    held: list[memoryview],
) -> pb.RememberRequest:
    """Reads to the end of the stream, so that a second request is refused and not lost."""
    joiner = parts.Joiner[pb.RememberRequest](check)
    request = None
    async for message in messages:
        if request is not None:
            raise InputError("Remember takes one request in a call")
        request = joiner.add(message, held)
    if request is None:
        raise InputError("Remember's stream ended before its request was complete")
    return request


def _batches_per_response(table: ReplayBuffer, batch_size: int, limits: Limits) -> int:
    if not batch_size:
        raise InputError("batch_size must be at least 1")
    size = table.drawn_bytes(batch_size)
    limits.require(
        "lesson_bytes", size, f"a batch of {batch_size} rows is {size / 2**20:,.0f} MiB,"
    )
    return max(1, _RESPONSE_BYTES // (batch_size * (table.row_bytes + _ID_AND_PROBABILITY_BYTES)))


def _encode_table(name: str, table: ReplayBuffer) -> pb.Table:
    return pb.Table(
        name=name,
        capacity=table.capacity,
        priority_exponent=table.priority_exponent,
        rows=len(table),
        inserted=table.inserted,
    )
