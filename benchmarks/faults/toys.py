"""The env and the bots under test. They are slow on purpose, so that the tables stay small."""

import time
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import marl

SEATS, LENGTH = ("agent_0", "agent_1"), 5


class March(ParallelEnv):
    """Two allies take `LENGTH` steps, each of which pays 1."""

    metadata: ClassVar = {"sides": [SEATS]}
    possible_agents = SEATS

    def observation_space(self, agent: str) -> Discrete:
        return Discrete(LENGTH + 1)

    def action_space(self, agent: str) -> Discrete:
        return Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents, self.steps = list(SEATS), 0
        return dict.fromkeys(SEATS, 0), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.steps += 1
        over = self.steps == LENGTH
        self.agents = [] if over else self.agents
        return *(dict.fromkeys(SEATS, part) for part in (self.steps, 1.0, over, False)), {}


class Learner(marl.Agent):
    """Asks for a table that never fills, and counts its lessons."""

    lessons = marl.LessonRequest(batch_size=4, rate=0.1, capacity=1_000_000, warmup=1)
    updates = 0

    def act(self, rows: marl.Rows) -> Any:
        time.sleep(0.01)
        return np.zeros(len(rows), int)

    def learn(self, lesson: marl.Lesson) -> None:
        self.updates += 1

    def save(self) -> dict[str, bytes]:
        return {"weights": b"%d" % self.updates}

    def load(self, state: Any) -> None:
        self.updates = int(state["weights"])


def lowest(observation: Any, mask: Any) -> int:
    time.sleep(0.002)
    return int(mask.argmax())
