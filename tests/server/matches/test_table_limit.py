"""How a match's tables count towards `table_bytes`."""

import weakref

import pytest

from marl.errors import LimitError
from marl_server.limits import Limits
from tests.server.in_process import lessons
from tests.server.matches.test_snapshots import finish, restore


@pytest.fixture
def files(stage, monkeypatch):
    """A snapshot with one table, on a server that then has room for exactly that."""
    match = stage.create("Squads", steps=2)
    units = stage.seat("unit_0", "unit_1", wants=lessons()), stage.seat("unit_2")
    size = stage.tables.get("m/unit_0").buffer.full_bytes
    monkeypatch.setattr(stage.tables, "_limits", Limits(table_bytes=size))
    return finish(stage, match, *units)


def test_two_teams_of_one_match_count_together(stage, files):
    stage.create("Squads")
    stage.seat("unit_0", "unit_1", wants=lessons())
    with pytest.raises(LimitError, match="of other tables, over the limit table_bytes"):
        stage.seat("unit_2", wants=lessons()).receive()


def test_a_restored_table_counts_at_once_and_only_once(stage, files):
    match = restore(stage, files, steps=4)
    assert stage.tables.budget().taken == stage.tables.budget().limits.table_bytes
    first, second = (player.ticket for player in match.reserved)
    stage.play_out(stage.seat(ticket=first, wants=lessons()), stage.seat(ticket=second))
    assert match.status().steps == 4


def test_lessons_beyond_the_limit_of_a_turn_come_in_later_turns(stage, monkeypatch):
    def counts():
        stage.create("Counter", steps=5)
        stage.play_out(player := stage.seat(wants=lessons(n_step=3)))
        size = stage.tables.get("m/agent_0").buffer.drawn_bytes(16)
        stage.clear()
        return [turn.lessons.count for turn in player.turns], size

    at_once, size = counts()
    monkeypatch.setattr(stage.matches, "_limits", Limits(lesson_bytes=size))
    assert (at_once[:6], counts()[0][:6]) == ([0, 0, 0, 3, 0, 0], [0, 0, 0, 1, 1, 1])


def test_a_deleted_match_frees_its_table_at_once_though_its_player_is_still_there(stage):
    match = stage.create("Counter")
    player = stage.seat(wants=lessons())
    for _ in range(3):
        player.take_turn()
    player.receive()
    buffer = weakref.ref(stage.tables.get("m/agent_0").buffer)
    stage.clear()
    assert buffer() is None
    assert match.status().teams[0].rows == 3
