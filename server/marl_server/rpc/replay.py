"""`ReplayService`: see replay.proto."""

from collections.abc import AsyncIterator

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
        return pb.CreateTableResponse(table=_encode_table(request.name, table))

    async def GetTable(self, request: pb.GetTableRequest, context: Context) -> pb.GetTableResponse:
        self._access.admit_to_table(context, request.name)
        table = self._tables.get(request.name)
        return pb.GetTableResponse(table=_encode_table(request.name, table))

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
        request = await _only_request(request_iterator, self._limits)
        self._access.admit_to_table(context, request.name)
        name, columns = request.name, decode_tensors(request.columns)
        self._tables.remember(name, columns, request.writer, request.sequence)
        return pb.RememberResponse(table=_encode_table(name, self._tables.get(name)))

    async def Sample(
        self, request: pb.SampleRequest, context: Context
    ) -> AsyncIterator[pb.SampleResponse]:
        rng = np.random.default_rng(request.seed if request.HasField("seed") else None)
        left = request.count or 1
        while left:
            # Checked and looked up each time, since the table may be deleted or replaced.
            self._access.admit_to_table(context, request.name)
            table = self._tables.get(request.name)
            count = min(left, _batches_per_response(table, request.batch_size, self._limits))
            response = pb.SampleResponse()
            write_lessons(response, table.sample(count * request.batch_size, rng), count)
            # Batches that share a response are small, and `split` would serialise them to find out.
            for message in parts.split(response) if count == 1 else [response]:
                yield message
            left -= count

    async def UpdatePriorities(
        self, request: pb.UpdatePrioritiesRequest, context: Context
    ) -> pb.UpdatePrioritiesResponse:
        self._access.admit_to_table(context, request.name)
        ids, values = map(decode_tensor, (request.priorities.ids, request.priorities.values))
        self._tables.get(request.name).update_priorities(ids, values)
        return pb.UpdatePrioritiesResponse()


async def _only_request(
    messages: AsyncIterator[pb.RememberRequest], limits: Limits
) -> pb.RememberRequest:
    """Reads to the end of the stream, so that a second request is refused and not lost."""
    joiner = parts.Joiner[pb.RememberRequest](limits.require_message)
    request = None
    async for message in messages:
        if request is not None:
            raise InputError("Remember takes one request in a call")
        request = joiner.add(message)
    if request is None:
        raise InputError("Remember's stream ended before its request was complete")
    return request


def _batches_per_response(table: ReplayBuffer, batch_size: int, limits: Limits) -> int:
    if not batch_size:
        raise InputError("batch_size must be at least 1")
    size = batch_size * (table.row_bytes + _ID_AND_PROBABILITY_BYTES)
    limits.require(
        "lesson_bytes", size, f"a batch of {batch_size} rows is {size / 2**20:,.0f} MiB,"
    )
    return max(1, _RESPONSE_BYTES // size)


def _encode_table(name: str, table: ReplayBuffer) -> pb.Table:
    return pb.Table(
        name=name,
        capacity=table.capacity,
        priority_exponent=table.priority_exponent,
        rows=len(table),
        inserted=table.inserted,
    )
