from benchmarks import neighbours


def test_a_reading_is_of_the_servers_own_memory_and_loop():
    stall, memory = neighbours.draw(30_000_000, neighbours.LARGE_ROW)
    assert stall > 0 and memory > 15_000_000


def test_a_contest_counts_its_games_and_the_neighbours_batches():
    contest = neighbours.contest(1_000_000, neighbours.LARGE_ROW, blocks=2)
    assert contest.games == 4 and contest.batches > 0
