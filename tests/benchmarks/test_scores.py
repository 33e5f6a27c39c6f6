import json

import pytest

from benchmarks.scores import report
from benchmarks.scores.rows import ROWS, Row, losses_to_random
from benchmarks.scores.trials import Trial


@pytest.mark.parametrize(
    ("name", "scores", "cells"),
    [
        ("acrobot-dqn", [-80, -200, -90], "| −90.0 | at least −90.0 | met |"),
        ("acrobot-dqn", [-80, -200, -91], "| −91.0 | at least −90.0 | **missed** |"),
        ("acrobot-dqn", [-80, -80], "| −80.0 |  |  | at least −90.0 | **unmeasured** |"),
        ("tictactoe-ppo", [0, 0.02, 0.5], "| 2.00% | lost, under 2.00% | **missed** |"),
        ("kuhn-ppo", [0, 0.05, 0.5], "| 0.050 | at most 0.050 | met |"),
        ("kuhn-ppo", [0, 0.06, 0.5], "| 0.060 | at most 0.050 | **missed** |"),
        ("hopper-ppo", [2_100], "| 2100.0 |  |  | 2100.0 (one seed) | at least 2000.0 | met |"),
    ],
)
def test_the_verdict_is_that_of_the_median_of_all_seeds(tmp_path, name, scores, cells):
    for seed, score in enumerate(scores):
        (run := Trial(ROWS[name], seed, tmp_path).run).mkdir(parents=True)
        result = {"score": score, "steps": 1}
        (run / "benchmark.json").write_text(json.dumps(result))
    (line,) = (line for line in report.table(tmp_path).splitlines() if name in line)
    assert cells in line


def test_smaxs_win_rate_is_of_the_steps_just_before_each_mark(tmp_path):
    (run := Trial(ROWS["smax-mappo"], 0, tmp_path).run).mkdir(parents=True)
    (run / "benchmark.json").write_text(json.dumps({"score": 1, "steps": 200_000}))
    wins = [(50_000, 1), (95_000, 0), (100_000, 1), (200_000, 1)]
    lines = ["step,seat,name,value", *(f"{step},ally_0,won,{won}" for step, won in wins), ""]
    (run / "metrics.csv").write_text("\n".join(lines))
    assert report.smax_win_rates(tmp_path).endswith("| won in training | 50.0% | 100.0% |")


def test_only_the_text_between_the_markers_is_rewritten(tmp_path):
    page = f"above\n\n{report.BEGIN}\n\nold\n\n{report.END}\n\nbelow\n"
    (path := tmp_path / "scores.md").write_text(page)
    report.write(path, "new")
    assert path.read_text() == page.replace("old", "new")


def test_a_random_player_loses_as_often_as_the_second_seat_does(tmp_path):
    flags = {"env": "classic/tictactoe-v3", "group": {"*": "random"}, "steps": 160}
    trial = Trial(Row("random", "", "", flags, None, losses_to_random), 0, tmp_path)
    assert trial.measure().score == pytest.approx(737 / 1260, abs=0.04)
    assert trial.result().steps == 160
