"""Checkpoints, and going on from them. Episodes of `counter` have three steps."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import marl_arena
from marl.errors import InputError
from marl_arena.runs import checkpoint, metrics
from marl_arena.runs.run import Run
from marl_arena.training import run_writer
from tests.e2e.commands import BOTS, ROOT, SPREAD, Command, wait_until

pytestmark = pytest.mark.usefixtures("forked")

TALLY = ("train", "counter", "--seat", f"*={BOTS}:Tally", "--copies", 2, "--out", "run")
RESUME = ("train", "--resume", "run", "--trust", "--json")
Q_LEARNER = f"{ROOT}/examples/q_learner.py:QLearner"


def logged_as(name):
    """Its (step, value) pairs, of agent_0."""
    lines = metrics.lines_in(Path("run/metrics.csv"))
    return np.array([(step, value) for step, *key, value in lines if key == ["agent_0", name]])


def episode_ends():
    return logged_as("return")[::2, 0].tolist()


def checkpoints():
    return sorted(int(folder.name) for folder in Path("run/checkpoints").iterdir())


def files(step):
    folder = Path("run/checkpoints", str(step))
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def moves(step):
    return int(Path(f"run/checkpoints/{step}/players/0/weights").read_bytes())


def test_checkpoints_fall_on_known_steps_and_the_best_is_found(marl, served):
    periods = ("--checkpoint-every", 15, "--eval-every", 24)
    trained = marl(*TALLY, *periods, "--steps", 60, "--set", "peak=20", "--json").json()
    assert checkpoints() == [16, 24, 30, 46, 48, 60]
    assert files(16) == {"manifest.json", "players/0/weights"}
    assert files(60) >= {"match.json", "players/0/rest", "score.json"}
    assert files(24) == files(16) | {"score.json", "validation.json"}
    assert (trained["best"], trained["evaluation"]["total"]["mean"]) == (24, 0)
    for which, action in {"@15": 0, "@best": 2, "@45": 0, "": 0}.items():
        assert marl_arena.load(f"run{which}", trust=True).act([0.0]) == action

    events = EventAccumulator("run/tensorboard").Reload()
    scores = [(event.step, event.value) for event in events.Scalars("evaluation/score")]
    assert scores == [(24, 6), (48, 0), (60, 0)]
    assert [event.step for event in events.Scalars("return/agent_0")] == episode_ends()
    assert {event.value for event in events.Scalars("loss/agent_0")} == {1}


def test_each_evaluation_is_kept_once_with_its_checkpoint_through_a_resume(marl, served):
    flags = ("--steps", 24, "--eval-every", 12, "--eval-episodes", 3, "--set", "peak=20", "--json")
    first = marl(*TALLY, *flags).json()["evaluation"]
    (stored,) = json.loads(Path("run/checkpoints/24/evaluation.json").read_text())["matches"]
    assert (stored["episodes"], stored["lengths"]) == ([0, 1, 2], [3, 3, 3])
    assert stored["returns"] == {"agent_0": [first["total"]["mean"]] * 3} == {"agent_0": [6] * 3}

    marl(*RESUME, "--steps", 48, "--eval-episodes", 0, "--eval-every", 0).json()
    assert Run.open(Path("run")).last_evaluation() == []
    last = marl(*RESUME, "--eval-episodes", 2).json()["evaluation"]
    described = marl("describe", "run", "--json").json()
    scored = [(at["step"], at["score"], len(at["validation"])) for at in described["checkpoints"]]
    assert scored == [(12, 0, 1), (24, 6, 1), (48, 0, 1)]
    closing = [at["evaluation"] and at["evaluation"]["total"] for at in described["checkpoints"]]
    assert closing == [None, first["total"], last["total"]]
    assert [(each["step"], each["local"]) for each in described["provenance"]] == [(0, False)]
    shown = [line.split() for line in marl("describe", "run").out.splitlines()]
    assert ["24", "weights", "6.00", "3", "6.00", "6.00", "to", "6.00"] in shown


def test_opposing_learners_are_scored_against_random(marl, served):
    duel = ("classic/rps-v2", "--group", f"*={BOTS}:Tally", "--steps", 32, "--eval-every", 16)
    result = marl("train", *duel, "--out", "run")
    assert result.err.count("against random") == 2
    matches = marl("describe", "run", "--json").json()["checkpoints"][0]["validation"]
    assert [match["random_seats"] for match in matches] == [["player_1"], ["player_0"]]


@pytest.mark.parametrize("killed_at", [None, 600], ids=["before a checkpoint", "after one"])
def test_a_killed_run_resumes_and_logs_each_episode_once(marl, served, killed_at):
    with Command(*TALLY, "--steps", 10**9, "--checkpoint-every", killed_at or 0) as training:
        path = Path("run/metrics.csv")
        wait_until(lambda: path.exists() and "\n900," in path.read_text())
        refused = marl(*RESUME)
        training.stop(signal.SIGKILL)
    assert (refused.status, "another command is writing" in refused.err) == (2, True)
    with path.open("a") as file:
        file.write("12,agent_0,ret")

    steps = max((int(at.name) for at in Path("run").glob("checkpoints/[0-9]*")), default=0) + 60
    trained = marl(*RESUME, "--steps", steps).json()
    assert (trained["steps"], trained["episodes"], moves(steps)) == (steps, steps // 3, steps)
    assert episode_ends() == list(range(6, steps + 1, 6))
    logged = [
        e.step for e in EventAccumulator("run/tensorboard").Reload().Scalars("return/agent_0")
    ]
    assert logged == sorted(set(logged))
    assert logged[-1] <= steps


@pytest.mark.parametrize("moment", ["before the commit", "before shrinking", "while shrinking"])
def test_a_run_that_was_killed_while_saving_resumes(marl, served, monkeypatch, moment):
    """What a kill would leave is the folder as it is at that moment."""
    owner, name, call = {
        "before the commit": (run_writer, "sync", 2),
        "before shrinking": (checkpoint.Checkpoint, "shrink", 1),
        "while shrinking": (Path, "rmdir", 1),
    }[moment]
    original, calls = getattr(owner, name), []

    def spy(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            shutil.copytree("run", "killed")
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, spy)
        learner = ("--seat", f"*={Q_LEARNER}", "--kw", "max_episode_steps=1", "--out", "run")
        flags = ("--steps", 960, "--checkpoint-every", 320, "--json")
        whole = marl("train", "FrozenLake-v1", *learner, *flags).json()
    Path("run").rename("whole")
    Path("killed").rename("run")

    resumed = marl(*RESUME).json()
    assert (resumed["episodes"], resumed["teams"]) == (whole["episodes"], whole["teams"])
    assert checkpoints() == [320, 640, 960]
    assert files(320) == files(640) == {"manifest.json", "players/0/weights.safetensors"}
    assert len(logged_as("return")) == 960


def test_a_users_algorithm_learns_in_a_team_and_a_finished_run_only_grows(marl, served):
    team = ("--seat", f"*={Q_LEARNER}", "--team", "*", "--steps", 800, "--out", "run", "--json")
    first = marl("train", "classic/rps-v2", *team).json()
    assert first["teams"] == [{"seats": ["player_0", "player_1"], "rows": 1600}]
    assert set(metrics.read(Path("run/metrics.csv"))["error"]) == {"player_0", "player_1"}
    assert "players/1/generator.json" in files(800)

    unplayed = {"seconds": 0, "resumed_from": first["steps"], "evaluation": 0}
    assert marl(*RESUME).json() | {"evaluation": 0} == first | unplayed
    assert "--trust" in marl("train", "--resume", "run").err
    assert "--steps is the new total" in marl(*RESUME, "--steps", 16).err
    longer = marl(*RESUME, "--steps", 1200).json()
    assert longer["teams"][0]["rows"] == 2400
    for before, after in zip(first["learners"], longer["learners"], strict=True):
        assert after["updates"] > before["updates"] > 0

    logged = Path("run/metrics.csv").read_bytes()
    Path("run/checkpoints/1200/tables/0.safetensors").write_bytes(b"")
    refused = marl(*RESUME, "--steps", 1600)
    assert (refused.status, "damaged" in refused.err, "0.safetensors" in refused.err) == (2, 1, 1)
    shutil.rmtree("run/checkpoints/1200")
    assert "has only weights" in marl(*RESUME).err
    assert Path("run/metrics.csv").read_bytes() == logged


def test_a_resumed_learners_schedules_follow_the_new_total(marl, served):
    marl(*TALLY, "--steps", 30, "--json").json()
    marl(*RESUME, "--steps", 60).json()
    steps, budgets = logged_as("budget").T
    assert (set(budgets[steps <= 30]), set(budgets[steps > 30])) == ({30}, {60})


def test_central_critics_and_a_joint_table_resume(marl, served):
    seats = ("--group", "adversary_*=mappo", "--seat", "agent_0=maddpg")
    flags = ("--set", "rollout=64", "--set", "warmup=64", "--copies", 4, "--steps", 200)
    first = marl("train", "mpe/simple_tag-v4", *seats, *flags, "--out", "run", "--json").json()
    longer = marl(*RESUME, "--steps", 400).json()
    for before, after in zip(first["learners"], longer["learners"], strict=True):
        assert after["updates"] > before["updates"] > 0


def test_a_nan_loss_stops_the_run_and_leaves_the_last_good_checkpoint(marl, served):
    result = marl(*TALLY, "--steps", 10**9, "--checkpoint-every", 30, "--set", "diverge=70")
    assert result.status == 1
    assert "diverged: agent_0's loss is nan" in result.err
    assert checkpoints() == [30, 60]
    assert "players/0/rest" in files(60)


def test_a_runs_network_is_code_that_needs_trust_or_naming(marl, served, tmp_path):
    (tmp_path / "nets.py").write_text("from torch.nn import Linear")
    network, ppo = ("--set", "network=nets.py:Linear"), ("train", *SPREAD, "--group", "*=ppo")
    marl(*ppo, *network, "--steps", 16, "--out", "run", "--json").json()
    for arguments in [("eval", "run"), ("train", "--resume", "run"), (*ppo, "--set", "init=run")]:
        refused = marl(*arguments)
        assert refused.status == 2
        assert f"the code {tmp_path}/nets.py:Linear. Add --trust" in refused.err
    with pytest.raises(InputError, match="trust=True"):
        marl_arena.load("run")
    assert marl("train", "--resume", "run", *network).status == 0


def test_no_name_of_a_metric_damages_the_run(marl, served):
    eccentric = ("--seat", f"*={BOTS}:Eccentric", "--copies", 2, "--out", "run", "--json")
    marl("train", "counter", *eccentric, "--steps", 60, "--eval-episodes", 0).json()
    marl(*RESUME, "--steps", 120).json()
    assert marl("compare", "all=run", "--json").json()["groups"]["all"]["steps"] == 120
    names = set(metrics.read(Path("run/metrics.csv")))
    assert {r"score\r", r"a\nb,c", r'loss "$x^$"\x00', "'=1+1", ""} < names
    assert len({name for name in names if name.startswith("xxx")}) == 2
    assert max(map(len, names)) <= 200


def test_metrics_that_the_first_release_wrote_with_such_names_are_read(tmp_path):
    lines = ["step,seat,name,value", "1,a,score\r,2.0", f"1,a,{'x' * 200_000},3.0", "2,a,b,4.0\r"]
    (path := tmp_path / "metrics.csv").write_bytes("\n".join([*lines, ""]).encode())
    sums = [seats["a"].tolist() for seats in metrics.read(path).values()]
    assert sums == [[[1, 2, 1]], [[1, 3, 1]], [[2, 4, 1]]]
