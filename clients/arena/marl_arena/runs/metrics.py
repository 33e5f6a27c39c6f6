"""A run's metrics.csv: a line of `step,seat,name,value` for each number."""

import codecs
import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from marl.batch import Array
from marl.errors import InputError
from marl.system.files import replacing, writing
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import decode_tensor
from marl_arena.runs.files import as_cell

RETURN = "return"

Line = tuple[int, str, str, float]


def append(path: Path, lines: Iterable[Line]) -> None:
    with writing(path), path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(("step", "seat", "name", "value"))
        writer.writerows(lines)


def lines_of(page: pb.ReadResultsResponse, seats: Sequence[str]) -> list[Line]:
    lines: list[Line] = []
    for episodes in page.episodes:
        for seat, returns in zip(seats, decode_tensor(episodes.returns).T, strict=True):
            lines += series(episodes.step, seat, RETURN, returns.tolist())
        for info in episodes.infos:
            values = [v for v in decode_tensor(info.values).tolist() if not math.isnan(v)]
            lines += series(episodes.step, info.seat, metric_name(info.name, "info"), values)
    for metrics in page.metrics:
        lines += reported(metrics)
    return sorted(lines, key=lambda line: line[0])


def reported(metrics: pb.Metrics) -> Iterable[Line]:
    for name, value in sorted(metrics.values.items()):
        yield from series(metrics.step, metrics.seat, metric_name(name, "agent"), [value])


def series(step: int, seat: str, name: str, values: Iterable[float]) -> Iterable[Line]:
    return zip(repeat(step), repeat(as_cell(seat)), repeat(as_cell(name)), values, strict=False)


def read(path: Path) -> dict[str, dict[str, Array]]:
    """By name and then by seat, an array of (step, value) pairs."""
    found: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for step, seat, name, value in _rows(path):
        found[name][seat].append((step, value))
    return {
        name: {seat: np.array(pairs, np.float64) for seat, pairs in seats.items()}
        for name, seats in found.items()
    }


def cut(path: Path, step: int) -> None:
    """Drop the lines after a step."""
    with replacing(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(("step", "seat", "name", "value"))
        writer.writerows(row for row in _rows(path) if int(row[0]) <= step)


def _rows(path: Path) -> Iterator[list[str]]:
    """The file's rows, without a last line that is half written."""
    if not path.exists():
        return
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        rows = csv.reader(line for line in file if line.endswith("\n"))
        next(rows, None)
        for row in filter(None, rows):
            if len(row) != 4 or not row[0].isdecimal():
                raise InputError(f"{path} is damaged: line {rows.line_num} is not a metric's")
            yield row


def means(pairs: Array, span: float) -> tuple[Array, Array]:
    """The mean step and value within each span of steps that has a finite value."""
    steps, values = pairs[np.isfinite(pairs[:, 1])].T
    _, spans = np.unique(np.ceil(steps / span), return_inverse=True)
    counts = np.bincount(spans)
    return np.bincount(spans, steps) / counts, np.bincount(spans, values) / counts


def is_loss(name: str) -> bool:
    return "loss" in name.lower()


def metric_name(name: str, source: str) -> str:
    """The name, with a prefix if it could be mistaken for the episodes' returns."""
    return f"{source}/{name}" if name == RETURN else name
