"""A learner of your own: tabular Q-learning from the team's table, with checkpoints and metrics.

marl train Taxi-v4 --seat agent_0=examples/q_learner.py:QLearner --steps 200000
"""

import json
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import safetensors.numpy

import marl


class QLearner(marl.Agent):
    """For Discrete observations and actions."""

    declared_settings: ClassVar = {"epsilon": 0.2}
    lessons = marl.LessonRequest(batch_size=256, rate=0.05, warmup=256)

    def __init__(self, setup: marl.Setup) -> None:
        super().__init__(setup)
        self.q = np.zeros((setup.seat.observation_space.n, setup.seat.action_space.n))
        self.epsilon = setup.settings["epsilon"] if setup.training else 0.0
        self.rng = np.random.default_rng(setup.seed)

    def act(self, rows: marl.Rows) -> np.ndarray:
        scores = self.q[rows.observation]
        exploring = self.rng.random(len(rows)) < self.epsilon
        scores[exploring] = self.rng.random(scores[exploring].shape)
        return legal(scores, rows.mask).argmax(axis=1)

    def learn(self, lesson: marl.Lesson) -> marl.Report:
        batch = lesson.transitions
        best = legal(self.q[batch.next_observation], batch.next_mask).max(axis=1)
        target = batch.reward + 0.99 * np.where(batch.discount > 0, best, 0.0)
        error = target - self.q[batch.observation, batch.action]
        self.q[batch.observation, batch.action] += 0.5 * error
        return marl.Report(metrics={"error": np.abs(error).mean()})

    def save(self) -> Mapping[str, bytes]:
        return {
            "weights.safetensors": safetensors.numpy.save({"q": self.q}),
            "generator.json": json.dumps(self.rng.bit_generator.state).encode(),
        }

    def load(self, state: Mapping[str, bytes]) -> None:
        self.q = safetensors.numpy.load(state["weights.safetensors"])["q"]
        if "generator.json" in state:  # Only a resumed run has more than the weights.
            self.rng.bit_generator.state = json.loads(state["generator.json"])


def legal(scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return scores if mask is None else np.where(mask, scores, -np.inf)
