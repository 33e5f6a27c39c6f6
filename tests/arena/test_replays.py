"""Which steps of a forfeited game are shown, and whose they are said to be."""

import json

from marl_arena.tournaments.replays import Episode


def episode(names, **steps):
    """A game of ten steps. A step of None is a forfeit that version 0.1 stored."""
    why = {"fault": "late", "detail": "no move in 1 s"}
    record = {"version": 1, "env": "e", "kwargs": {}, "api": "aec", "episode": 0, "seed": 0}
    record |= {"actions": [{}] * 10, "returns": {}, "winner": "c"}
    record["entrants"] = {f"seat_{name}": name for name in names}
    record["forfeits"] = {
        f"seat_{name}": why | ({} if step is None else {"step": step})
        for name, step in steps.items()
    }
    return Episode.parse(json.dumps(record), "the record")


def test_a_game_is_shown_until_no_two_entrants_are_left():
    games = [episode("ac"), episode("ac", a=4), episode("abc", a=4), episode("abc", a=4, b=6)]
    assert [game.steps for game in games] == [10, 4, 10, 6]


def test_a_stand_in_is_named_from_its_first_move_and_the_result_at_the_end():
    game = episode("abc", a=4)
    assert game.caption(4) == (["seat_a: a", "seat_b: b", "seat_c: c"], "")
    assert game.caption(5).players[0] == "seat_a: a stand-in, for a"
    assert game.caption(10).result == "c won; a forfeited (late: no move in 1 s)"


def test_no_move_passes_as_the_bots_if_the_step_of_its_forfeit_is_unknown():
    game = episode("ac", a=None)
    assert (game.steps, game.caption(0).players[0]) == (10, "seat_a: it or a stand-in, for a")
