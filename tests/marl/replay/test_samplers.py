import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marl.errors import InputError
from marl.replay.buffer import ReplayBuffer
from marl.replay.samplers import SumTree


def filled(rows, exponent, capacity=None):
    table = ReplayBuffer(capacity or rows, exponent)
    table.add({"x": np.zeros(rows)})
    return table


def prioritise(table, priorities):
    table.update_priorities(np.array(list(priorities)), np.array(list(priorities.values())))


def chances(table):
    """What the table says each row's chance is, having checked that it draws them that often."""
    sample = table.sample(20_000, np.random.default_rng(0))
    ids, first, counts = np.unique(sample.ids, return_index=True, return_counts=True)
    np.testing.assert_allclose(counts / 20_000, sample.probabilities[first], atol=0.015)
    return pytest.approx(dict(zip(ids.tolist(), sample.probabilities[first], strict=True)))


def test_uniform_table_draws_all_rows_equally_whatever_their_priorities():
    table = filled(4, 0.0, capacity=10)
    prioritise(table, {0: 100.0})
    sample = table.sample(20_000, np.random.default_rng(0))
    assert sample.probabilities is None
    np.testing.assert_allclose(np.bincount(sample.ids) / 20_000, [0.25] * 4, atol=0.015)


def test_rows_are_drawn_in_proportion_to_priority_to_the_exponent():
    table = filled(4, 0.5)
    prioritise(table, {0: 1.0, 1: 4.0, 2: 0.0, 3: 49.0})
    assert chances(table) == {0: 0.1, 1: 0.2, 3: 0.7}


def test_new_row_gets_the_highest_priority_so_far():
    table = filled(2, 1.0, capacity=3)
    prioritise(table, {0: 8.0})
    prioritise(table, {0: 1.0})
    table.add({"x": np.zeros(1)})
    assert chances(table) == {0: 0.1, 1: 0.1, 2: 0.8}


def test_priorities_of_evicted_and_unknown_rows_are_ignored():
    table = filled(5, 1.0, capacity=2)
    prioritise(table, {-1: 50.0, 1: 50.0, 2: 50.0, 4: 3.0, 5: 50.0})
    assert chances(table) == {3: 0.25, 4: 0.75}


@pytest.mark.parametrize("priority", [0.0, 1e-300, 1e300])
def test_equal_priorities_are_uniform_however_extreme(priority):
    table = filled(2, 2.0, capacity=100)
    prioritise(table, {0: priority, 1: priority})
    assert chances(table) == {0: 0.5, 1: 0.5}


def test_huge_priority_leaves_no_rounding_error_behind():
    table = filled(2, 1.0)
    prioritise(table, {0: 1e30})
    prioritise(table, {0: 3.0})
    assert chances(table) == {0: 0.75, 1: 0.25}


@pytest.mark.parametrize("exponent", [0.0, 1.0])
@pytest.mark.parametrize(
    ("ids", "values", "reason"),
    [
        ([0, 1], [5, np.nan], "at least 0, not nan"),
        ([0, 1], [5, np.inf], "finite"),
        ([0, 1], [5, -1], "at least 0, not -1"),
        ([0, 1], [5], "one value for each id"),
        ([0, 1], [[5], [5]], "one value for each id"),
        ([0.5], [5], "integers"),
        ([0], ["5"], "numbers"),
    ],
)
def test_bad_priorities_change_nothing(exponent, ids, values, reason):
    table = filled(2, exponent)
    with pytest.raises(InputError, match=reason):
        table.update_priorities(np.array(ids), np.array(values))
    assert table.to_bytes() == filled(2, exponent).to_bytes()


@settings(deadline=None, max_examples=30)
@given(size=st.sampled_from([1, 17, 65_536, 65_537, 1_100_000]), data=st.data())
def test_tree_of_any_depth_draws_by_the_latest_weights(size, data):
    tree, weights = SumTree(size), {}
    update = st.dictionaries(st.integers(0, size - 1), st.integers(1, 9), min_size=1, max_size=4)
    for change in data.draw(st.lists(update, min_size=1, max_size=3)):
        tree.put(np.array(list(change)), np.array(list(change.values())))
        weights |= change
    slots, probabilities = tree.draw(5_000, np.random.default_rng(0))
    assert set(slots.tolist()) == set(weights)
    for slot, weight in weights.items():
        chance = weight / sum(weights.values())
        np.testing.assert_allclose(probabilities[slots == slot], chance)
        assert (slots == slot).mean() == pytest.approx(chance, abs=0.05)
