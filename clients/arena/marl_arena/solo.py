"""`marl agent`: one agent, in this process, joins a match that someone else has created."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from marl.agent import Agent, Setup
from marl.batch import Array
from marl.errors import ArenaError, InputError
from marl.learners import devices
from marl.references import users_traceback
from marl.rows import Rows
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_description
from marl.wire.files import to_chunks
from marl_arena import display, lineup, notation
from marl_arena.building import Builder
from marl_arena.interrupts import deferred_interrupt
from marl_arena.runs import board, curve, metrics
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_client.client import open_connection, open_stream
from marl_client.connection import ConnectionLostError
from marl_client.play import EndedEarlyError, play

_REDRAW_SECONDS = 0.25


@dataclass(frozen=True)
class Played:
    seats: list[str]
    steps: int
    """The match's."""
    updates: int
    run: str | None


def join(
    agent: str,
    *,
    match: str | None,
    seats: Sequence[str],
    ticket: str | None,
    settings: Mapping[str, Any],
    device: str,
    out: Path | None,
    trust: bool,
    server: str | None,
    token: str | None,
    tls_ca: Path | None,
) -> Played:
    """Play until the match ends. `out` gets a checkpoint even if it ends early or on Ctrl-C."""
    name = notation.parse(agent)
    if name.kind in ("command", "remote"):
        raise InputError(
            f"{agent} is a program of its own: run it with MARL_SERVER and MARL_TICKET"
        )
    if name.kind != "run":  # What is wrong for any seat is refused before one is taken.
        unscoped = {key.rpartition(".")[2]: value for key, value in settings.items()}
        lineup.configure([lineup.Entry(("*",), name)], unscoped, ["*"])
    if device != "auto":
        devices.resolve(device)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Other players are likely to share the cores.
    builder = Builder(name, trusted=True, alone=True)  # `build` has vetted a run's code by then.

    def build(setup: Setup) -> Agent:
        apart = name.kind == "run" and not setup.training  # Each seat then has its own weights.
        groups = [(seat,) for seat in setup.seats] if apart else [tuple(setup.seats)]
        entries = [lineup.Entry(group, name) for group in groups]
        lineup.prepare(entries, setup.seats, settings, trust)
        return builder(replace(setup, settings=entries[0].settings))

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Standard output is for the result.
        path = Run.vacant(out, "").absolute() if out else None
        connection = open_connection(server, token, tls_ca)
        stack.callback(connection.channel.close)
        stream, request = open_stream(connection, match, list(seats), ticket)
        diary = _Diary(path, builder.about, stack)
        try:
            play(
                stream,
                request,
                build,
                device=device,
                settings=settings,
                about=builder.about,
                witness=diary,
            )
        except (EndedEarlyError, ConnectionLostError, KeyboardInterrupt):
            diary.save()
            raise
        except ArenaError:
            raise
        except Exception as error:
            raise ArenaError(f"{agent}:\n{users_traceback(error)}") from None
        diary.save()
        return Played(list(diary.earned), diary.step, diary.updates, str(out) if out else None)


class _Diary:
    """Shows and keeps what one player sees. A ticket gives it no other view of the match."""

    _meter: display.Meter

    def __init__(self, path: Path | None, about: Mapping[str, str], stack: ExitStack) -> None:
        self._path, self._about, self._stack = path, about, stack
        self._run: Run | None = None
        self._lines: list[metrics.Line] = []
        self._began = self._drawn = 0.0
        self.earned: dict[str, Array] = {}
        """By seat: the return so far in each copy."""
        self.step = self.updates = 0

    def started(self, start: pb.Start, agent: Agent) -> None:
        self._agent, again = agent, bool(self.earned)
        self.earned = {seat.name: np.zeros(start.copies) for seat in start.seats}
        if again:  # A tournament's next match.
            return
        settings = json.loads(self._about["settings"])
        self._saved = SavedAgent(list(self.earned), self._about["agent"], settings)
        if self._path:
            asked = {"steps": start.steps, "copies": start.copies, "players": [vars(self._saved)]}
            self._run = Run(self._path, decode_description(start.env), None, asked)
            self._stack.enter_context(self._run.created())
        display.say(f"joined {start.match} as {', '.join(self.earned)}")
        meter = display.Meter(
            start.steps or None, "steps", [seat.name for seat in start.env.seats], shown=True
        )
        self._meter = self._stack.enter_context(meter)

    def saw(self, step: int, rows: list[Rows]) -> None:
        self.step, now = step, time.monotonic()
        self._began = self._began or now
        for some in rows:
            earned, final = self.earned[some.seat], ~some.acts
            ended = some.copy[final]
            returns = (earned[ended] + some.reward[final])[~some.void[final]]
            earned[ended] = 0.0
            earned[some.copy[some.acts]] += some.reward[some.acts]
            self._meter.add_returns(some.seat, returns)
            self._lines += metrics.series(step, some.seat, metrics.RETURN, returns.tolist())
        if now - self._drawn > _REDRAW_SECONDS:
            self._flush()

    def reported(self, progress: pb.Progress) -> None:
        self.updates += progress.updates
        if progress.metrics:
            seat = self._saved.seats[0]
            logged = match_pb2.Metrics(step=self.step, seat=seat, values=progress.metrics)
            self._lines += metrics.reported(logged)

    def save(self) -> None:
        if not self.step:
            return
        with deferred_interrupt():
            self._flush()
            if self._run:
                files = {f"players/0/{name}": data for name, data in self._agent.save().items()}
                write_checkpoint(self._run.checkpoints, to_chunks(files), [self._saved], self.step)
                curve.draw(self._run)
                board.rewrite(self._run)
                display.say(f"saved a checkpoint at step {self.step:,} in {self._run.path}")

    def _flush(self) -> None:
        self._drawn = time.monotonic()
        self._meter.show(self.step, self.step, self._drawn - self._began)
        if self._run:
            metrics.append(self._run.metrics, self._lines)
        self._lines.clear()
