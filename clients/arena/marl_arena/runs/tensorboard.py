"""A run's TensorBoard events: its metrics, as means over short spans of steps."""

import io
import time
from collections.abc import Iterable, Iterator

from marl.system.files import writing
from marl_arena.runs import metrics
from marl_arena.runs.run import Run

_SPANS = 500
_SCORE = "evaluation/score"

Point = tuple[int, str, float]
"""A step, a tag and a value."""


class TensorBoardLogger:
    def __init__(self, run: Run) -> None:
        self._folder = run.events
        self._span = max(1, run.settings["steps"] // _SPANS)

    def add_lines(self, lines: Iterable[metrics.Line]) -> None:
        self.add(_means(metrics.summed(lines), self._span))

    def add_score(self, step: int, score: float) -> None:
        self.add([(step, _SCORE, score)])

    def add(self, points: Iterable[Point]) -> None:
        if not (points := sorted(points)):
            return
        # Slow to import, and agent processes never need them.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        # TensorBoard follows only a folder's last file, so all events go to that.
        files, now = sorted(self._folder.glob("events.*")), time.time()
        records = RecordWriter(data := io.BytesIO())
        if not files:
            files.append(self._folder / f"events.out.tfevents.{now:.6f}.marl")
            records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        for step, tag, value in points:
            event = Event(wall_time=now, step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            records.write(event.SerializeToString())
        with writing(files[-1]):
            self._folder.mkdir(exist_ok=True)
            with files[-1].open("ab") as file:
                file.write(data.getvalue())


def rewrite(run: Run) -> None:
    """Replace a run's events with what its metrics and scores now say."""
    for file in run.events.glob("events.*"):
        file.unlink()
    scores = [(step, _SCORE, score) for step, score in run.scores().items()]
    TensorBoardLogger(run).add([*scores, *_means(metrics.read(run.metrics))])


def _means(series: metrics.Series, span: float | None = None) -> Iterator[Point]:
    """Without a `span`, each series has its own, by its length."""
    for name, seats in series.items():
        for seat, sums in seats.items():
            steps, means = metrics.means(sums, span or max(1, sums[:, 0].max() // _SPANS))
            for step, mean in zip(steps, means, strict=True):
                yield round(step), f"{name}/{seat}", mean
