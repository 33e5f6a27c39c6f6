"""The examples in which Stable-Baselines3 trains through a seat."""

import sys
from pathlib import Path

from tests.e2e.commands import run

EXAMPLES = Path(__file__).parents[2] / "examples"


def last_number(example, steps, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = run(EXAMPLES / example, steps, program=sys.executable)
    assert result.status == 0, result.err
    return float(result.out.split()[-1].rstrip("%"))


def test_ppo_learns_cartpole(monkeypatch):
    assert last_number("sb3_cartpole.py", 6_000, monkeypatch) > 100  # Random play lasts 22 steps.


def test_maskable_ppo_beats_random_at_connect_four(monkeypatch):
    assert last_number("sb3_connect_four.py", 6_000, monkeypatch) > 60
