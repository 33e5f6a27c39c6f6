"""Replay buffers on the server, for transitions that you add and sample yourself."""

import itertools
import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marl.batch import Array
from marl.errors import InputError, LimitError, NotFoundError
from marl.replay.buffer import check_priorities
from marl.v1 import replay_pb2 as pb
from marl.v1.replay_pb2_grpc import ReplayServiceStub
from marl.wire import parts
from marl.wire.tensors import decode_tensor, decode_tensors, write_tensor
from marl_client.connection import Connection

_WRITE_BYTES = 1 << 30
_SLOWEST_BYTES_PER_SECOND = 1e6
_PRIORITIES_PER_CALL = 250_000
# What `batches` asks for in each of its two open calls. It bounds how old a batch can be.
_AHEAD_BATCHES = 64
_AHEAD_BYTES = 4 << 20


class Sample(dict[str, Array]):
    """A batch from a table: writable arrays, by column."""

    ids: Array
    """int64. Each row's insertion number, by which `Table.update_priorities` names it."""
    probabilities: Array | None
    """Each row's sampling probability; None if sampling is uniform."""

    def __init__(
        self, columns: Mapping[str, Array], ids: Array, probabilities: Array | None
    ) -> None:
        super().__init__(columns)
        self.ids, self.probabilities = ids, probabilities


class Table:
    """A handle on a replay buffer on the server. Threads may share it."""

    name: str
    capacity: int
    priority_exponent: float

    def __init__(self, connection: Connection, table: pb.Table) -> None:
        self.name = table.name
        self.capacity = table.capacity
        self.priority_exponent = table.priority_exponent
        self._connection = connection
        self._stub = ReplayServiceStub(connection.channel)
        self._writer = secrets.token_hex(16)
        self._sequence = 0
        self._writing = threading.Lock()

    def __repr__(self) -> str:
        return f"Table({self.name!r}, capacity={self.capacity})"

    def __len__(self) -> int:
        """The rows that the table holds now."""
        return _get(self._connection, self.name).rows

    def remember(self, columns: Mapping[str, ArrayLike]) -> None:
        """Add rows, all or none. The first call fixes the columns' names, dtypes and row shapes."""
        request = pb.RememberRequest(name=self.name, writer=self._writer)
        arrays = {name: _as_array(f"column {name!r}", values) for name, values in columns.items()}
        if (size := sum(array.nbytes for array in arrays.values())) > _WRITE_BYTES:
            raise LimitError(f"{size:,} bytes of rows are over 1 GiB: add them in several calls")
        for name, array in arrays.items():
            if not isinstance(name, str):
                raise InputError(f"a column's name is a string, unlike {name!r}")
            write_tensor(request.columns[name], array)
        timeout = self._connection.timeout + size / _SLOWEST_BYTES_PER_SECOND
        with self._writing:
            self._sequence += 1
            request.sequence = self._sequence
            messages = list(parts.split(request))
            # The rows may have arrived already: the server knows by the sequence.
            self._connection.retry(lambda: self._stub.Remember(iter(messages), timeout=timeout))

    def sample(self, batch_size: int, *, seed: int | None = None) -> Sample:
        """One batch, drawn with replacement from what the table holds now."""
        request, timeout = self._request(batch_size, 1, seed), self._connection.timeout
        (response,) = self._connection.retry(
            lambda: list(_joined(self._stub.Sample(request, timeout=timeout)))
        )
        return next(_decode_samples(response))

    def batches(self, batch_size: int, *, seed: int | None = None) -> Generator[Sample, None, None]:
        """Batches without end, several times faster than `sample`: up to 128 are drawn ahead."""
        first = self.sample(batch_size, seed=seed)
        size = first.ids.nbytes + sum(array.nbytes for array in first.values())
        count = max(1, min(_AHEAD_BATCHES, _AHEAD_BYTES // size))
        seeds = np.random.default_rng(seed)

        def ask() -> _Prefetch:
            return _Prefetch(
                self._stub, self._request(batch_size, count, int(seeds.integers(2**63)))
            )

        draws = deque([ask()])
        try:
            yield first
            while True:
                draws.append(ask())  # The server draws these while we read the ones before.
                while samples := self._connection.retry(draws[0].read):
                    yield from samples
                draws.popleft()
        finally:
            for draw in draws:
                draw.cancel()

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of the rows with these `Sample.ids`. Evicted rows are ignored."""
        ids, priorities = _as_array("ids", ids), _as_array("priorities", priorities)
        check_priorities(ids, priorities)
        for start in range(0, len(ids), _PRIORITIES_PER_CALL):
            some = slice(start, start + _PRIORITIES_PER_CALL)
            request = pb.UpdatePrioritiesRequest(name=self.name)
            write_tensor(request.priorities.ids, ids[some])
            write_tensor(request.priorities.values, priorities[some])
            self._connection.ask(self._stub.UpdatePriorities, request)

    def delete(self) -> None:
        """Free the table, for every client."""
        request, tries = pb.DeleteTableRequest(name=self.name), itertools.count()

        def attempt() -> None:
            # When a call is repeated, the table may be gone because the first arrived after all.
            with (
                suppress(NotFoundError) if next(tries) else nullcontext(),
                self._connection.errors(),
            ):
                self._stub.DeleteTable(request, timeout=self._connection.timeout)

        self._connection.retry(attempt)

    def _request(self, batch_size: int, count: int, seed: int | None) -> pb.SampleRequest:
        batch_size = _integer("batch_size", batch_size, least=1, bits=32)
        request = pb.SampleRequest(name=self.name, batch_size=batch_size, count=count)
        if seed is not None:
            request.seed = _integer("seed", seed, least=0, bits=64)
        return request


class _Prefetch:
    """Batches that are requested now and read later, and so have no deadline."""

    def __init__(self, stub: ReplayServiceStub, request: pb.SampleRequest) -> None:
        self._ask = partial(stub.Sample, request)
        self._taken, self._broken = 0, False
        self._start()

    def read(self) -> list[Sample]:
        """The next batches, or none at the end. After a read that failed, it asks again."""
        if self._broken:
            self._start()
        self._broken = True
        response = next(self._responses, None)
        self._taken, self._broken = self._taken + 1, False
        return list(_decode_samples(response)) if response else []

    def _start(self) -> None:
        self._call: Any = self._ask()
        self._responses = itertools.islice(_joined(self._call), self._taken, None)

    def cancel(self) -> None:
        self._call.cancel()


def create_table(
    connection: Connection, name: str, capacity: int, priority_exponent: float = 0.0
) -> Table:
    request = pb.CreateTableRequest(
        name=name,
        capacity=_integer("capacity", capacity, least=1, bits=63),
        priority_exponent=priority_exponent,
        writer=secrets.token_hex(16),
    )
    stub = ReplayServiceStub(connection.channel)
    return Table(connection, connection.ask(stub.CreateTable, request).table)


def open_table(connection: Connection, name: str) -> Table:
    return Table(connection, _get(connection, name))


def _get(connection: Connection, name: str) -> pb.Table:
    stub, request = ReplayServiceStub(connection.channel), pb.GetTableRequest(name=name)
    return connection.ask(stub.GetTable, request).table


def _joined(call: Iterable[pb.SampleResponse]) -> Iterator[pb.SampleResponse]:
    return filter(None, map(parts.Joiner[pb.SampleResponse]().add, call))


def _decode_samples(response: pb.SampleResponse) -> Iterator[Sample]:
    columns, ids = decode_tensors(response.columns), decode_tensor(response.ids)
    chances = decode_tensor(response.probabilities) if response.HasField("probabilities") else None
    size = len(ids) // response.count
    for start in range(0, len(ids), size):
        rows = slice(start, start + size)
        batch = {name: column[rows] for name, column in columns.items()}
        yield Sample(batch, ids[rows], None if chances is None else chances[rows])


def _as_array(what: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{what} has rows of unequal shapes") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold numbers or booleans, not {array.dtype}")
    return array


def _integer(name: str, value: object, *, least: int, bits: int) -> int:
    if not isinstance(value, int | np.integer) or not least <= int(value) < 2**bits:
        raise InputError(f"{name} must be an integer from {least} to 2**{bits} - 1, not {value!r}")
    return int(value)
