"""Tables of one's own over real sockets, and the rules by which the server keeps them."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import marl_client
import marl_server
from marl.errors import InputError, LimitError, NotFoundError, OutOfOrderError, TakenError
from marl.replay.buffer import ReplayBuffer
from marl.v1 import replay_pb2 as pb
from marl.v1.replay_pb2_grpc import ReplayServiceStub
from marl.v1.tensor_pb2 import Part
from marl.wire.tensors import encode_tensor
from marl_server.limits import Limits
from marl_server.tables.registry import WRITERS, TableRegistry
from marl_server.tables.table import Table
from tests.client.test_rejoining import Student, relay


@pytest.fixture(scope="module")
def server():
    with marl_server.serve() as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with marl_client.connect(server.address) as client:
        yield client


@pytest.fixture
def table(client):
    table = client.create_table("memory", capacity=100)
    yield table
    table.delete()


@pytest.fixture
def stub(table):
    """The service, as a client in another language sees it."""
    return ReplayServiceStub(table._connection.channel)


def numbered(start, stop):
    numbers = np.arange(start, stop)
    return {"number": numbers, "half": np.float32(numbers[:, None] / [2, -2])}


def test_one_client_samples_the_latest_rows_that_another_remembered(server, table):
    table.remember(numbered(0, 130))
    with marl_client.connect(server.address) as other:
        opened = other.table("memory")
        batch = opened.sample(5_000)
        assert (len(opened), opened.capacity, batch.probabilities) == (100, 100, None)
    assert set(batch.ids) == set(range(30, 130))
    for name, column in numbered(0, 130).items():
        np.testing.assert_array_equal(batch[name], column[batch.ids], strict=True)
        assert batch[name].flags.writeable


def test_sample_is_fresh_and_batches_are_at_most_128_behind(table):
    table.remember(numbered(0, 100))
    batches = table.batches(8)
    for start in 100, 200, 300:
        next(batches)
        table.remember(numbered(start, start + 100))
        assert table.sample(8).ids.min() >= start
        assert next(itertools.islice(batches, 128, None)).ids.min() >= start
    batches.close()


def test_batches_differ_and_a_seed_repeats_them(table):
    def drawn(seed):
        return [tuple(b["number"]) for b in itertools.islice(table.batches(8, seed=seed), 100)]

    table.remember(numbered(0, 100))
    assert drawn(0) == drawn(0)
    assert len({*drawn(0), *drawn(1), *drawn(None), *drawn(None)}) == 400
    assert {len(batch) for batch in drawn(0)} == {8}


def test_rows_and_batches_may_be_larger_than_a_grpc_message(client):
    frames = np.random.default_rng(0).integers(256, size=(2, 5 << 20), dtype=np.uint8)
    table = client.create_table("frames", capacity=2)
    table.remember({"frame": frames})
    for batch in itertools.islice(table.batches(2), 3):
        assert np.array_equal(batch["frame"], frames[batch.ids])


def test_priorities_of_any_number_steer_the_draws(client):
    table = client.create_table("prioritised", capacity=400_000, priority_exponent=0.5)
    table.remember({"x": np.zeros(400_000, bool)})
    table.update_priorities(np.arange(400_000), np.zeros(400_000))
    table.update_priorities([7, 399_999], [1, 9])
    with pytest.raises(InputError, match="not nan"):
        table.update_priorities([7, 8], [100, np.nan])
    batch = table.sample(200)
    assert dict(zip(batch.ids, batch.probabilities, strict=True)) == {7: 0.25, 399_999: 0.75}


def test_threads_that_share_a_handle_lose_no_rows(table):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(table.remember, (numbered(n, n + 1) for n in range(60))))
    assert set(table.sample(5_000)["number"]) == set(range(60))


def test_through_random_cuts_each_row_is_stored_once_and_the_batches_are_the_same(server, client):
    def drawn(table):
        return [b.ids.tolist() for b in itertools.islice(table.batches(2, seed=0), 1500)]

    allowances = np.random.default_rng(0).integers(300, 9_000, 5_000).tolist()
    with relay(server.address, allowances) as (address, cuts), marl_client.connect(address) as far:
        table = far.create_table("cut", capacity=10_000, priority_exponent=1.0)
        for start in range(0, 3_000, 10):
            table.remember(numbered(start, start + 10))
            table.update_priorities([start], [2])
        while_writing = len(cuts)
        assert drawn(table) == drawn(client.table("cut"))
        assert len(cuts) - 10 > while_writing > 30
        batch = client.table("cut").sample(50_000)
        assert (len(table), batch.ids.tolist()) == (3_000, batch["number"].tolist())
        table.delete()
        for _ in range(100):  # Some lose only their answer.
            far.create_table("cut", capacity=1).delete()


def test_the_limit_bounds_all_tables_together_the_teams_included():
    def fill(name, rows):
        client.create_table(name, rows).remember({"x": np.zeros((0, 1000), np.uint8)})

    def train(name):
        client.create_match("CartPole-v1", name=name, steps=2)
        client.play(Student, name)

    limits = {"table_bytes": 100_000}
    with marl_server.serve(limits=limits) as server, marl_client.connect(server.address) as client:
        fill("first", 90)
        with pytest.raises(LimitError, match=r"other tables.*table_bytes.*of 10 would fit"):
            fill("second", 11)
        with pytest.raises(LimitError, match="table_bytes"):
            train("refused")
        client.table("first").delete()
        train("duo")
        with pytest.raises(LimitError, match="other tables"):
            fill("third", 90)
        client.delete_match("duo")
        fill("fourth", 100)


def test_bad_input_is_refused_and_the_table_carries_on(client, table):
    with pytest.raises(OutOfOrderError, match="empty"):
        table.sample(1)
    table.remember(numbered(0, 3))
    for call, error, reason in [
        (lambda: table.remember({"number": [1]}), InputError, "has the columns"),
        (lambda: table.remember({"number": [[1], [2, 3]]}), InputError, "unequal shapes"),
        (lambda: table.remember({"number": ["one"]}), InputError, "numbers or booleans"),
        (lambda: table.sample(0), InputError, "batch_size must be"),
        (lambda: table.sample(1, seed=-1), InputError, "seed must be"),
        (lambda: table.sample(2**31), LimitError, "lesson_bytes"),
        (lambda: client.table("memroy"), NotFoundError, "Did you mean 'memory'"),
        (lambda: client.create_table("memory", capacity=1), TakenError, "already exists"),
        (lambda: client.create_table("a/b", capacity=1), InputError, "letters, digits"),
        (lambda: client.create_table("b", capacity=1e6), InputError, "must be an integer"),
        (lambda: client.create_table("c", 10**15).remember({"x": [1]}), LimitError, "would fit"),
    ]:
        with pytest.raises(error, match=reason):
            call()
    assert set(table.sample(100).ids) == {0, 1, 2}


def test_deleting_a_table_ends_its_batches(client):
    table = client.create_table("brief", capacity=1)
    table.remember({"x": [1]})
    batches = table.batches(1)
    next(batches)
    table.delete()
    with pytest.raises(NotFoundError, match="no table 'brief'"):
        list(itertools.islice(batches, 200))


def test_stream_packs_exactly_the_batches_asked_for(table, stub):
    table.remember(numbered(0, 3))
    responses = list(stub.Sample(pb.SampleRequest(name="memory", batch_size=256, count=300)))
    assert 1 < len(responses) < 20
    assert sum(response.count for response in responses) == 300
    assert all(response.ids.shape == [response.count * 256] for response in responses)


def test_stalled_reader_holds_up_nobody_and_is_not_drawn_for_without_end(table, stub):
    table.remember(numbered(0, 100))
    stalled = stub.Sample(pb.SampleRequest(name="memory", batch_size=256, count=2**60))
    next(stalled)
    for _ in range(200):  # Each is a chance for the server to draw another response.
        assert len(table) == 100
    table.remember(numbered(100, 200))
    firsts = (np.frombuffer(response.ids.data, "<i8")[0] for response in stalled)
    assert any(first >= 100 for first in itertools.islice(firsts, 100))
    stalled.cancel()


def test_remember_takes_exactly_one_whole_request(table, stub):
    whole = pb.RememberRequest(name="memory", columns={"x": encode_tensor(np.zeros(1))})
    cut = pb.RememberRequest(part=Part(data=whole.SerializeToString()))
    for requests in [], [cut], [whole, whole]:
        with pytest.raises(grpc.RpcError) as caught:
            stub.Remember(iter(requests))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    stub.Remember(iter([whole]))
    listed = stub.ListTables(pb.ListTablesRequest()).tables
    assert pb.Table(name="memory", capacity=100, rows=1, inserted=1) in listed


def test_a_teams_table_is_the_matchs_to_remove():
    tables, teams = TableRegistry(Limits()), Table(ReplayBuffer(1))
    tables.publish("duo", {"agent_0": teams})
    with pytest.raises(OutOfOrderError, match="belongs to a match"):
        asyncio.run(tables.delete("duo/agent_0"))
    assert tables.get("duo/agent_0") is teams
    tables.publish("duo", {})
    assert tables.list() == {}


def test_only_the_longest_silent_writer_is_forgotten():
    tables = TableRegistry(Limits())
    table = asyncio.run(tables.create("memory", capacity=1)).buffer

    def is_added(writer, sequence):
        before = table.inserted
        asyncio.run(tables.remember("memory", {"x": np.zeros(1)}, writer, sequence))
        return table.inserted > before

    assert all(is_added(str(writer), 5) for writer in range(WRITERS))
    assert not is_added("0", 5)
    assert is_added("newcomer", 0)
    assert not is_added("0", 4)
    assert is_added("1", 5)
    assert [is_added("", 0), is_added("", 0)] == [True, True]
