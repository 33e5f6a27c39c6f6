from collections import Counter

import pytest

from marl.errors import InputError
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from marl_server.tournaments.formats import TournamentFormat
from tests.server.tournaments.field import TICTACTOE, TOYS, Bot, always
from tests.server.toys import ENVS

TAG, SPREAD = "mpe/simple_tag-v4", "mpe/simple_spread-v4"


def arrangement(env, wanted="", **kwargs):
    return TournamentFormat.of(describe(EnvConfig(env, kwargs, ENVS | TOYS)), wanted)


def blocks(arranged, names, **only):
    """By pairing: each seating, as its entrants' one-letter names in the order of the seats."""
    pairings = arranged.pairings({name: only.get(name, ()) for name in names})
    return {"".join(p.names): ["".join(s.values()) for s in p.seatings] for p in pairings}


@pytest.mark.parametrize(
    ("env", "format"),
    [(TICTACTOE, "duel"), (TAG, "roles"), ("Bids", "free-for-all"), (SPREAD, "coop")],
)
def test_the_format_follows_from_the_sides(env, format):
    assert arrangement(env).format == format


def test_unknown_sides_need_a_format_that_suits_the_seats():
    with pytest.raises(InputError, match="Give --format"):
        arrangement("Bids", known=False)
    with pytest.raises(InputError, match="Use free-for-all"):
        arrangement("Bids", "duel", known=False)
    assert len(arrangement("Bids", "free-for-all", known=False).sides) == 3
    assert len(arrangement("Bids", "coop", known=False).sides) == 1


def test_a_duel_has_every_pair_in_both_seatings():
    expected = {"ab": ["ab", "ba"], "ac": ["ac", "ca"], "bc": ["bc", "cb"]}
    assert blocks(arrangement(TICTACTOE), "cab") == expected


def test_roles_have_every_choice_of_an_entrant_for_each_side():
    expected = {"ab": ["aaab"], "ac": ["aaac"], "cb": ["cccb"], "cc": ["cccc"]}
    assert blocks(arrangement(TAG), "abc", a=["adversary_0"], b=["agent_*"]) == expected
    with pytest.raises(InputError, match="no entrant plays agent_0"):
        blocks(arrangement(TAG), "a", a=["adversary_*"])


def test_a_free_for_all_rotates_rivals_through_the_seats():
    assert blocks(arrangement("Bids"), "abc") == {"abc": ["abc", "bca", "cab"]}
    assert list(blocks(arrangement("Bids"), "ab")) == ["aab", "abb"]


def test_a_newcomer_to_a_large_free_for_all_only_adds_a_bounded_number_of_tables():
    before, after = (blocks(arrangement("Bids"), "abcdefghijklm"[:count]) for count in (12, 13))
    assert before.keys() < after.keys()
    assert len(after) - len(before) == 36


def test_coop_has_each_with_itself_and_with_every_partner_in_every_seat():
    assert blocks(arrangement(SPREAD, N=2), "ab") == {"a": ["aa"], "b": ["bb"], "ab": ["ab", "ba"]}
    mixed = blocks(arrangement(SPREAD, N=3), "ab")["ab"]
    assert mixed == ["abb", "bab", "bba", "baa", "aba", "aab"]


@pytest.mark.parametrize(
    ("env", "settings", "games"),
    [("Bids", {}, 6), ("Squads", {}, 18), ("Bids", {"format": "coop"}, 42)],
)
def test_each_entrant_plays_the_seats_that_the_game_says(field, env, settings, games):
    bids = {"a": 1, "b": 2, "c": 3}
    played = field.play(env, {name: Bot(always(bid)) for name, bid in bids.items()}, **settings)
    steps = 3 if env == "Squads" else 1
    for game in played.games:
        assert game.returns == {seat: bids[name] * steps for seat, name in game.seats.items()}
    sizes = Counter((game.pairing, game.block) for game in played.games)
    assert all(sizes[game.pairing, game.block] == game.block_size for game in played.games)
    assert len(played.games) == games
