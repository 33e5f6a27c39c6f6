import io
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from marl.errors import InputError, LimitError, OutOfOrderError
from marl.replay import samplers, storage
from marl.replay.buffer import ReplayBuffer
from tests.e2e.commands import wait_until
from tests.marl.examples import assert_same

either_sampler = pytest.mark.parametrize("exponent", [0.0, 0.6], ids=["uniform", "prioritised"])


def numbered(start, stop):
    """Rows whose every column says which row it is."""
    numbers = np.arange(start, stop)
    return {
        "frame": np.tile(numbers[:, None, None], (1, 2, 3)).astype(np.uint8),
        "number": numbers.astype(np.int32),
        "odd": numbers % 2 == 1,
        "word": np.array([f"é{n}" for n in numbers], "U5"),
    }


def draw(table, count=300, seed=0):
    return table.sample(count, np.random.default_rng(seed))


@either_sampler
@settings(deadline=None, max_examples=50)
@given(capacity=st.integers(1, 9), sizes=st.lists(st.integers(0, 25), min_size=1, max_size=6))
def test_table_holds_exactly_the_latest_rows(exponent, capacity, sizes):
    table, total = ReplayBuffer(capacity, exponent), 0
    for size in [*sizes, 1]:
        table.add(numbered(total, total + size))
        total += size
    sample = draw(table)
    assert (table.inserted, len(table)) == (total, min(total, capacity))
    assert set(sample.ids) == set(range(total - len(table), total))
    assert sample.ids.dtype == np.int64
    assert_same(sample.columns, {k: v[sample.ids] for k, v in numbered(0, total).items()})


def test_table_shares_no_memory_with_its_callers():
    table, rows = ReplayBuffer(4), {"x": np.ones((2, 3))}
    table.add(rows)
    rows["x"][:] = 2
    draw(table).columns["x"][:] = 3
    assert (draw(table).columns["x"] == 1).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"more": np.zeros(2)}, r"has the columns \['frame', 'number', 'odd', 'word'\], not"),
        ({"frame": np.zeros((2, 1, 3), np.uint8)}, r"'frame' has rows of shape \(2, 3\)"),
        ({"number": np.zeros(2, np.int64)}, "'number' is int32, which cannot hold int64"),
        ({"odd": np.zeros(2, np.float32)}, "'odd' is bool, which cannot hold float32"),
        ({"word": np.array(["a", "too long"])}, "'word' is <U5, which cannot hold"),
        ({"word": np.zeros(2, bool)}, "'word' is <U5, which cannot hold bool"),
        ({"odd": np.zeros(3, bool)}, "unequal numbers of rows"),
        ({"odd": np.array(True)}, "'odd' is a scalar"),
    ],
)
def test_rows_that_do_not_fit_change_nothing(change, reason):
    table = ReplayBuffer(3)
    table.add(numbered(0, 3))
    before = table.to_bytes()
    with pytest.raises(InputError, match=reason):
        table.add(numbered(3, 5) | change)
    assert table.to_bytes() == before


def test_rows_are_cast_where_nothing_is_lost():
    table = ReplayBuffer(1)
    table.add({"x": np.zeros(0, ">f8"), "word": np.zeros(0, "U2")})
    table.add({"x": np.float32([1.5]), "word": np.array(["hi"], "U9")})
    assert_same(draw(table, 1).columns, {"word": np.array(["hi"]), "x": np.array([1.5])})


@pytest.mark.parametrize("rows", [{}, {"x": np.array([None])}, {"x": np.array([1j])}])
def test_refused_first_rows_fix_no_columns(rows):
    table = ReplayBuffer(2)
    with pytest.raises(InputError):
        table.add(rows)
    table.add({"y": np.zeros(1)})
    assert list(draw(table).columns) == ["y"]


@pytest.mark.parametrize("arguments", [(0,), (2**63,), (1, -1.0), (1, np.nan), (1, np.inf)])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(InputError, match="must be"):
        ReplayBuffer(*arguments)


def test_empty_table_cannot_be_sampled():
    with pytest.raises(OutOfOrderError, match="empty"):
        draw(ReplayBuffer(3))


@pytest.mark.parametrize(("exponent", "row_bytes"), [(0.0, 100), (1.0, 105)])
def test_declaring_columns_asks_for_the_memory_and_so_does_restoring(exponent, row_bytes):
    asked = []
    table = ReplayBuffer(30, exponent, lambda *size: asked.append(size))
    table.add({"x": np.zeros((0, 25), np.float32)})
    ReplayBuffer.from_bytes(table.to_bytes(), lambda *size: asked.append(size))
    assert (asked, table.full_bytes) == ([(30, row_bytes)] * 2, 30 * row_bytes)


def test_table_larger_than_any_memory_is_refused_without_a_limit_too():
    with pytest.raises(LimitError, match="Lower the capacity"):
        ReplayBuffer(2**62).add({"x": np.zeros(0)})


@either_sampler
def test_full_table_takes_little_more_than_its_raw_bytes(exponent):
    rows = {"x": np.ones((100_000, 8), np.float32)}
    tracemalloc.start()
    table = ReplayBuffer(100_000, exponent)
    table.add(rows)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows["x"].nbytes <= taken <= 1.2 * rows["x"].nbytes


@either_sampler
def test_memory_is_taken_only_as_the_table_fills(exponent):
    before = psutil.Process().memory_info().rss
    table = ReplayBuffer(30_000_000, exponent)
    table.add({"x": np.ones((10, 2))})
    draw(table)
    assert psutil.Process().memory_info().rss - before < 30e6


@either_sampler
@pytest.mark.parametrize("rows", [0, 5, 7, 23])
def test_restored_table_carries_on_as_the_original_does(exponent, rows):
    table = ReplayBuffer(7, exponent)
    table.add(numbered(0, rows))
    table.update_priorities(np.arange(rows), np.linspace(9, 0.1, rows))
    restored = ReplayBuffer.from_bytes(table.to_bytes())
    assert restored.to_bytes() == table.to_bytes()
    for each in table, restored:
        each.add(numbered(rows, rows + 2))
    assert_same(tuple(draw(restored)), tuple(draw(table)))


def test_table_without_columns_is_restored_without_them():
    restored = ReplayBuffer.from_bytes(ReplayBuffer(7, 0.5).to_bytes())
    restored.add({"x": np.zeros(1)})
    assert (restored.capacity, restored.priority_exponent, len(restored)) == (7, 0.5, 1)


def test_saved_table_is_safetensors_of_the_filled_rows():
    table = ReplayBuffer(1_000_000)
    table.add(numbered(0, 3))
    assert safetensors.numpy.load(table.to_bytes())["columns/number"].tolist() == [0, 1, 2]


def test_order_of_columns_does_not_change_the_saved_bytes():
    one, other = ReplayBuffer(3), ReplayBuffer(3)
    one.add(numbered(0, 2))
    other.add(dict(reversed(numbered(0, 2).items())))
    assert one.to_bytes() == other.to_bytes()


def test_any_cut_or_flipped_bit_in_a_saved_table_is_noticed():
    table = ReplayBuffer(4, 1.0)
    table.add(numbered(0, 6))
    data = table.to_bytes()
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(InputError):
                ReplayBuffer.from_bytes(damaged)


def test_safetensors_that_are_not_a_table_are_refused():
    with pytest.raises(InputError, match="damaged"):
        ReplayBuffer.from_bytes(safetensors.numpy.save({"weight": np.zeros(2)}))


def test_table_of_a_later_format_is_refused():
    data = storage.BufferSnapshot({"version": 3}, {}).to_bytes()
    with pytest.raises(InputError, match="saved in format 3"):
        ReplayBuffer.from_bytes(data)


@either_sampler
@pytest.mark.parametrize("rows", [40, 130])
def test_table_is_saved_as_it_stood_whatever_is_added_meanwhile(monkeypatch, exponent, rows):
    class Busy(io.BytesIO):
        def write(self, data):
            table.add(numbered(table.inserted, table.inserted + 7))
            table.update_priorities(np.arange(table.inserted), np.ones(table.inserted) * 3)
            return super().write(data)

    monkeypatch.setattr(storage, "_PIECE_BYTES", 20)  # So that rows lie across pieces.
    table = ReplayBuffer(100, exponent)
    table.add(numbered(0, rows))
    before = table.to_bytes()
    with table.snapshot({"mine": 1}) as pending:
        pending.write(file := Busy())
    assert table.inserted > rows + 100
    assert ReplayBuffer.from_bytes(file.getvalue()).to_bytes() == before
    assert storage.read_header(file.getvalue())["notes"] == {"mine": 1}


def test_table_may_get_its_first_rows_while_it_is_being_saved():
    table = ReplayBuffer(100)
    with table.snapshot() as pending:
        table.add(numbered(0, 3))
        assert pending.to_bytes() == ReplayBuffer(100).to_bytes()
    assert len(table) == 3


def test_safetensors_and_the_table_read_each_others_files_in_every_dtype():
    columns = {code: np.arange(6).reshape(3, 2).astype(code) for code in "?bhiqBHIQefd"}
    table = ReplayBuffer(3)
    table.add(columns)
    tensors = safetensors.numpy.load(data := table.to_bytes())
    for code, column in columns.items():
        np.testing.assert_array_equal(tensors[f"columns/{code}"], column, strict=True)
    theirs = safetensors.numpy.save(tensors, {"table": json.dumps(storage.read_header(data))})
    assert ReplayBuffer.from_bytes(theirs).to_bytes() == data


def test_cutting_work_into_chunks_changes_no_draw(monkeypatch):
    def drawn():
        table = ReplayBuffer(70_000, 0.6)
        table.add({"x": np.arange(100_000)})
        ids = np.random.default_rng(1).integers(100_000, size=5000)
        table.update_priorities(ids, np.linspace(0, 9, 5000))
        return tuple(draw(ReplayBuffer.from_bytes(table.to_bytes()), 3000))

    monkeypatch.setattr(samplers, "CHUNK_ROWS", 10**9)
    whole = drawn()
    monkeypatch.setattr(samplers, "CHUNK_ROWS", 700)
    assert_same(drawn(), whole)


def test_a_writer_that_outruns_a_save_waits_for_it(monkeypatch):
    monkeypatch.setattr(storage, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(storage, "_LEAST_COPIED_BYTES", 0)
    table = ReplayBuffer(1000)
    table.add({"x": np.zeros((1000, 100), np.uint8)})
    before, copies = table.to_bytes(), []

    class Watching(io.BytesIO):
        def write(self, data):
            copies.append(len(pending._copies))
            return super().write(data)

    with ThreadPoolExecutor() as pool, table.snapshot() as pending:
        adding = pool.submit(table.add, {"x": np.ones((1000, 100), np.uint8)})
        wait_until(lambda: len(pending._copies) == 5)
        assert not adding.done()
        pending.write(file := Watching())
    assert (file.getvalue(), table.inserted) == (before, 2000)
    assert max(copies) <= 5


def test_a_save_that_fails_lets_a_waiting_writer_go_on(monkeypatch):
    monkeypatch.setattr(storage, "_LEAST_COPIED_BYTES", 0)
    table, rows = ReplayBuffer(4), {"x": np.zeros((4, 1 << 20), np.uint8)}
    table.add(rows)
    with ThreadPoolExecutor() as pool, table.snapshot() as pending:
        pool.submit(table.add, rows)
        wait_until(lambda: pending._copies)
    assert table.inserted == 8
