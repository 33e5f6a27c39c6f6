from benchmarks import tables


def test_the_readings_are_of_a_real_teams_table():
    with tables.serving() as server:
        assert 7056 < tables.memory(server, 2000).file / 2000 < tables.MOST_BYTES
        readings = tables.drawing(server, tables.ATARI._replace(rows=100), spells=1, seconds=0.01)
    assert all(whole > 0 and once > 0 for whole, once, _ in readings.values())
