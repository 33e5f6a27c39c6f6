"""An agent and an env that every node of the test cluster can import."""

import json
import os
import time

from marl.agent import RandomAgent
from marl.learners.common import devices
from tests.toy_envs import Counter

# The nodes' GPUs are only declared, so those that Ray shows stand in for those that torch finds.
devices._count_gpus = lambda: len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split())


class Reporter(RandomAgent):
    """Prints what it was given, and counts its turns across restarts."""

    def __init__(self, setup):
        super().__init__(setup)
        self.turns = 0
        given = {k: v for k, v in os.environ.items() if k.startswith(("MARL_", "CUDA_"))}
        print(json.dumps({"device": setup.device, **given}))

    def act(self, rows):
        self.turns += 1
        return super().act(rows)

    def save(self):
        return {"turns": str(self.turns).encode()}

    def load(self, state):
        self.turns = int(state["turns"])
        print(f"going on from turn {self.turns}")


class Greedy(Counter):
    def __init__(self, bytes=0):
        super().__init__()
        self.hoard = bytearray(bytes)

    def step(self, action):
        time.sleep(600)
