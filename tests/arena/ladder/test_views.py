from types import SimpleNamespace

import pytest

from marl.ratings.games import Game
from marl.v1 import tournament_pb2 as pb
from marl.wire.envs import encode_groups
from marl_arena.ladder.views import OwnGames

SEATS = ("p0", "p1", "p2")


def shown_to_a(owners, returns):
    """One game of a free-for-all."""
    entrants = [f"{owner} #1" for owner in owners]
    game = Game(
        id=1,
        pairing=tuple(sorted(entrants)),
        block=0,
        block_size=3,
        seats=dict(zip(SEATS, entrants, strict=True)),
        returns=dict(zip(SEATS, returns, strict=True)),
        forfeits={},
        digest="",
    )
    status = pb.Tournament(
        settings=pb.TournamentSettings(format="free-for-all"),
        sides=encode_groups([[seat] for seat in SEATS]),
    )
    runner = SimpleNamespace(status=status, games=[game])
    (shown,) = OwnGames(None, runner, None, None).page("a", 0)["games"]
    return shown


def test_a_bot_that_holds_two_sides_is_shown_the_return_of_each():
    players = shown_to_a("baa", (-1, 6, -5))["players"]
    assert [(p["seats"], p["total"]) for p in players] == [("p0", -1), ("p1", 6), ("p2", -5)]


@pytest.mark.parametrize(
    ("owners", "returns", "result"),
    [
        ("baa", (-1, 6, -5), "won"),
        ("abc", (1, 1, -2), "drawn"),
        ("abc", (-2, 1, 1), "lost"),
        ("aaa", (-2, 1, 1), "played"),
    ],
)
def test_in_a_free_for_all_only_the_highest_return_wins_or_draws(owners, returns, result):
    assert shown_to_a(owners, returns)["result"] == result
