"""Large batches, lessons and snapshots arrive whole, hold up nobody else, and are counted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import marl_client
from marl.agent import LessonRequest, RandomAgent, Report
from marl.errors import LimitError
from marl.replay.buffer import ReplayBuffer
from marl.v1.replay_pb2 import SampleRequest
from marl.v1.replay_pb2_grpc import ReplayServiceStub
from tests.e2e.commands import wait_until
from tests.marl.examples import assert_same
from tests.server.rpc.calls import TOKEN

ROW = 100_000
STATE = {"weights": bytes(range(251)) * 20_000, "small": b"abc"}


@pytest.fixture(scope="module")
def limits():
    return {"lesson_bytes": "60MB", "transit_bytes": "100MB"}


@pytest.fixture
def client(server, matches):
    with marl_client.connect(server.address, token=TOKEN) as client:
        yield client


@pytest.fixture
def table(client):
    table = client.create_table("t", capacity=100, priority_exponent=0.6)
    table.remember(rows(0))
    yield table
    table.delete()


def rows(value, count=100):
    return {name: np.full((count, ROW // 2), value, np.uint8) for name in "ab"}


@pytest.mark.parametrize("slow", ["sample", "add", "update_priorities"])
def test_a_match_is_played_while_a_neighbours_long_call_runs(client, table, monkeypatch, slow):
    def slowly(*arguments):
        begun.set()
        assert played.wait(60)
        return call(*arguments)

    calls = {
        "sample": lambda: table.sample(100),
        "add": lambda: table.remember(rows(1)),
        "update_priorities": lambda: table.update_priorities(np.arange(50_000), np.ones(50_000)),
    }
    call, begun, played = getattr(ReplayBuffer, slow), threading.Event(), threading.Event()
    monkeypatch.setattr(ReplayBuffer, slow, slowly)
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(calls[slow])
        assert begun.wait(60)
        client.create_match("CartPole-v1", name="m", steps=5)
        client.play(RandomAgent, "m")
        assert not calling.done()
        played.set()
        calling.result()


def test_a_large_batch_is_of_one_moment_whatever_is_added_meanwhile(table):
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [table.remember(rows(value)) for value in range(1, 20)])
        while not writing.done():
            batch = table.sample(100)
            (value,) = set(batch.ids // 100)
            assert all((column == value).all() for column in batch.values())
        writing.result()


def test_a_large_batch_is_the_one_that_the_buffer_itself_draws(client):
    own, table = (
        ReplayBuffer(300_000, 0.6),
        client.create_table("s", 300_000, priority_exponent=0.6),
    )
    columns = {"x": np.arange(400_000), "y": np.arange(400_000) % 3 == 0}
    own.add(columns)
    table.remember(columns)
    for each in own, table:
        each.update_priorities(columns["x"], columns["x"] % 5)
    batch = table.sample(200_000, seed=4)
    table.delete()
    expected = own.sample(200_000, np.random.default_rng(4))
    assert_same((dict(batch), batch.ids, batch.probabilities), expected[:3])


def test_ids_and_probabilities_count_towards_a_batch(client):
    table = client.create_table("s", 1, priority_exponent=1)
    table.remember({"x": [True]})
    with pytest.raises(LimitError, match="lesson_bytes"):
        table.sample(4_000_000)
    table.delete()


def test_batches_and_rows_in_transit_count_together_until_their_calls_end(
    server, connection, table
):
    stub, transit = ReplayServiceStub(connection.channel), server._state.tables.transit
    unread = [stub.Sample(SampleRequest(name="t", batch_size=480)) for _ in range(2)]
    wait_until(lambda: transit.taken == 2 * 480 * (ROW + 16))
    for call in (lambda: table.sample(100), lambda: table.remember(rows(1))):
        with pytest.raises(LimitError, match="other calls and matches, over the limit transit_"):
            call()
    assert not table.sample(1)["a"].any()
    for call in unread:
        call.cancel()
    wait_until(lambda: not transit.taken)
    assert len(table.sample(590).ids) == 590


def test_a_match_reserves_its_lessons_as_it_begins_and_until_it_ends(server, client, table):
    class Greedy(RandomAgent):
        lessons = LessonRequest(batch_size=1_000_000, warmup=0)

        def act(self, rows):
            with pytest.raises(LimitError, match="transit_bytes"):
                table.sample(590)
            return super().act(rows)

    client.create_match("Counter", name="m", steps=1)
    client.play(Greedy, "m")
    assert not server._state.tables.transit.taken


def test_large_lessons_priorities_and_states_survive_a_snapshot_and_a_restore(client, matches):
    class Heavy(RandomAgent):
        lessons = LessonRequest(batch_size=2, capacity=2, warmup=0, priority_exponent=1)

        def act(self, rows):
            return rows.observation

        def learn(self, lesson):
            seen.append(lesson.transitions.observation)
            return Report(priorities=np.ones(2))

        def save(self):
            return STATE

        def load(self, state):
            loaded.update(state)

    seen, loaded, files = [], {}, {}
    client.create_match("Wide", name="m", steps=2)
    client.play(Heavy, "m")
    for chunk in matches.snapshot("m"):
        files[chunk.path] = files.get(chunk.path, b"") + chunk.data
    matches.delete("m")
    client.play(Heavy, ticket=matches.restore(files, "m", steps=3).tickets[0])
    assert loaded == STATE
    assert len(seen) == 3 and (np.array(seen) == np.arange(5_000_000) % 251).all()
