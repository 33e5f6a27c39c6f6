"""`marl train --grant-state`, for a learner of the user's."""

from pathlib import Path

import pytest

import marl_arena

pytestmark = pytest.mark.usefixtures("forked")

LEARNER = """
import marl
from marl.agent import RandomAgent

class Central(RandomAgent):
    lessons = marl.LessonRequest(joint=True, state=True, sequence_length=3, warmup=0, batch_size=2)

    def learn(self, lesson):
        return marl.Report(metrics={"width": lesson.transitions.state.shape[1]})
"""


def test_a_users_learner_gets_the_state_and_still_does_when_its_run_is_resumed(marl):
    Path("central.py").write_text(LEARNER)
    flags = "--steps", 32, "--copies", 4, "--eval-episodes", 0, "--out", "run"
    seats = "--group", "*=central.py:Central"
    marl("train", "mpe/simple_spread-v4", *seats, "--grant-state", *flags, "--json").json()
    assert marl_arena.train(resume="run", steps=64, trust=True, progress=False).steps == 64
    metrics = Path("run/metrics.csv").read_text().splitlines()
    assert {"32,agent_0,width,54.0", "64,agent_0,width,54.0"} <= set(metrics)
