"""What a ladder chooses to play, in simulation."""

from collections import Counter

import pytest

from marl_server.tournaments.scheduler import LadderScheduler
from tests.marl.ratings.results import DUEL, TAG, TEAM, THREE
from tests.server.tournaments.simulation import Simulation, compare, normal_field

FORMATS = [("duel", DUEL), ("free-for-all", THREE), ("roles", TAG), ("coop", TEAM)]
every_format = pytest.mark.parametrize(("format", "sides"), FORMATS, ids=dict(FORMATS))


def blocks_of(games):
    return Counter(pairing for pairing, _ in {(game.pairing, game.block) for game in games})


def test_a_ladder_of_100_ranks_as_well_as_a_round_robin_in_half_its_games():
    round_robin, ladder = compare(600, seeds=range(3), shares=[0.5])
    assert ladder >= round_robin > 0.98


@every_format
def test_a_ladder_finds_the_order_and_then_rests(format, sides):
    simulation = Simulation({"a": 0, "b": 300, "c": 600, "d": 900}, 0, format, sides, blocks=12)
    games = simulation.climb()
    assert simulation.correlation(games) == pytest.approx(1)
    assert max(blocks_of(games).values()) == 12
    assert not simulation.climb()


@every_format
def test_a_newcomer_plays_first(format, sides):
    simulation = Simulation(normal_field(12, 200, 0), 0, format, sides)
    simulation.climb(600)
    simulation.enter("new", 100)
    for _ in range(4):
        assert "new" in simulation.climb(1)[0].pairing


@every_format
@pytest.mark.parametrize("entrants", [0, 1, 2])
def test_a_ladder_with_few_entrants_plays_what_it_can(format, sides, entrants):
    simulation = Simulation(normal_field(entrants, 100, 0), 0, format, sides, blocks=2)
    possible = entrants > (format in ("duel", "free-for-all"))
    expected = blocks_of(simulation.round_robin(2)) if possible else {}
    assert blocks_of(simulation.climb()) == expected


@every_format
def test_deterministic_entrants_are_soon_left_alone(format, sides):
    simulation = Simulation(dict.fromkeys("abcd", 0), 0, format, sides, blocks=10)
    simulation.deterministic = {*"abc"}
    for pairing, blocks in blocks_of(simulation.climb()).items():
        assert blocks == (10 if "d" in pairing else 3)


@every_format
def test_an_entrant_that_only_crashes_takes_few_games(format, sides):
    simulation = Simulation(dict.fromkeys("abcdef", 0), 0, format, sides, blocks=5)
    simulation.crashing = {"a"}
    assert sum("a" in game.pairing for game in simulation.climb()) in (12, 13)


def test_a_ladder_rests_before_its_cap_once_games_teach_little():
    simulation = Simulation({"a": 0, "b": 0}, blocks=10**6)
    assert 498 <= len(simulation.climb()) <= 750  # The fit that it goes by can be a third behind.


def test_lopsided_pairings_are_played_least():
    blocks = blocks_of(Simulation({"a": 0, "b": 0, "y": 900, "z": 900}, blocks=1000).climb(400))
    assert min(blocks["a", "b"], blocks["y", "z"]) > 2 * max(blocks["a", "y"], blocks["b", "z"])


@every_format
def test_after_a_restart_each_block_is_finished_and_none_is_played_twice(format, sides):
    simulation = Simulation(dict.fromkeys("abc", 0), 0, format, sides, blocks=3)
    simulation.games = simulation.climb(8)[:-1]
    simulation.ladder = LadderScheduler(simulation.format, 3, simulation.games)
    simulation.enter("d", 0)
    simulation.climb()

    def slots(games):
        return sorted((game.pairing, game.block, *game.seats.values()) for game in games)

    assert slots(simulation.games) == slots(simulation.round_robin(3))
