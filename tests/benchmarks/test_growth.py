from benchmarks.growth import game_milliseconds


def test_a_games_cost_is_read_from_a_running_tournament():
    assert 0 < game_milliseconds(8, games=30) < 1000
