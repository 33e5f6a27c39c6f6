"""Tables on the server, for experience of your own."""

import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marl.batch import Array
from marl.errors import InputError, LimitError
from marl.experience.table import check_priorities
from marl.v1 import replay_pb2 as pb
from marl.v1.replay_pb2_grpc import ReplayServiceStub
from marl.wire import parts
from marl.wire.tensors import decode_tensor, decode_tensors, write_tensor
from marl_client.connection import Connection, ConnectionLostError

_WRITE_BYTES = 1 << 30
_SLOWEST_BYTES_PER_SECOND = 1e6
_PRIORITIES_PER_CALL = 250_000
# What `batches` asks for in each of its two open calls. It bounds how old a batch can be.
_AHEAD_BATCHES = 64
_AHEAD_BYTES = 4 << 20


class Sample(dict[str, Array]):
    """A batch from a table: writable arrays, by column."""

    def __init__(
        self, columns: Mapping[str, Array], ids: Array, probabilities: Array | None
    ) -> None:
        super().__init__(columns)
        self.ids = ids
        """int64. Each row's insertion number, by which `Table.update_priorities` names it."""
        self.probabilities = probabilities
        """The chance that a draw had of taking each row; None if the table is uniform."""


class Table:
    """A handle on one of the server's tables. Threads may share it."""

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
            try:
                self._write(messages, timeout)
            except ConnectionLostError:  # The rows may have arrived: the server will know.
                self._write(messages, timeout)

    def sample(self, batch_size: int, *, seed: int | None = None) -> Sample:
        """One batch, drawn with replacement from what the table holds now."""
        (sample,) = self._read(self._ask(batch_size, 1, seed, self._connection.timeout))
        return sample

    def batches(self, batch_size: int, *, seed: int | None = None) -> Generator[Sample, None, None]:
        """Batches without end, many times faster than `sample`: up to 128 are drawn ahead."""
        first = self.sample(batch_size, seed=seed)
        size = first.ids.nbytes + sum(array.nbytes for array in first.values())
        count = max(1, min(_AHEAD_BATCHES, _AHEAD_BYTES // size))
        seeds = np.random.default_rng(seed)

        def ask() -> Any:  # With no deadline, since it waits for as long as the learner takes.
            return self._ask(batch_size, count, int(seeds.integers(2**63)), None)

        calls = deque([ask()])
        try:
            yield first
            while True:
                calls.append(ask())  # The server draws these while we read the ones before.
                yield from self._read(calls[0])
                calls.popleft()
        finally:
            for call in calls:
                call.cancel()

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of the rows with these `Sample.ids`. Evicted rows are ignored."""
        ids, priorities = _as_array("ids", ids), _as_array("priorities", priorities)
        check_priorities(ids, priorities)
        for start in range(0, len(ids), _PRIORITIES_PER_CALL):
            some = slice(start, start + _PRIORITIES_PER_CALL)
            request = pb.UpdatePrioritiesRequest(name=self.name)
            write_tensor(request.priorities.ids, ids[some])
            write_tensor(request.priorities.values, priorities[some])
            with self._connection.errors():
                self._stub.UpdatePriorities(request, timeout=self._connection.timeout)

    def delete(self) -> None:
        """Free the table, for every client."""
        request = pb.DeleteTableRequest(name=self.name)
        with self._connection.errors():
            self._stub.DeleteTable(request, timeout=self._connection.timeout)

    def _write(self, messages: list[pb.RememberRequest], timeout: float) -> None:
        with self._connection.errors():
            self._stub.Remember(iter(messages), timeout=timeout)

    def _ask(self, batch_size: int, count: int, seed: int | None, timeout: float | None) -> Any:
        """Start a call, which the server answers while we do other things."""
        batch_size = _integer("batch_size", batch_size, least=1, bits=32)
        request = pb.SampleRequest(name=self.name, batch_size=batch_size, count=count)
        if seed is not None:
            request.seed = _integer("seed", seed, least=0, bits=64)
        with self._connection.errors():
            return self._stub.Sample(request, timeout=timeout)

    def _read(self, call: Iterable[pb.SampleResponse]) -> Iterator[Sample]:
        joiner = parts.Joiner[pb.SampleResponse]()
        with self._connection.errors():
            for message in call:
                if (response := joiner.add(message)) is not None:
                    yield from _decode_samples(response)


def create_table(
    connection: Connection, name: str, capacity: int, priority_exponent: float = 0.0
) -> Table:
    request = pb.CreateTableRequest(
        name=name,
        capacity=_integer("capacity", capacity, least=1, bits=63),
        priority_exponent=priority_exponent,
    )
    stub = ReplayServiceStub(connection.channel)
    with connection.errors():
        return Table(connection, stub.CreateTable(request, timeout=connection.timeout).table)


def open_table(connection: Connection, name: str) -> Table:
    return Table(connection, _get(connection, name))


def _get(connection: Connection, name: str) -> pb.Table:
    stub = ReplayServiceStub(connection.channel)
    with connection.errors():
        return stub.GetTable(pb.GetTableRequest(name=name), timeout=connection.timeout).table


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
