from benchmarks.growth import ending_megabytes, game_milliseconds, joining_milliseconds


def test_a_games_cost_is_read_from_a_running_tournament():
    assert 0 < game_milliseconds(8, games=30) < 1000


def test_the_other_two_figures_are_read_too():
    assert joining_milliseconds(100) > 0
    assert ending_megabytes(10_000) > 0
