import json
import random
from dataclasses import asdict, replace

import numpy as np
import pytest

from marl.ratings import bradley_terry
from marl.ratings.games import side_names, winner
from marl.ratings.standings import Pairing, assess
from tests.marl.ratings.results import (
    DUEL,
    TAG,
    TEAM,
    THREE,
    chase,
    cross_play,
    duel,
    free_for_all,
    game,
    hunts,
    round_robin,
)

ELO = {"a": 150, "b": 0, "c": -50, "d": -100}


def duels(games, entrants=()):
    return assess("duel", DUEL, entrants, games)


def by_name(assessment, role=None):
    return {s.name: s for s in assessment.standings if s.role == role}


def record(standing):
    return standing.wins, standing.draws, standing.losses, standing.forfeits


@pytest.fixture(params=["duel", "free-for-all", "roles", "coop"])
def tournament(request):
    generator = np.random.default_rng(0)
    sides, games = {
        "duel": (DUEL, round_robin(ELO, 6, generator, draws=0.3)),
        "free-for-all": (THREE, free_for_all(ELO, 4, generator)),
        "roles": (TAG, hunts(ELO, "ax", 6, generator)),
        "coop": (TEAM, cross_play(ELO, 3, generator)),
    }[request.param]
    return request.param, sides, games


def test_nothing_depends_on_the_order_of_games_or_entrants(tournament):
    format, sides, games = tournament
    shuffled = random.Random(0).sample(games, len(games))
    assert assess(format, sides, "dcba", shuffled) == assess(format, sides, "abcd", games)


def test_any_part_of_the_games_gives_strict_json_for_every_entrant(tournament):
    format, sides, games = tournament
    games = random.Random(0).sample(games, len(games))
    for count in range(14):
        assessment = assess(format, sides, ELO, games[:count])
        json.dumps(asdict(assessment), allow_nan=False)
        assert {s.name for s in assessment.standings} >= set(ELO)
        for s in assessment.standings:
            value = s.mean_return if format == "coop" else s.rating
            assert s.low is None or s.low <= value
            assert s.high is None or value <= s.high
            assert s.low is None or s.low != s.high


def test_live_standings_lack_only_the_intervals(tournament):
    format, sides, games = tournament
    full = assess(format, sides, ELO, games).standings
    live = assess(format, sides, ELO, games, intervals=False).standings
    assert [asdict(s) for s in live] == [asdict(s) | {"low": None, "high": None} for s in full]


def test_a_duel_counts_every_game_and_each_seating():
    scores = [1, 1, 1, 0.5, 1, 0]
    assessment = assess("duel", DUEL, "ab", duel("b", "a", scores, digest=0), voided=2)
    first, second = assessment.standings
    assert (assessment.games, assessment.distinct_games, assessment.voided) == (6, 4, 2)
    assert (first.name, record(first), first.mean_return) == ("b", (4, 1, 1, 0), 0.5)
    assert first.rating - second.rating == pytest.approx(190.8485)
    assert assessment.pairings[1] == Pairing(
        {"player_0": "b", "player_1": "a"}, 3, {"player_0": 1, "player_1": -1}
    )
    assert not assessment.warnings


def test_ten_wins_of_ten_are_bounded_on_one_side():
    first, last = duels(duel("b", "a", [1] * 10)).standings
    assert (first.name, first.high, last.low) == ("b", None, None)
    assert first.low - last.high == pytest.approx(140.2, abs=0.05)
    assert first.low < first.rating


def test_perfect_scores_leave_the_others_ratings_as_they_were():
    games = round_robin(ELO, 20, np.random.default_rng(0))
    before = by_name(duels(games))
    for name in ELO:
        games += duel("best", name, [1] * 20) + duel("worst", name, [0] * 20)
    best, *middle, worst = duels(games).standings
    assert (best.name, best.high, worst.name, worst.low) == ("best", None, "worst", None)
    assert best.low > middle[0].high and worst.high < middle[-1].low
    for s in middle:
        old = before[s.name]
        assert (s.rating, s.low, s.high) == pytest.approx((old.rating, old.low, old.high))


@pytest.mark.parametrize("others", [0, 14, 100])
def test_two_wins_of_two_are_worth_the_same_however_many_others_the_loser_played(others):
    games = duel("winner", "runs the gauntlet", [1, 1])
    for number in range(others):
        games += duel("runs the gauntlet", str(number), [1, number % 3 > 0])
    standings = by_name(assess("duel", DUEL, [], games, intervals=False))
    lead = standings["winner"].rating - standings["runs the gauntlet"].rating
    assert lead == pytest.approx(400 * np.log10(2.5 / 0.5))


@pytest.mark.parametrize("seed", range(20))
def test_a_round_robin_with_perfect_scores_is_ranked_by_points_and_ties_share_a_rank(seed):
    generator = np.random.default_rng(seed)
    elo = {str(number): generator.normal(0, 1000) for number in range(14)}
    games = round_robin(elo, 1, generator)
    standings = assess("duel", DUEL, [], games, intervals=False).standings
    wins = [standing.wins for standing in standings]
    assert wins == sorted(wins, reverse=True)
    assert [standing.rank for standing in standings] == [wins.index(won) + 1 for won in wins]


def test_the_retired_are_not_ranked_but_connect_those_who_played_them():
    games = duel("old", "a", [1, 1, 1, 0]) + duel("old", "b", [1, 0]) + duel("x", "y", [1, 0])
    assessment = assess("duel", DUEL, ["old", "idle"], games, retired={"old", "x", "y", "idle"})
    b, a = assessment.standings
    assert [(s.name, s.rank, s.group) for s in (b, a)] == [("b", 1, 0), ("a", 2, 0)]
    assert b.rating - a.rating == pytest.approx(190.8485)
    assert not assessment.warnings


def test_in_coop_a_retired_partner_counts_for_nobody():
    paid = {"aa": 1, "bb": 1, "ab": 1, "ax": -50}
    games = [game(TEAM, names, (half, half)) for names, half in paid.items()]
    standings = assess("coop", TEAM, "abx", games, retired={"x"}).standings
    assert [(s.name, s.mean_return, s.rank) for s in standings] == [("a", 2, 1), ("b", 2, 1)]


def test_a_strict_order_is_kept_though_nothing_bounds_its_middle():
    games = duel("z", "m", [1] * 4) + duel("m", "a", [1] * 4) + duel("z", "a", [1] * 4)
    bounded = [(s.name, s.low is not None, s.high is not None) for s in duels(games).standings]
    assert bounded == [("z", True, False), ("m", False, False), ("a", False, True)]


def test_entrants_that_no_games_connect_are_not_compared():
    games = duel("a", "b", [1, 0.5]) + duel("x", "y", [1, 1, 1, 0.5]) + duel("y", "z", [1, 0])
    assessment = duels(games, ["idle"])
    groups = [(s.name, s.group) for s in assessment.standings]
    assert groups == [("x", 0), ("y", 0), ("z", 0), ("a", 1), ("b", 1), ("idle", None)]
    assert assessment.standings[-1].rating is None
    assert "not compared: ('x', 'y', 'z'), ('a', 'b')" in assessment.warnings[0]


def test_identical_blocks_are_one_blocks_worth_of_evidence():
    rest = duel("a", "c", [1, 0, 1, 1]) + duel("b", "c", [1, 0, 0, 0])
    once = duels(rest + duel("a", "b", [1, 0.5], digest=0))
    often = duels(rest + duel("a", "b", [1, 0.5] * 50 + [1], digest=0))
    assert [(s.rating, s.low, s.high) for s in often.standings] == [
        (s.rating, s.low, s.high) for s in once.standings
    ]
    assert by_name(often)["a"].games == 105
    assert "'a' with 'b'" in often.warnings[0] and "--opening-moves N" in often.warnings[0]
    assert not once.warnings


def test_games_that_only_happen_to_repeat_all_count():
    games = duel("a", "b", [1, 1] * 7 + [0, 0] + [1, 0] * 2, digest=0)
    first, second = duels(games).standings
    assert first.rating - second.rating == pytest.approx(400 * np.log10(16 / 4))


def test_an_interval_of_nothing_but_draws_narrows_but_never_closes():
    highs = [duels(duel("a", "b", [0.5] * games)).standings[0].high for games in (2, 20, 200)]
    assert highs[0] > 200 and highs[0] > highs[1] > highs[2] > 1


@pytest.mark.parametrize(
    ("scores", "digest", "warned"),
    [([1, 1, 1, 0] * 15, None, True), ([1] * 4, 0, True), ([1, 1, 1, 0] * 2, None, False)],
)
def test_a_circle_is_named_if_it_is_beyond_noise(scores, digest, warned):
    ring = [("paper", "rock"), ("rock", "scissors"), ("scissors", "paper"), ("rock", "glass")]
    games = [game for a, b in ring for game in duel(a, b, scores, digest=digest)]
    words = "circle: 'paper' beats 'rock', who beats 'scissors', who beats 'paper'."
    assert any(words in warning for warning in duels(games).warnings) == warned


def test_many_equal_entrants_are_not_a_circle():
    games = round_robin({str(n): 0 for n in range(30)}, 10, np.random.default_rng(0))
    assert not assess("duel", DUEL, [], games, intervals=False).warnings


def test_a_forfeit_loses_and_gets_its_seats_lowest_return():
    games = [
        game(DUEL, "ab", (-5, 5)),
        game(DUEL, "ab", (3, -3), block=1, forfeits=[0]),
        game(DUEL, "ab", None, block=2, forfeits=[0]),
        game(DUEL, "ab", (1, -1), block=3, forfeits=[0, 1]),
    ]
    assessment = duels(games)
    b, a = assessment.standings
    assert (record(a), a.mean_return) == ((0, 0, 4, 3), -5)
    assert (record(b), b.high) == ((3, 0, 1, 1), None)
    assert assessment.pairings[0].returns == {"player_0": -5, "player_1": 0}


def test_a_stand_ins_win_enters_no_mean_return():
    stood_in = [game(DUEL, "ab", (1, -1), forfeits=[0])]
    assert [s.mean_return for s in duels(stood_in).standings] == [None, None]
    standings = by_name(duels([*stood_in, game(DUEL, "bc", (1, -1))]))
    assert [standings[name].mean_return for name in "abc"] == [-1, 1, -1]


@pytest.mark.parametrize(
    ("format", "sides", "names", "returns", "forfeits", "expected"),
    [
        ("duel", DUEL, "ab", (1, -1), [], "a"),
        ("duel", DUEL, "ab", (0, 0), [], None),
        ("duel", DUEL, "ab", (1, -1), [0], "b"),
        ("duel", DUEL, "ab", None, [1], "a"),
        ("duel", DUEL, "ab", (1, -1), [0, 1], None),
        ("free-for-all", THREE, "abc", (3, 1, 2), [0], "c"),
        ("free-for-all", THREE, "abc", (3, 3, 2), [], None),
        ("free-for-all", THREE, "aba", (3, 2, 3), [], "a"),
        ("roles", TAG, "aab", (5, 5, -5), [0, 1], "b"),
        ("coop", TEAM, "ab", (1, 2), [0], None),
    ],
)
def test_the_winner_beat_every_other_side(format, sides, names, returns, forfeits, expected):
    assert winner(format, sides, game(sides, names, returns, forfeits=forfeits)) == expected


def test_every_game_of_an_absent_entrant_counts_against_it():
    games = [game(DUEL, "ab", None, block=n, forfeits=[0], digest=0) for n in range(3)]
    assessment = duels(games)
    assert [(s.name, s.mean_return) for s in assessment.standings] == [("b", None), ("a", None)]
    assert assessment.standings[1].high == duels(duel("a", "b", [0] * 3)).standings[1].high
    assert not assessment.warnings


def test_returns_that_are_not_numbers_stay_out_of_the_results():
    games = [game(DUEL, "ab", (float("nan"), -float("inf"))), *duel("a", "b", [1, 1])]
    assessment = duels(games)
    json.dumps(asdict(assessment), allow_nan=False)
    assert assessment.standings[0].mean_return == 1


def test_a_free_for_all_game_is_a_result_between_each_two():
    games = [game(THREE, "abc", (3, 2, 1)), game(THREE, "bca", (2, 2, 0))]
    standings = by_name(assess("free-for-all", THREE, "abc", games))
    pairs = [("a", "b", 1), ("a", "c", 1), ("b", "c", 1)]
    pairs += [("b", "c", 0.5), ("b", "a", 1), ("c", "a", 1)]
    assert {n: s.rating for n, s in standings.items()} == pytest.approx(
        bradley_terry(pairs), abs=1e-5
    )
    assert [record(standings[n]) for n in "abc"] == [(1, 0, 1, 0), (0, 1, 1, 0), (0, 1, 1, 0)]


def test_an_entrant_on_several_sides_plays_one_game_and_cannot_give_one_side_up():
    split = assess("free-for-all", THREE, "ab", [game(THREE, "aba", (3, 2, 1))]).standings
    assert [(s.games, s.wins, s.rating) for s in split] == [(1, 1, 0), (1, 0, 0)]
    given_up = [game(THREE, "aba", (3, 2, 1), forfeits=[2])]
    assert record(by_name(assess("free-for-all", THREE, "ab", given_up))["a"]) == (0, 0, 1, 1)


def test_roles_are_compared_only_against_the_same_opponents_in_the_same_block():
    games = [chase("good", "hard", 2, n) for n in range(4)]
    games += [chase("poor", "hard", caught, n) for n, caught in enumerate([1, 1, 1, 3])]
    games += [chase("poor", "good", 50, n) for n in range(4)] + [chase("poor", "hard", 90, 4)]
    assessment = assess("roles", TAG, ["good", "poor", "hard"], games)
    assert [(s.role, s.name) for s in assessment.standings] == [
        ("adversary", "good"),
        ("adversary", "poor"),
        ("agent", "hard"),
        ("agent", "good"),
    ]
    good, poor = assessment.standings[:2]
    assert good.rating - poor.rating == pytest.approx(190.8485)
    assert good.mean_return == 4 < poor.mean_return


def test_a_forfeit_in_one_role_does_not_help_its_entrant_in_the_other():
    games = [chase("a", "a", 99, 0, forfeits=[2]), chase("b", "a", 1, 0)]
    games += [chase("a", "b", 1, 0), chase("b", "b", 1, 0)]
    assessment = assess("roles", TAG, "ab", games)
    assert [(s.rating, s.forfeits) for s in by_name(assessment, "adversary").values()] == [
        (0, 0)
    ] * 2
    assert [(s.name, s.forfeits) for s in by_name(assessment, "agent").values()] == [
        ("b", 0),
        ("a", 1),
    ]


def test_returns_in_one_role_that_differ_only_by_rounding_are_level():
    games = [chase("a", "x", 0.1 + 0.2, 0), chase("b", "x", 0.3, 0)]
    assessment = assess("roles", TAG, "abx", [replace(game, rounding=1e-15) for game in games])
    assert [s.rating for s in by_name(assessment, "adversary").values()] == [0, 0]


def test_roles_that_repeat_one_game_are_compared_once():
    def lows(blocks):
        games = [chase(h, "x", int(h), n, digest=0) for h in "12" for n in range(blocks)]
        return [s.low for s in assess("roles", TAG, [], games).standings]

    assert lows(30) == lows(1)


def test_sides_keep_their_numbers_only_where_they_need_them():
    assert side_names([*TAG, ("speaker_0", "listener_0")]) == [
        "adversary",
        "agent",
        "speaker+listener",
    ]
    assert side_names(DUEL) == ["player_0", "player_1"]


def test_coop_ranks_by_the_mean_over_partners():
    paid = {"aa": 1, "bb": 5, "ab": 2, "ba": 4}
    games = [game(TEAM, names, (half, half)) for names, half in paid.items()]
    standings = assess("coop", TEAM, "ab", games).standings
    assert [(s.name, s.rating, s.mean_return) for s in standings] == [
        ("b", None, 8),
        ("a", None, 4),
    ]
    assert all(s.low < s.mean_return < s.high and record(s) == (0, 0, 0, 0) for s in standings)


def test_stopping_early_never_pays_and_does_not_count_against_a_partner():
    games = [game(TEAM, "ab", (-10, -10)), game(TEAM, "ab", (-20, -20), block=1)]
    games += [game(TEAM, "ab", (0, 0), block=2, forfeits=[0])]
    b, a = assess("coop", TEAM, "ab", games).standings
    assert (b.mean_return, record(b)) == (-30, (0, 0, 0, 0))
    assert (a.mean_return, record(a)) == (pytest.approx(-100 / 3), (0, 0, 1, 1))


def test_a_constant_return_in_a_one_seat_env_is_not_taken_for_certain():
    solo = (("agent_0",),)
    games = [game(solo, "a", [500], block=n) for n in range(20)]
    games += [game(solo, "b", [10 + n], block=n) for n in range(20)]
    a, b = assess("coop", solo, "ab", games).standings
    assert 450 < a.low < 500 == a.mean_return
    assert (b.low, b.high) == pytest.approx((16.731, 22.269), abs=1e-3)
