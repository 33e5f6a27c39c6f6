"""An env that raises, hangs or kills its worker costs only the episodes that it took down."""

import json
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest

from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl_server.envs.interface import Episodes, StepResult
from marl_server.workers.runners import FaultCounter
from tests.server.in_process import InProcessServer, lessons, returns


def breaking(*episodes):
    return lambda rows: np.where((rows.move == 1) & np.isin(rows.episode, episodes), 4, 1)


def ends(count, *void):
    return {episode: "void" if episode in void else "ended" for episode in range(count)}


@pytest.mark.parametrize(
    ("fault", "void", "reason"),
    [
        ("raise", [6], "episode 6: the env raised:"),
        ("last seat's shape", [6], "unit_2's observation has the shape (2,)"),
        ("exit", [6, 7], "died (exit status 7)"),
        ("memory", [6, 7], "over the limit worker_bytes"),
    ],
)
def test_a_fault_voids_its_episodes_and_the_match_goes_on(stage, fault, void, reason):
    match = stage.create("Brittle", {"fault": fault}, copies=4, workers=2, episodes=12, record=True)
    culprit = stage.seat("unit_0", policy=breaking(6), wants=lessons())
    others = stage.seat("unit_1"), stage.seat("unit_2")
    stage.play_out(culprit, *others)
    assert [player.finals() for player in (culprit, *others)] == [ends(12, *void)] * 3
    status = match.status()
    assert status.end.reason == pb.End.REASON_FINISHED
    assert (status.episodes, status.voided) == (12 - len(void), len(void))
    assert reason in status.void_reason
    assert returns(match) == {episode: [3, 3, 3] for episode in range(12) if episode not in void}
    assert status.teams[0].rows == 2 * (3 * status.episodes + len(void))  # Each lost one step.
    records = map(json.loads, match.ticks.results.page(0).records)
    assert [len(record["actions"]) for record in records] == [3] * status.episodes


def test_a_hang_is_voided_with_the_line_that_hung_and_so_is_a_stopped_worker():
    with closing(InProcessServer(step_seconds=2)) as stage:
        match = stage.create("Brittle", {"fault": "hang"}, episodes=3)
        stage.play_out(player := stage.seat(policy=breaking(1)))
        assert "time.sleep(1000)" in match.status().void_reason
        assert "over the limit step_seconds=2" in match.status().void_reason
        assert sorted(returns(match)) == [0, 2]

        stage.clear()
        match = stage.create("Probe", episodes=2)
        (player := stage.seat()).receive()
        worker = psutil.Process(int(player.column("observation")[0][0]))
        worker.send_signal(signal.SIGSTOP)
        player.send(act=player.answer())
        stage.play_out(player)
        assert player.finals() == ends(2, 0)
        assert not worker.is_running()


def test_many_copies_may_take_longer_to_build_than_a_step_may():
    with closing(InProcessServer(step_seconds=2)) as stage:
        stage.create("Greedy", {"seconds": 0.1}, copies=50, workers=2)
        (player := stage.seat()).receive()
        assert player.column("copy") == list(range(50))


def test_a_killed_worker_changes_no_other_episode(stage):
    def play(kill):
        match = stage.create("CartPole-v1", copies=2, episodes=6)
        (player := stage.seat()).take_turn()
        for worker in stage.pool._all if kill else ():
            worker._process.kill()
            worker._process.wait()  # Or an idle one that is still dying could be the replacement.
        stage.play_out(player)
        stage.clear()
        return returns(match)

    assert play(kill=True) == {k: v for k, v in play(kill=False).items() if k > 1}


def test_a_whole_player_still_gets_a_row_of_every_copy(stage):
    stage.create("Brittle", copies=2, episodes=6)
    whole = stage.seat("unit_0", policy=breaking(2), whole=True)
    stage.play_out(whole, stage.seat("unit_1", "unit_2"))
    assert whole.finals() == ends(6, 2)
    acting = [len(rows.acting()) for turn in whole.turns for rows in whole.rows_of(turn)]
    assert acting == [2] * 8 + [1, 0]


def test_in_a_turn_based_env_a_void_row_waits_for_a_whole_players_next_turn(stage):
    match = stage.create("Shaky", copies=3, steps=120)
    whole, first = stage.seat("b", whole=True), stage.seat("a")
    stage.play_out(whole, first, stage.seat("c"))
    assert match.status().voided > 3
    assert whole.finals() == first.finals()
    *turns, _ = (rows for turn in whole.turns for rows in whole.rows_of(turn))
    assert {len(rows.acting()) for rows in turns} == {3}


def test_an_env_that_keeps_failing_fails_its_match_with_its_own_traceback(stage):
    stage.create("Brittle", copies=2)
    culprit = stage.seat("unit_0", policy=breaking(*range(4, 100)))
    stage.play_out(culprit, stage.seat("unit_1", "unit_2"))
    assert culprit.finals() == ends(14, *range(4, 14))
    assert culprit.end.reason == pb.End.REASON_FAILED
    assert 'raise RuntimeError("the toy broke")' in culprit.end.detail


def test_an_env_that_no_longer_resets_fails_its_match():
    with closing(InProcessServer()) as stage:
        stage.create("Brittle", {"resets": 40}, copies=40)
        stage.play_out(player := stage.seat("unit_0"), stage.seat("unit_1", "unit_2"))
        assert player.finals() == ends(40, *range(40))
        assert "the toy will not start" in player.end.detail


def test_a_budget_of_nothing_but_void_episodes_is_a_failure(stage):
    stage.create("Faulty", copies=2, episodes=2)
    stage.play_out(player := stage.seat())
    assert player.end.reason == pb.End.REASON_FAILED
    assert "the toy broke" in player.end.detail


@pytest.mark.parametrize(
    ("copies", "ticks", "fails"),
    [(1, "vvvvv", True), (1, "vvfvvfv", True), (1, "vvvvffff" * 9, False), (64, "v" * 63, False)],
)
def test_an_env_keeps_failing_if_its_faults_outpace_its_episodes(copies, ticks, fails):
    one = Episodes(*np.zeros((4, 1)))
    kinds = {"v": StepResult({}, voided={0: "why"}), "f": StepResult({}, finished=one)}
    faults, failed_at = FaultCounter(5, copies), None
    for tick, kind in enumerate(ticks, 1):
        try:
            faults.record([kinds[kind]], attempt=1)
        except ArenaError:
            failed_at = failed_at or tick
    assert failed_at == (len(ticks) if fails else None)


def test_a_small_fast_match_needs_no_worker_and_gives_the_same_turns(stage):
    def play(workers):
        stage.create("classic/connect_four-v3", copies=3, episodes=7, workers=workers)
        held = len(stage.pool) - len(stage.pool._idle)
        player = stage.seat(policy=lambda rows: rows.mask.argmax(axis=1))
        stage.play_out(player)
        stage.clear()
        return held, player.turns

    (inline, turns), (divided, same) = play(0), play(1)
    assert (inline, divided) == (0, 1)
    assert turns == same
