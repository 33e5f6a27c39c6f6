"""Budgets, early ends and resignations: each seat gets one final row per episode in them all."""

import asyncio
import threading

import numpy as np
import pytest

from marl.agent import Decision
from marl.replay.buffer import ReplayBuffer
from marl.v1 import play_pb2 as pb
from tests.server.in_process import lessons, ones, returns


def resigning(move, episodes):
    def policy(rows):
        resign = (rows.move == move) & np.isin(rows.episode, episodes)
        return Decision(np.where(resign, 99, 1), resign=resign)

    return policy


def test_step_budget_voids_the_open_episodes_and_then_saves(stage):
    match = stage.create("Counter", copies=2, steps=7)
    stage.play_out(player := stage.seat(wants=lessons()))
    assert player.finals() == {0: "ended", 1: "ended", 2: "void", 3: "void"}
    assert player.kinds[-3:] == ["turn", "save", "end"]
    status = match.status()
    assert (status.steps, status.episodes, status.teams[0].rows) == (8, 2, 8)
    assert returns(match) == {0: [3], 1: [3]}


def test_aec_seat_that_never_moved_gets_a_final_row(stage):
    stage.create("Turns", steps=5)
    stage.play_out(*(players := [stage.seat(seat) for seat in "abc"]))
    assert [player.finals() for player in players] == [{0: "ended", 1: "void"}] * 3


@pytest.mark.parametrize(
    ("steps", "finals"),
    [
        (1, [{0: "void"}, {0: "void"}, {}, {}]),
        (3, [{0: "ended"}, {0: "void"}, {0: "void"}, {}]),
    ],
)
def test_seat_that_is_dead_or_has_not_appeared_gets_no_void_row(stage, steps, finals):
    stage.create("Relay", steps=steps)
    stage.play_out(*(players := [stage.seat(seat) for seat in "0123"]))
    assert [player.finals() for player in players] == finals


@pytest.mark.parametrize(("copies", "episodes"), [(1, 3), (3, 7), (4, 2)])
def test_episode_budget_plays_exactly_the_first_episodes(stage, copies, episodes):
    match = stage.create("Dice", copies=copies, episodes=episodes)
    stage.play_out(player := stage.seat())
    assert player.finals() == dict.fromkeys(range(episodes), "ended")
    assert sorted(returns(match)) == list(range(episodes))


def test_leaving_voids_the_others_episodes_and_names_the_seat(stage):
    stage.create("Squads", copies=2)
    stayer, leaver = stage.seat("unit_0", wants=lessons()), stage.seat("unit_1", "unit_2")
    stayer.take_turn()
    leaver.send(leave=pb.Leave(reason="bored" * 10_000))
    stage.play_out(stayer)
    assert stayer.finals() == {0: "void", 1: "void"}
    assert stayer.end.reason == pb.End.REASON_LEFT
    assert stayer.end.detail.startswith("unit_1, unit_2 left: bored")
    assert len(stayer.end.detail) < 2000


def test_deleting_voids_the_open_episodes_and_frees_the_tables(stage):
    stage.create("Counter")
    player = stage.seat(wants=lessons())
    for _ in range(4):
        player.take_turn()
    stage.clear()
    stage.play_out(player)
    assert player.finals() == {0: "ended", 1: "void"}
    assert player.end.reason == pb.End.REASON_DELETED
    assert not stage.tables.list()


def test_env_whose_error_is_not_utf8_still_ends_its_match(stage):
    stage.create("Wordy")
    stage.play_out(player := stage.seat())
    assert "the last words" in player.end.detail


def test_failing_match_harms_no_other(stage):
    stage.create("Faulty", name="bad")
    stage.create("Counter", name="good", episodes=20)
    bad, good = stage.seat(match="bad"), stage.seat(match="good")
    stage.play_out(bad, good)
    assert bad.finals() == dict.fromkeys(range(5), "void") and "the toy broke" in bad.end.detail
    assert good.finals() == dict.fromkeys(range(20), "ended")


def test_stand_in_finishes_a_parallel_episode_and_feeds_no_table(stage):
    match = stage.create("Squads", copies=2, episodes=4)
    quitter = stage.seat("unit_0", policy=resigning(1, [1]))
    others = stage.seat("unit_1", wants=lessons()), stage.seat("unit_2")
    stage.play_out(quitter, *others)
    assert quitter.finals() == {0: "ended", 1: "void", 2: "ended", 3: "ended"}
    assert others[0].finals() == dict.fromkeys(range(4), "ended")
    assert match.status().teams[0].rows == 24 - 2


def test_stand_in_finishes_an_aec_episode_with_legal_moves(stage):
    match = stage.create("Turns", episodes=2, record=True)
    quitter, b, c = stage.seat("a", policy=resigning(0, [0])), stage.seat("b"), stage.seat("c")
    stage.play_out(quitter, b, c)
    assert quitter.finals() == {0: "void", 1: "ended"}
    assert b.finals() == c.finals() == {0: "ended", 1: "ended"}
    moves = '[{"a": 1}, {"a": 1}, {"b": 1}, {"a": 1}]'
    assert moves in match.ticks.results.page(0).records[0]


def test_resigning_in_the_last_tick_gives_one_void_row(stage):
    stage.create("Counter", steps=1, copies=1)
    stage.play_out(player := stage.seat(policy=resigning(1, [0])))
    assert player.finals() == {0: "void"}


@pytest.mark.parametrize("policy", [ones, resigning(1, range(8))], ids=["playing", "resigning"])
def test_results_do_not_depend_on_workers_or_copies(stage, policy):
    def play(**settings):
        match = stage.create("Dice", episodes=8, **settings)
        stage.play_out(player := stage.seat(policy=policy, wants=lessons()))
        stage.clear()
        return returns(match), player.turns

    alone, many, spread = play(copies=1), play(copies=3), play(copies=3, workers=2)
    assert alone[0] == many[0] != play(copies=1, seed=1)[0]
    assert many == spread


def test_worker_is_reused_by_the_next_match(stage):
    def worker():
        stage.create("Probe")
        (player := stage.seat()).receive()
        stage.clear()
        return player.column("observation")

    assert worker() == worker()


def test_a_match_that_ends_while_lessons_are_drawn_still_sends_that_ticks_final_rows(
    stage, monkeypatch
):
    def slowly(*arguments, sample=ReplayBuffer.sample):
        drawing.set()
        assert deleted.wait(60)
        return sample(*arguments)

    drawing, deleted = threading.Event(), threading.Event()
    monkeypatch.setattr(ReplayBuffer, "sample", slowly)
    stage.create("Counter")
    player = stage.seat(wants=lessons(batch_size=100_000, warmup=2))
    for _ in range(3):
        player.take_turn()
    assert stage.wait(asyncio.to_thread(drawing.wait, 60))
    stage.call(stage.matches.delete, "m")
    deleted.set()
    stage.play_out(player)
    assert player.finals() == {0: "ended", 1: "void"}
