"""Writes a training match into its run as it is played: metrics, events and checkpoints."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from marl.errors import ArenaError
from marl.system.files import sync
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import decode_tensor
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.match import HostedMatch
from marl_arena.runs import metrics, tensorboard
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_arena.training.plan import TrainingPlan


class RunWriter:
    """A checkpoint is committed after all metrics up to its step, and before older ones shrink."""

    def __init__(
        self,
        plan: TrainingPlan,
        match: HostedMatch,
        bar: console.ProgressBar,
        on_rewind: Callable[[], None],
    ) -> None:
        self._run, self._specs, self._match, self._bar = plan.run, plan.specs, match, bar
        self._retry, self._on_rewind = plan.connection.retry, on_rewind
        self._tensorboard = tensorboard.TensorBoardLogger(plan.run)
        self._saved = match.status.steps
        self._divergence: tuple[int, str] | None = None
        self._needs_checkpoint = False  # A restart may have cost the last whole one, or one due.
        self.longest_episode = 0

    def follow(self, pages: Iterable[pb.ReadResultsResponse]) -> bool:
        """Write new results, and the snapshot if the server holds one. Returns whether it did."""
        self._log(pages)
        if held := self._needs_checkpoint or self._match.status.held_snapshot > self._saved:
            self._save()
        # Check only up to this step, so that a later NaN cannot discard a good snapshot.
        self._require_finite(self._match.status.steps)
        return held

    def finish(self) -> None:
        """Write a checkpoint of the match as it stands, whether or not it has ended."""
        self._match.refresh()
        while self._saved < self._match.status.steps:
            self._save()

    def finish_early(self) -> None:
        """Write a checkpoint before an error is raised, if one can still be had."""
        with suppress(ArenaError):
            self.finish()
        if self._saved:
            console.say(f"the last checkpoint is of step {self._saved:,}, in {self._run.path}")

    def _save(self) -> None:
        self._needs_checkpoint = False
        agents = list(map(saved_agent, self._specs, self._match.status.players))
        folder, snapshot = self._run.checkpoints, self._match.snapshot
        self._saved = self._retry(
            lambda: write_checkpoint(folder, snapshot(), agents, before_commit=self._before_commit)
        )
        self._match.release_snapshot(self._saved)
        self._run.prune()

    def _before_commit(self, step: int) -> None:
        self._log(self._match.results())
        sync(self._run.metrics)
        self._require_finite(step)

    def _require_finite(self, until: int) -> None:
        """A built-in learner stops itself. This is for the losses that any other reports."""
        if self._divergence and self._divergence[0] <= until:
            raise ArenaError(f"learning diverged: {self._divergence[1]}")

    def _log(self, pages: Iterable[pb.ReadResultsResponse]) -> None:
        seats = list(self._run.env.seats)
        for page in pages:
            if page.HasField("rewound_to"):
                self._rewind(page.rewound_to)
            metrics.append(self._run.metrics, lines := metrics.lines_of(page, seats))
            self._tensorboard.add_lines(lines)
            for episodes in page.episodes:
                longest = int(decode_tensor(episodes.length).max())
                self.longest_episode = max(self.longest_episode, longest)
                for seat, returns in zip(seats, decode_tensor(episodes.returns).T, strict=True):
                    self._bar.add_returns(seat, returns)
            self._divergence = self._divergence or _divergence(page)

    def _rewind(self, step: int) -> None:
        rewind(self._run, step)
        tensorboard.rewrite(self._run)
        self._saved, self._divergence = min(self._saved, step), None
        self._needs_checkpoint = step > 0
        self._on_rewind()


def rewind(run: Run, step: int) -> None:
    """Take a run back to where its match is after the server's restart, and say so."""
    console.say(f"the server has restarted, and goes on from step {step:,}")
    if aside := run.rewind(step):
        console.say(f"the later checkpoints are kept as the run {aside}")


def _divergence(page: pb.ReadResultsResponse) -> tuple[int, str] | None:
    for report in page.metrics:
        for name, value in report.values.items():
            if metrics.is_loss(name) and not math.isfinite(value):
                return (
                    report.step,
                    f"{report.seat}'s {metrics.label(name)} is {value} at step {report.step:,}",
                )
    return None


def saved_agent(spec: AgentSpec, player: pb.Match.Player) -> SavedAgent:
    if spec.agent.kind not in ("run", "remote"):
        return SavedAgent(spec.seats, spec.agent.text, spec.settings)
    name = player.about.get("agent", "")
    with suppress(TypeError, ValueError):
        saved = SavedAgent(spec.seats, name, dict(json.loads(player.about.get("settings", "{}"))))
        if spec.agent.kind == "run" or not saved.code:  # A remote player may not name code to run.
            return saved
    return SavedAgent(spec.seats, "remote", {})
