"""`marl agent`: one agent, in this process, joins a match that someone else has created."""

import json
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
from marl_arena.launch.match import device_choice
from marl_arena.launch.server import read_token
from marl_arena.runs import metrics, plots, tensorboard
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_arena.training.plan import default_period
from marl_arena.training.run_writer import rewind
from marl_client.client import open_connection, open_stream
from marl_client.play import play
from marl_client.services import require_whole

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
    checkpoint_every: int | None,
    trust: bool,
    server: str | None,
    token_file: Path | None,
    tls_ca: Path | None,
) -> AgentSummary:
    """Play until the match ends. `out` gets checkpoints, and a last one whatever ends it."""
    name = names.parse(agent)
    if checkpoint_every is not None:
        require_whole("checkpoint_every", checkpoint_every, 0, 2**63)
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
    devices.resolve(device)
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
        logger = _PlayerLogger(path, checkpoint_every, builder.about, stack)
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
        except BaseException as error:
            logger.finish_after_failure()
            if isinstance(error, Exception) and not isinstance(error, ArenaError):
                raise ArenaError(f"{agent}:\n{users_traceback(error)}") from None
            raise
        logger.finish()
        return AgentSummary(
            list(logger.returns_so_far), logger.step, logger.updates, str(out) if out else None
        )


class _PlayerLogger:
    """The `PlayObserver` that shows progress, and writes one player's run.

    It adds up returns itself, since a ticket does not give access to the match's results.
    """

    _bar: console.ProgressBar
    _agent: Agent
    """The latest that has played, whose weights are saved."""

    def __init__(
        self, path: Path | None, period: int | None, about: Mapping[str, str], stack: ExitStack
    ) -> None:
        """`period` is the steps between checkpoints, as `--checkpoint-every` gives it."""
        self._path, self._period, self._about, self._stack = path, period, about, stack
        self._run: Run | None = None
        self._lines: list[metrics.Line] = []
        self._began = self._drawn = 0.0
        self.returns_so_far: dict[str, Array] = {}
        """For each seat, its return in each copy."""
        self.step = self.updates = 0

    def on_start(self, start: pb.Start, agent: Agent) -> None:
        self._start, self._newest, again = start, agent, bool(self.returns_so_far)
        self.returns_so_far = {seat.name: np.zeros(start.copies) for seat in start.seats}
        if again:  # A tournament's next match, or a match that its server has restored.
            return
        settings = json.loads(self._about["settings"])
        self._saved = SavedAgent(list(self.returns_so_far), self._about["agent"], settings)
        if self._path:
            asked = {"steps": start.steps, "copies": start.copies, "players": [vars(self._saved)]}
            self._run = Run(self._path, decode_description(start.env), None, asked)
            self._stack.enter_context(self._run.created())
        console.say(f"joined {start.match} as {', '.join(self.returns_so_far)}")
        if choice := device_choice(self._about):
            console.say(f"{self._saved.agent} {choice}")
        bar = console.ProgressBar(
            start.steps or None, "steps", [seat.name for seat in start.env.seats], shown=True
        )
        self._bar = self._stack.enter_context(bar)

    def on_rows(self, step: int, rows: list[Rows]) -> None:
        if self._run and self._start.training and self.step:
            self._keep_up(self._run, step)
        self.step, self._agent, now = step, self._newest, time.monotonic()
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

    def finish(self) -> None:
        if not self.step:
            return
        with deferred_interrupt():
            self._flush()
            if self._run:
                self._save(self._run)
                plots.draw(self._run)
                tensorboard.rewrite(self._run)
                console.say(f"saved a checkpoint at step {self.step:,} in {self._run.path}")

    def finish_after_failure(self) -> None:
        """An agent that has failed may be unable to save, and that must not hide why it failed."""
        try:
            self.finish()
        except Exception as error:
            console.say(f"no last checkpoint was saved: {error}")

    def _keep_up(self, run: Run, step: int) -> None:
        """Save at each multiple of the period, and on both sides of the server's restart."""
        period = default_period(self._start.steps or step) if self._period is None else self._period
        if is_new := self._agent is not self._newest:
            self._save(run)
            rewind(run, step)
        if is_new or (period and self.step // period < step // period):
            self.step, self._agent = step, self._newest
            self._save(run)

    def _save(self, run: Run) -> None:
        self._flush()
        files = {f"players/0/{name}": data for name, data in self._agent.save().items()}
        write_checkpoint(run.checkpoints, to_chunks(files), [self._saved], self.step)
        for earlier in run.steps()[-2:-1]:
            run.checkpoint(earlier).shrink()

    def _flush(self) -> None:
        self._drawn = time.monotonic()
        self._bar.show(self.step, self.step, self._drawn - self._began)
        if self._run:
            metrics.append(self._run.metrics, self._lines)
        self._lines.clear()
