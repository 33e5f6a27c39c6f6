"""A pipelined match, whose halves take turns."""

import asyncio

import psutil
import pytest

from marl.v1 import play_pb2 as pb
from marl_server.matches.snapshots import Snapshot
from marl_server.workers import pool
from marl_server.workers.local import LocalWorker
from tests.server.in_process import lessons, ones, returns


def copies_by_turn(player):
    return [sorted({*player.rows_of(turn)[0].copy.tolist()}) for turn in player.turns]


def played(stage, env, *, wants=None, **settings):
    match = stage.create(env, **settings)
    stage.play_out(player := stage.seat(wants=wants))
    assert player.end.reason == pb.End.REASON_FINISHED, player.end.detail
    stage.clear()
    return match, player


def test_after_the_first_tick_the_halves_have_alternate_turns(stage):
    match, player = played(stage, "Counter", copies=5, steps=10, pipeline=True)
    first, second = [0, 1], [2, 3, 4]
    assert copies_by_turn(player) == [first + second, first, second, first, second, first + second]
    assert player.start.pipeline and match.ticks.steps == 10
    assert player.finals() == dict.fromkeys(range(5), "void")


def test_one_half_steps_while_a_turn_of_the_other_is_open(stage):
    stage.create("Probe", copies=2, pipeline=True)
    player = stage.seat()
    (rows,) = player.rows_of(player.take_turn())
    player.policy = lambda rows: 2 * ones(rows)  # Which ends the worker.
    player.take_turn()
    assert player.rows_of(player.receive().turn)[0].copy.tolist() == [1]
    assert stage.wait(_ended(int(rows.observation[0, 0])))


async def _ended(pid):
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        await asyncio.sleep(0.01)
    return True


@pytest.mark.parametrize("env", ["Dice", "Squads", "Turns", "Shaky"])
@pytest.mark.parametrize(("copies", "episodes"), [(2, 9), (5, 23), (6, 2)])
def test_the_same_episodes_are_played_and_recorded_as_without(stage, env, copies, episodes):
    def outcome(pipeline):
        match, _ = played(
            stage, env, copies=copies, episodes=episodes, record=True, seed=3, pipeline=pipeline
        )
        return returns(match), match.ticks.voided, sorted(match.ticks.results.page(0).records)

    assert outcome(True) == outcome(False)


def test_turns_and_lessons_depend_on_neither_the_workers_nor_snapshots(stage):
    def turns(**settings):
        settings |= {"copies": 6, "steps": 90, "pipeline": True}
        return played(stage, "Dice", wants=lessons(rate=0.3), **settings)[1].turns

    assert turns(workers=1) == turns(workers=4) == turns(workers=0, snapshot_every=[50])


def test_a_lost_worker_voids_only_its_own_half(stage):
    def policy(rows):
        return 1 + ((rows.episode == 2) & (rows.move == 1))

    stage.create("Probe", copies=4, episodes=8, pipeline=True)
    stage.play_out(player := stage.seat(policy=policy))
    assert player.finals() == dict.fromkeys(range(8), "ended") | {2: "void", 3: "void"}


def test_a_whole_player_still_gets_every_copy_in_each_turn(stage):
    stage.create("Counter", copies=4, steps=20, pipeline=True)
    stage.play_out(player := stage.seat(whole=True))
    assert copies_by_turn(player) == [[0, 1, 2, 3]] * 7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fast_form_is_not_halved_whoever_steps_it(stage, workers):
    _, player = played(stage, "CartPole-v1", copies=4, steps=12, workers=workers, pipeline=True)
    assert copies_by_turn(player) == [[0, 1, 2, 3]] * 5


def test_a_restored_match_is_still_pipelined(stage):
    match = stage.create("Counter", copies=2, steps=6, pipeline=True)
    stage.play_out(before := stage.seat())
    files = stage.wait(match.snapshot()).to_files()
    stage.clear()
    stage.wait(stage.matches.restore(Snapshot.from_files(files), "m", 8))
    stage.play_out(after := stage.seat(ticket=before.start.ticket))
    assert copies_by_turn(after) == [[0, 1], [0], [1], [0, 1]]


def test_a_half_whose_step_outlasts_the_budget_still_has_its_envs_closed(stage, monkeypatch):
    calls, send = [], LocalWorker.send
    monkeypatch.setattr(LocalWorker, "send", lambda *call: (calls.append(call[1]), send(*call)))
    monkeypatch.setattr(pool, "_MOMENT_SECONDS", 0.0)  # So that any step counts as a long one.
    match = stage.create("Brittle", {"fault": "slow"}, copies=2, steps=1, pipeline=True)
    stage.play_out(player := stage.seat(policy=lambda rows: 4 * rows.copy))
    stage.clear()
    assert calls[-4:] == ["step", "step", "close", "close"]
    assert match.ticks.steps == 1 and player.column("void").count(True) == 2 * 3


def test_a_match_that_is_deleted_in_mid_step_frees_its_workers_and_voids_its_episodes(stage):
    stage.create("Brittle", {"fault": "hang"}, copies=2, pipeline=True)
    player = stage.seat(policy=lambda rows: 4 * rows.copy)
    player.take_turn()
    player.receive()
    stage.clear()
    stage.play_out(player)
    assert player.end.reason == pb.End.REASON_DELETED
    assert player.column("void").count(True) == 2 * 3
    assert len(stage.pool) == len(stage.pool._idle)
