"""`marl train --seeds`. Episodes of `counter` have three steps."""

import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import marl_arena
from marl.errors import InputError
from marl.system import processes
from marl_arena.runs import metrics
from marl_arena.runs.run import Run
from marl_arena.training import seeds
from marl_arena.training.config import TrainOptions
from tests.compatibility.storing import STORED
from tests.e2e.commands import BOTS, QUICK, ROOT, SPREAD, Command, wait_until


def test_each_run_is_bit_for_bit_that_of_its_seed_alone(marl):
    team = ("train", *SPREAD, "--group", "*=ddpg", *QUICK, "--steps", 400, "--json")
    team += ("--eval-episodes", 0)
    both = marl(*team, "--seeds", "7,3", "--out", "both").json()
    marl(*team, "--seed", 3, "--out", "alone").json()
    assert [run["run"] for run in both["runs"]] == ["both/seed-7", "both/seed-3"]
    assert Path("both/seed-7/metrics.csv").read_bytes() != Path("alone/metrics.csv").read_bytes()
    for name in ("metrics.csv", "provenance.json", "checkpoints/400/players/0/weights.safetensors"):
        assert Path("both/seed-3", name).read_bytes() == Path("alone", name).read_bytes()
    assert "Name one, such as both/seed-3" in marl("eval", "both").err


def test_ctrl_c_saves_the_runs_and_resume_also_trains_those_not_begun(marl, served, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(max(1, processes.cores() // 2)))
    flags = ("--seat", f"*={BOTS}:Tally", "--copies", 2, "--eval-episodes", 0, "--out", "out")
    with Command("train", "counter", *flags, "--steps", 10**9, "--seeds", "0,1,2") as training:
        begun = range(min(2, processes.cores()))
        wait_until(lambda: all(metrics.has_lines(Path(f"out/seed-{n}/metrics.csv")) for n in begun))
        assert "another command is writing" in marl("train", "--resume", "out").err
        result = training.stop(signal.SIGINT)
    assert (result.status, "Traceback" in result.err) == (130, False)
    assert "marl train --resume out" in result.err
    saved = [Run.open(path).steps() for path in Run.seeds_in(Path("out"))]
    assert all(saved[seed] for seed in begun) and not saved[2]

    total = max(map(sum, saved)) + 6
    resumed = marl("train", "--resume", "out", "--steps", total, "--trust", "--json").json()
    assert [run["steps"] for run in resumed["runs"]] == [total] * 3
    assert resumed["evaluation"] is None


def test_a_run_that_fails_leaves_the_others_and_their_summary(marl, served):
    Path("bot.py").write_text(
        "from pathlib import Path\n"
        "try:\n    Path('first').touch(exist_ok=False)\n"
        "except FileExistsError:\n    act = lambda observation, mask: 0\n"
        "else:\n    raise ValueError('unlucky')\n"
    )
    Path("a.toml").write_text('env = "counter"\nseeds = [0, 1]\nsteps = 6\nseat."*" = "bot.py"')
    result = marl("train", "a.toml", "--eval-episodes", 2, "--copies", 2, "--out", "out")
    assert (result.status, "1 of 2 runs failed" in result.err, "unlucky" in result.err) == (1, 1, 1)
    assert result.out.startswith("trained for 2 episodes, 6 steps in all")
    assert "over the runs: mean 0.00" in result.out
    assert result.err.count("warning: 1 evaluated run is too few for an interval") == 1
    runs = [Run.open(path) for path in Run.seeds_in(Path("out"))]
    assert sorted(len(run.last_evaluation()) for run in runs) == [0, 1]
    assert "already holds seed-0, seed-1" in marl("train", "a.toml", "--out", "out").err
    assert "takes no seeds" in marl("train", "--resume", "out", "--seeds", "5").err


def test_a_summary_that_adds_up_opposing_sides_is_warned_of():
    done = SimpleNamespace(run=STORED / "0.1/pool", evaluation=object())
    assert "marl compare runs=out --seat GLOB" in list(seeds._doubts(Path("out"), [done]))[-1]


def test_the_search_with_optuna_finds_a_best_trial(marl, served, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--trials", "1", "--seeds", "0", "--steps", "64"])
    runpy.run_path(f"{ROOT}/examples/optuna_search.py")
    (player,) = Run.open(Path("runs/search/trial-0/seed-0")).settings["players"]
    assert f"'lr': {player['settings']['lr']}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seeds": [0, 1], "seed": 0}, "contradict"),
        ({"seeds": [1, 1]}, "seed 1 is given twice"),
        ({"seeds": [0, -1]}, "whole number"),
        ({"seeds": []}, "must be a list"),
        ({"seeds": 3}, "must be a list"),
        ({"seeds": "0,1"}, "must be a list"),
        ({"seeds": range(2), "set": {"gama": 1}}, "gamma"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_made(marl, served, keywords, message):
    with pytest.raises(InputError, match=message):
        marl_arena.train("counter", algo="ppo", out="out", **keywords)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("cores", "threads", "agents", "keywords", "at_once"),
    [
        (2, "", ["ppo"], {}, 2),
        (2, "", ["ppo", "ppo"], {}, 1),
        (16, "", ["ppo", "ppo"], {}, 2),
        (8, "", ["ppo", "random", "random"], {}, 2),
        (16, "1", ["ppo", "ppo", "random"], {}, 8),
        (16, "1", ["ppo"], {"workers": 4}, 4),
        (16, "1", ["ppo"], {"web": "127.0.0.1:0"}, 1),
        (16, "1", ["remote"], {}, 1),
    ],
)
def test_as_many_run_at_once_as_have_cores(monkeypatch, cores, threads, agents, keywords, at_once):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    run = Run.open(STORED / "0.1/discrete")
    run.settings["players"] = [{"agent": agent} for agent in agents]
    assert seeds._runs_at_once(run, TrainOptions.of(keywords)) == at_once
