"""A run's TensorBoard events: its metrics, as means over short spans of steps."""

import io
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from marl.batch import Array
from marl.system.files import writing
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import decode_tensor
from marl_arena.runs import metrics
from marl_arena.runs.run import Run

_SPANS = 500
_SCORE = "evaluation/score"

Point = tuple[int, str, float]
"""A step, a tag and a value."""


class TensorBoardLogger:
    def __init__(self, run: Run) -> None:
        self._folder, self._seats = run.events, list(run.env.seats)
        self._span = max(1, run.settings["steps"] // _SPANS)

    def add_page(self, page: pb.ReadResultsResponse) -> None:
        series: dict[str, list[tuple[int, Array]]] = defaultdict(list)
        for episodes in page.episodes:
            for seat, returns in zip(self._seats, decode_tensor(episodes.returns).T, strict=True):
                series[f"{metrics.RETURN}/{seat}"].append((episodes.step, returns))
            for info in episodes.infos:
                tag = f"{metrics.metric_name(info.name, 'info')}/{info.seat}"
                series[tag].append((episodes.step, decode_tensor(info.values)))
        for report in page.metrics:
            for name, value in report.values.items():
                tag = f"{metrics.metric_name(name, 'agent')}/{report.seat}"
                series[tag].append((report.step, np.array([value])))
        points: list[Point] = []
        for tag, specs in series.items():
            steps, values = zip(*specs, strict=True)
            every_step = np.repeat(steps, list(map(len, values)))
            points += _means(tag, np.column_stack([every_step, np.concatenate(values)]), self._span)
        self.add(points)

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
    points: list[Point] = [(step, _SCORE, score) for step, score in run.scores().items()]
    for name, seats in metrics.read(run.metrics).items():
        for seat, pairs in seats.items():
            points += _means(f"{name}/{seat}", pairs, max(1, pairs[:, 0].max() // _SPANS))
    TensorBoardLogger(run).add(points)


def _means(tag: str, pairs: Array, span: float) -> list[Point]:
    steps, means = metrics.means(pairs, span)
    return [(round(step), tag, mean) for step, mean in zip(steps, means, strict=True)]
