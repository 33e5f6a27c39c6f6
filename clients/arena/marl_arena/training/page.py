"""What `marl train` tells the live page: the curves from before it was resumed, and its score."""

import shlex
from collections.abc import Iterator

from marl.v1.page_pb2 import AnnotateRequest
from marl_arena import console
from marl_arena.launch.live_page import LivePage
from marl_arena.results import Estimate, Training
from marl_arena.runs import metrics
from marl_arena.runs.files import as_cell
from marl_arena.runs.run import Run
from marl_arena.training.plan import TrainingPlan

_POINTS, _POINTS_IN_ALL = 160, 100_000


class TrainingPage(LivePage):
    def __init__(self, plan: TrainingPlan) -> None:
        self._run = run = plan.run
        connection = plan.connection
        resume = f"marl train --resume {shlex.quote(str(run.path))}"
        resume += "" if connection.private else f" --server {connection.address}"
        super().__init__(
            connection, run.path, lambda: resume if run.steps() else None, match=plan.settings.name
        )

    def show_run(self) -> None:
        """Call it once the match exists, and again after a restart of the server."""
        if self.may_be_open:
            self.begin()
            self.draw_earlier(_curves(self._run))

    def show_result(self, result: Training) -> None:
        lines = [f"It trained for {result.steps:,} steps, and was not evaluated."]
        if evaluation := result.evaluation:
            seats = evaluation.returns if len(evaluation.returns) <= console.MANY_SEATS else {}
            scores = {**seats, **({} if len(seats) == 1 else {"total": evaluation.total})}
            lines = [f"Mean return in {evaluation.episodes:,} unseen episodes:"]
            lines += (f"{seat}: {_score(estimate)}" for seat, estimate in scores.items())
        self.finish("\n".join([*lines, *(f"Warning: {text}" for text in result.warnings)]))


def _score(estimate: Estimate) -> str:
    mean = console.significant(estimate.mean)
    if estimate.low is None or estimate.high is None:
        return mean
    low, high = map(console.significant, (estimate.low, estimate.high))
    return f"{mean} (95%: {low} to {high})"


def _curves(run: Run) -> Iterator[AnnotateRequest.Curve]:
    """Those in metrics.csv, with few enough points for one call."""
    logged = metrics.read(run.metrics)
    seats = {as_cell(metrics.label(seat)): seat for seat in run.env.seats}
    count = sum(map(len, logged.values()))
    for name, by_seat in logged.items():
        for label, sums in by_seat.items():
            span = max(1, sums[-1, 0] / min(_POINTS, _POINTS_IN_ALL / count))
            steps, values = metrics.means(sums, span)
            yield AnnotateRequest.Curve(
                name=name, seat=seats.get(label, ""), steps=map(round, steps), values=values
            )
