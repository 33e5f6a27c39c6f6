from benchmarks.value_checks import overhead


def test_the_overhead_is_read_from_two_sets_of_copies():
    assert overhead("FrozenLake-v1", spells=2, ticks=2) > -1
