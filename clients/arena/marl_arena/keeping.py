"""Writing a training match into its run as it is played: metrics, events and checkpoints."""

import math
from collections.abc import Iterable
from contextlib import suppress

from marl.errors import ArenaError
from marl.files import sync
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import decode_tensor
from marl_arena import display, plans
from marl_arena.plans import Plan
from marl_arena.runs import metrics
from marl_arena.runs.board import Board
from marl_arena.runs.checkpoint import write_checkpoint
from marl_arena.supervision import Supervisor


class Keeper:
    """A checkpoint is committed after all metrics up to its step, and before older ones shrink."""

    def __init__(self, plan: Plan, match: Supervisor, meter: display.Meter) -> None:
        self._run, self._entries, self._match, self._meter = plan.run, plan.entries, match, meter
        self._retry = plan.connection.retry
        self._board = Board(plan.run)
        self._saved = match.status.steps
        self._divergence: tuple[int, str] | None = None

    def follow(self, pages: Iterable[pb.ReadResultsResponse]) -> bool:
        """Keep new results, and the snapshot that the match holds. Whether there was one."""
        self._log(pages)
        if held := self._match.status.held_snapshot > self._saved:
            self._save()
        # Not for later steps than the status's: a good snapshot may be held that it does not show.
        self._require_finite(self._match.status.steps)
        return held

    def finish(self) -> None:
        """Keep the match as it stands, whether or not it has ended."""
        self._match.refresh()
        while self._saved < self._match.status.steps:
            self._save()

    def salvage(self) -> None:
        """Keep what a match that has ended early has to give: a stopping server saves it first."""
        with suppress(ArenaError):
            self.finish()
        if self._saved:
            display.say(f"the last checkpoint is of step {self._saved:,}, in {self._run.path}")

    def _save(self) -> None:
        agents = plans.saved_agents(self._entries, self._match.status)
        folder, snapshot = self._run.checkpoints, self._match.snapshot
        self._saved = self._retry(
            lambda: write_checkpoint(folder, snapshot(), agents, vet=self._vet)
        )
        self._match.release_snapshot(self._saved)
        self._run.tidy()

    def _vet(self, step: int) -> None:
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
            metrics.append(self._run.metrics, metrics.lines_of(page, seats))
            self._board.add_page(page)
            for episodes in page.episodes:
                for seat, returns in zip(seats, decode_tensor(episodes.returns).T, strict=True):
                    self._meter.add_returns(seat, returns)
            self._divergence = self._divergence or _divergence(page)


def _divergence(page: pb.ReadResultsResponse) -> tuple[int, str] | None:
    for report in page.metrics:
        for name, value in report.values.items():
            if metrics.is_loss(name) and not math.isfinite(value):
                return report.step, f"{report.seat}'s {name} is {value} at step {report.step:,}"
    return None
