"""Agents as users write them. Name one as `bots.py:NAME`."""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import marl
from marl.agent import RandomAgent


class Constant(marl.Agent):
    def act(self, rows):
        print("thinking")
        return np.full(len(rows), self.setup.settings.get("action", 1))


class Diarist(RandomAgent):
    """Appends the rows that it is given to the file in its settings."""

    def act(self, rows):
        with Path(self.setup.settings["file"]).open("ab") as file:
            pickle.dump(rows, file)
        return super().act(rows)


class Stuck(RandomAgent):
    """Makes the file `sign` and hangs, at its `start` or in `evaluation`."""

    def __init__(self, setup):
        super().__init__(setup)
        if setup.settings["at"] == "start" or not setup.training:
            Path(setup.settings["sign"]).touch()
            threading.Event().wait()


class Tally(RandomAgent):
    """Learns how many moves it has made. It plays 2 from `peak` moves to twice that, or else 0.

    From the step `diverge` on, its loss is NaN.
    """

    def __init__(self, setup):
        super().__init__(setup)
        self.moves, self.settings = 0, dict(setup.settings)

    def act(self, rows):
        peak = self.settings.get("peak", 0)
        return np.full(len(rows), 2 * (peak <= self.moves < 2 * peak))

    def remember(self, transitions):
        self.moves += len(transitions)
        diverged = self.step >= self.settings.get("diverge", np.inf)
        return marl.Report({"loss": np.nan if diverged else 1.0, "budget": self.setup.steps or 0})

    def save(self):
        return {"weights": str(self.moves).encode(), "rest": b"of its training"}

    def load(self, state):
        self.moves = int(state["weights"])


class Brittle(Tally):
    """Raises at the step `at`, or with `scored` hangs in evaluation after making that file."""

    def act(self, rows):
        if not self.setup.training and "scored" in self.settings:
            Path(self.settings["scored"]).touch()
            threading.Event().wait()
        if self.step >= self.settings.get("at", np.inf):
            raise RuntimeError("it has snapped")
        return super().act(rows)


class Gated(RandomAgent):
    """Acts while there is the file `gate`, and reports a loss. It raises past the step `at`."""

    def act(self, rows):
        while not Path(self.setup.settings["gate"]).exists():
            time.sleep(0.02)
        if self.setup.training and self.step > self.setup.settings["at"]:
            raise RuntimeError("it is past its step")
        return super().act(rows)

    def remember(self, transitions):
        return marl.Report({"loss": 1.0})


class Hoarder(Tally):
    """Keeps all its moves in a table. Without the file `gate` it is slow, and then waits."""

    lessons = marl.LessonRequest(batch_size=1, rate=0.01, capacity=100_000)

    def act(self, rows):
        while not Path(self.settings["gate"]).exists():
            threading.Event().wait(0.02)
            if self.step < 300:
                break
        return super().act(rows)


class Eccentric(Tally):
    """Gives its metrics names that a file cannot hold as they are."""

    NAMES = ("score\r", "a\nb,c", 'loss "$x^$"\0', "=1+1", "x" * 200_000, "x" * 200_001, "")

    def remember(self, transitions):
        return marl.Report(dict.fromkeys(self.NAMES, 1.0))


class Mortal(Tally):
    """Sends itself the signal `by` at the step `at`, in its first life. It notes each start."""

    def __init__(self, setup):
        super().__init__(setup)
        self.lives = Path(setup.settings["lives"])
        self.doomed = setup.training and not self.lives.exists()
        self.lives.touch()

    def load(self, state):
        super().load(state)
        if self.setup.training:
            self.lives.write_text(f"{os.getpid()} loaded {self.moves}")

    def act(self, rows):
        if self.doomed and self.step >= self.settings["at"]:
            os.kill(os.getpid(), signal.Signals[self.settings["by"]])
        return super().act(rows)


class Forker(RandomAgent):
    """Forks a child that ends as programs do, by raising `SystemExit` through the play loop."""

    def act(self, rows):
        if self.step == 1:
            if not (child := os.fork()):
                signal.alarm(1)  # gRPC may never close in a forked child.
                sys.exit()
            os.waitpid(child, 0)
        return super().act(rows)


def raises(observation, mask):
    return {}["the missing key"]


def crashes(observation, mask):
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_range(observation, mask):
    return 7
