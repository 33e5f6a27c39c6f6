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
from marl.learners import ALGORITHMS
from marl.learners.common import devices
from marl.rows import Rows
from marl.system.processes import deferred_interrupt
from marl.system.references import users_traceback
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_description
from marl.wire.parts import to_chunks
from marl_arena import console
from marl_arena.agents import lineup, names
from marl_arena.agents.builder import AgentBuilder
from marl_arena.launch.server import read_token
from marl_arena.runs import metrics, plots, tensorboard
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_client.client import open_connection, open_stream
from marl_client.connection import ConnectionLostError
from marl_client.play import EndedEarlyError, play

_REDRAW_SECONDS = 0.25


@dataclass(frozen=True)
class AgentSummary:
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
    token_file: Path | None,
    tls_ca: Path | None,
) -> AgentSummary:
    """Play until the match ends. `out` gets a checkpoint even if it ends early or on Ctrl-C."""
    name = names.parse(agent)
    if name.kind == "human":
        raise InputError("a person needs no `marl agent`: open /#TICKET on the server's live page")
    if name.kind in ("command", "remote"):
        raise InputError(
            f"{agent} is a program of its own: run it with MARL_SERVER and MARL_TICKET"
        )
    if name.kind != "run":  # What is wrong for any seat is refused before one is taken.
        unscoped = {key.rpartition(".")[2]: value for key, value in settings.items()}
        lineup.assign_settings([spec := lineup.AgentSpec(("*",), name)], unscoped, ["*"])
        if name.kind == "learner":
            ALGORITHMS[name.text].configure(spec.settings)
    if device != "auto":
        devices.resolve(device)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Other players are likely to share the cores.
    builder = AgentBuilder(name, trusted=True, own_process=True)  # `lineup.prepare` checks trust.

    def build(setup: Setup) -> Agent:
        apart = name.kind == "run" and not setup.training  # Each seat then has its own weights.
        groups = [(seat,) for seat in setup.seats] if apart else [tuple(setup.seats)]
        specs = [lineup.AgentSpec(group, name) for group in groups]
        lineup.prepare(specs, setup.seats, settings, trust)
        return builder(replace(setup, settings=specs[0].settings))

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Standard output is for the result.
        path = Run.new_path(out, "").absolute() if out else None
        connection = open_connection(server, read_token(token_file), tls_ca)
        stack.callback(connection.channel.close)
        stream, request = open_stream(connection, match, list(seats), ticket)
        logger = _PlayerLogger(path, builder.about, stack)
        try:
            play(
                stream,
                request,
                build,
                device=device,
                settings=settings,
                about=builder.about,
                observer=logger,
            )
        except (EndedEarlyError, ConnectionLostError, KeyboardInterrupt):
            logger.save()
            raise
        except ArenaError:
            raise
        except Exception as error:
            raise ArenaError(f"{agent}:\n{users_traceback(error)}") from None
        logger.save()
        return AgentSummary(
            list(logger.returns_so_far), logger.step, logger.updates, str(out) if out else None
        )


class _PlayerLogger:
    """The `PlayObserver` that shows progress, and writes one player's run.

    It adds up returns itself, since a ticket does not give access to the match's results.
    """

    _bar: console.ProgressBar

    def __init__(self, path: Path | None, about: Mapping[str, str], stack: ExitStack) -> None:
        self._path, self._about, self._stack = path, about, stack
        self._run: Run | None = None
        self._lines: list[metrics.Line] = []
        self._began = self._drawn = 0.0
        self.returns_so_far: dict[str, Array] = {}
        """For each seat, its return in each copy."""
        self.step = self.updates = 0

    def on_start(self, start: pb.Start, agent: Agent) -> None:
        self._agent, again = agent, bool(self.returns_so_far)
        self.returns_so_far = {seat.name: np.zeros(start.copies) for seat in start.seats}
        if again:  # A tournament's next match.
            return
        settings = json.loads(self._about["settings"])
        self._saved = SavedAgent(list(self.returns_so_far), self._about["agent"], settings)
        if self._path:
            asked = {"steps": start.steps, "copies": start.copies, "players": [vars(self._saved)]}
            self._run = Run(self._path, decode_description(start.env), None, asked)
            self._stack.enter_context(self._run.created())
        console.say(f"joined {start.match} as {', '.join(self.returns_so_far)}")
        bar = console.ProgressBar(
            start.steps or None, "steps", [seat.name for seat in start.env.seats], shown=True
        )
        self._bar = self._stack.enter_context(bar)

    def on_rows(self, step: int, rows: list[Rows]) -> None:
        self.step, now = step, time.monotonic()
        self._began = self._began or now
        for some in rows:
            total, final = self.returns_so_far[some.seat], ~some.acts
            ended = some.copy[final]
            returns = (total[ended] + some.reward[final])[~some.void[final]]
            total[ended] = 0.0
            total[some.copy[some.acts]] += some.reward[some.acts]
            self._bar.add_returns(some.seat, returns)
            self._lines += metrics.series(step, some.seat, metrics.RETURN, returns.tolist())
        if now - self._drawn > _REDRAW_SECONDS:
            self._flush()

    def on_progress(self, progress: pb.Progress) -> None:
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
                plots.draw(self._run)
                tensorboard.rewrite(self._run)
                console.say(f"saved a checkpoint at step {self.step:,} in {self._run.path}")

    def _flush(self) -> None:
        self._drawn = time.monotonic()
        self._bar.show(self.step, self.step, self._drawn - self._began)
        if self._run:
            metrics.append(self._run.metrics, self._lines)
        self._lines.clear()
