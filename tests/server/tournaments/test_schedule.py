"""Which games are played, with which seeds, and what is kept of them."""

import stat
from itertools import combinations

import numpy as np
import pytest

from marl.errors import ArenaError, InputError, TakenError
from marl.v1 import play_pb2 as pb
from marl_server.tournaments.formats import Pairing
from marl_server.tournaments.scheduler import Scheduler
from tests.e2e.test_records import replay
from tests.server.tournaments.field import TICTACTOE, Bot, Field, always, highest, records


def two():
    return {"a": Bot(), "b": Bot(highest)}


def courses(tournament):
    return {(*g.seats.values(), g.block): (r["seed"], r["actions"]) for g, r in records(tournament)}


def test_a_block_shares_a_seed_only_where_the_env_hides_nothing(field):
    open_game = field.play(TICTACTOE, two(), blocks=3)
    assert len({(game.block, record["seed"]) for game, record in records(open_game)}) == 3
    bots = {name: Bot(always(1)) for name in "abc"}
    hidden = field.play("Bids", bots, name="u", blocks=3)
    assert len({record["seed"] for _, record in records(hidden)}) == 9


def test_entrants_are_told_no_seed_of_the_envs_or_the_tournaments_and_no_other_ticket(field):
    played = field.play(TICTACTOE, bots := two(), seed=None)
    seeds = {played.settings.seed, *(record["seed"] for _, record in records(played))}
    assert played.settings.seed > 2**32
    told = " ".join(map(str, bots["a"].received))
    assert not any(str(secret) in told for secret in (*seeds, played.entrants["b"].ticket))
    own = [{response.start.seed for response in bot.received} - {0} for bot in bots.values()]
    assert len(own[0] | own[1]) == 4


def test_games_do_not_depend_on_copies_concurrency_or_other_entrants(field):
    alone = courses(field.play(TICTACTOE, two(), blocks=5, opening_moves=2))
    bots = {"c": Bot(), "d": Bot(), **two()}
    crowd = field.play(
        TICTACTOE, bots, name="u", blocks=5, opening_moves=2, copies=3, concurrency=2
    )
    assert alone.items() < courses(crowd).items()


def test_an_opening_is_the_same_within_a_block_and_unseen_and_replays_upstream(field):
    played = field.play(TICTACTOE, bots := two(), blocks=6, opening_moves=3, copies=2)
    openings = {(game.block, str(record["actions"][:3])) for game, record in records(played)}
    assert len(openings) == len({opening for _, opening in openings}) == 6
    assert all(replay(record) == game.returns for game, record in records(played))
    firsts = [rows.observation["observation"][rows.move == 0] for rows in bots["a"].rows]
    assert sorted(np.concatenate(firsts).sum(axis=(1, 2, 3))) == [3] * 6 + [4] * 6


@pytest.mark.parametrize("steps", [2, 5])
def test_what_an_opening_earns_comes_with_the_first_row_even_if_it_ends_the_game(field, steps):
    bots = {"a": Bot(always(1), only=["unit_0"]), "b": Bot(always(1), only=["unit_2"])}
    played = field.play("Squads", bots, blocks=4, opening_moves=steps)
    earned = sum(rows.reward.sum() for rows in bots["b"].rows)
    assert earned == sum(game.returns["unit_2"] for game in played.games) > 0
    assert sum(np.count_nonzero(rows.move == 0) for rows in bots["b"].rows) == 4


def test_games_are_stored_with_their_rounding(field):
    bots = {name: Bot(always(1)) for name in "ab"}
    played = field.play("mpe/simple_spread-v4", bots, {"N": 2}, blocks=1, no_fast=True)
    assert all(game.rounding > 0 for game in played.games)
    assert played.store.load().games == played.games


def test_a_gauntlet_plays_one_against_the_rest(field):
    played = field.play(TICTACTOE, {**two(), "c": Bot()}, gauntlet="c")
    assert {game.pairing for game in played.games} == {("a", "c"), ("b", "c")}


def test_a_sequential_test_stops_once_decided_and_stays_so(field):
    rng = np.random.default_rng(0)
    bots = {"a": Bot(lambda rows: rng.integers(2, 5, len(rows))), "b": Bot(always(2))}
    played = field.play("Bids", bots, {"seats": 2}, blocks=10_000, sprt=[0, 100])
    assert played.end.reason == pb.End.REASON_FINISHED
    assert 0 < len(played.games) < 200
    assert field.finish(field.resume({}), bots).games == played.games


def test_a_voided_game_is_booked_alone():
    scheduler = Scheduler([Pairing(("a",), [{"seat": "a"}])], 5, 20, [])

    def play(again=(), voided=()):
        scheduler.set_free("a", True)
        match = scheduler.next_match()
        scheduler.put_back(match.series, again, voided)
        return match.blocks

    play(again=range(5), voided=[2])
    assert [play() for _ in range(3)] == [[0, 1], [2], [3, 4]]


@pytest.mark.parametrize("sides", [2, 3])
def test_the_earliest_games_among_the_free_entrants_are_always_picked(sides):
    rng, names = np.random.default_rng(0), "abcdefg"
    groups = list(combinations(names, sides))
    scheduler = Scheduler([Pairing(g, [dict(enumerate(g))]) for g in groups], 6, 2, [])
    left, present, playing = {group: [0, 2, 4] for group in groups}, set(), []
    while playing or any(left.values()):
        present ^= {names[rng.integers(len(names))]}
        if playing and rng.random() < 0.5:
            scheduler.put_back(playing.pop(rng.integers(len(playing))), [], [])
        free = present.difference(*(series.entrants for series in playing))
        for name in names:
            scheduler.set_free(name, name in free)
        possible = [(left[group][0], group) for group in groups if left[group] and free >= {*group}]
        match = scheduler.next_match()
        assert (match and (match.blocks[0], match.series.pairing)) == min(possible, default=None)
        if match:
            playing.append(match.series)
            left[match.series.pairing].pop(0)
        assert len(scheduler) == 2 * sum(map(len, left.values()))
        assert scheduler.entrants() == {name for group in groups if left[group] for name in group}


def test_another_server_adds_an_entrant_and_blocks_and_plays_only_those(field, tmp_path):
    before = field.play(TICTACTOE, two()).games
    field.close()
    assert stat.S_IMODE((tmp_path / "t.sqlite").stat().st_mode) == 0o600
    later = Field(field.stage, tmp_path)
    with pytest.raises(TakenError, match="Resume it"):
        later.create(TICTACTOE, two())
    played = later.finish(later.resume({"c": Bot()}, blocks=3), {**two(), "c": Bot()})
    assert played.games[:4] == before
    assert len(courses(played)) == len(played.games) == 18
    later.close()


def test_a_replaced_entrant_keeps_its_ticket_and_plays_its_games_anew(field):
    first = field.play(TICTACTOE, bots := {**two(), "c": Bot()})
    played = field.finish(field.resume({"c": Bot()}), bots)
    assert [game for game in played.games if game in first.games] == first.games[:4]
    assert len(played.games) == 12
    assert played.entrants["c"].ticket == first.entrants["c"].ticket


def test_a_resume_that_is_refused_changes_nothing(field):
    tournament = field.create(TICTACTOE, bots := two())
    with pytest.raises(InputError, match="only in the format roles"):
        field.resume({"a": Bot(only=["player_1"])})
    assert len(field.finish(tournament, bots).games) == 4


@pytest.mark.parametrize(
    ("names", "settings", "words"),
    [
        (["a", "b\n"], {}, "cannot name an entrant"),
        ("ab", {"name": "../t"}, "cannot name a tournament"),
        ("ab", {"gauntlet": "c"}, "no entrant 'c'"),
        ("ab", {"copies": 2, "move_seconds": 1}, "--move-time 0"),
        ("ab", {"move_seconds": np.nan}, "move time must be"),
        ("ab", {"blocks": 2**31}, "at most 2,000,000 games"),
        ("ab", {"sprt": [5, 0]}, "ELO0 below ELO1"),
        ("abc", {"sprt": [0, 5]}, "exactly two"),
        ("ab", {"ladder": True, "gauntlet": "a"}, "a ladder chooses its own pairings"),
    ],
)
def test_wrong_settings_are_refused_and_nothing_is_stored(field, tmp_path, names, settings, words):
    with pytest.raises(ArenaError, match=words):
        field.create(TICTACTOE, {name: Bot() for name in names}, **settings)
    assert not list(tmp_path.iterdir())


def test_a_removed_entrant_loses_its_ticket_and_its_games_count_no_more(field):
    first = field.play(TICTACTOE, {**two(), "c": Bot()})
    played = field.finish(field.resume({}, remove=["c"]), {})
    assert (list(played.entrants), played.games) == (["a", "b"], first.games[:4])
    assert field.tournaments.holder(first.entrants["c"].ticket) is None
    stored = field.stage.call(played.store.load)
    assert (list(stored.entrants), stored.games) == (["a", "b"], played.games)


@pytest.mark.parametrize(
    ("added", "removed", "words"),
    [
        ("", "z", "no entrant 'z'"),
        ("a", "a", "both entered and removed"),
        ("", "a", "at least two"),
    ],
)
def test_a_wrong_removal_is_refused(field, added, removed, words):
    field.create(TICTACTOE, two())
    with pytest.raises(ArenaError, match=words):
        field.resume({name: Bot() for name in added}, remove=[removed])


def test_an_undecided_sequential_test_goes_on_when_its_cap_is_raised(field):
    rng = np.random.default_rng(0)
    bots = {"a": Bot(lambda rows: rng.integers(2, 5, len(rows))), "b": Bot(always(2))}
    assert len(field.play("Bids", bots, {"seats": 2}, blocks=3, sprt=[0, 100]).games) == 6
    assert 6 < len(field.finish(field.resume({}, blocks=50_000), bots).games) < 200


def test_one_who_joins_after_the_end_is_told_that_it_came_too_late(field):
    played = field.play(TICTACTOE, bots := two())
    assert not bots["a"].received[-1].end.before_join
    field.stage.call(lambda: played.entrants["a"].leave("left", at_fault=False))
    field.finish(played, {"a": (late := Bot())})
    assert [response.end.before_join for response in late.received] == [True]
