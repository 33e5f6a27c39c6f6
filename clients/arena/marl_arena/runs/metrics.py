"""A run's metrics.csv: a line of `step,seat,name,value` for each number."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from marl.batch import Array
from marl.v1 import match_pb2 as pb
from marl.wire.tensors import decode_tensor
from marl_arena.runs.files import as_cell

RETURN = "return"

Line = tuple[int, str, str, float]


def append(path: Path, lines: Iterable[Line]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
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
            lines += series(episodes.step, info.seat, _apart(info.name, "info"), values)
    for metrics in page.metrics:
        lines += reported(metrics)
    return sorted(lines, key=lambda line: line[0])


def reported(metrics: pb.Metrics) -> Iterable[Line]:
    for name, value in sorted(metrics.values.items()):
        yield from series(metrics.step, metrics.seat, _apart(name, "agent"), [value])


def series(step: int, seat: str, name: str, values: Iterable[float]) -> Iterable[Line]:
    return zip(repeat(step), repeat(as_cell(seat)), repeat(as_cell(name)), values, strict=False)


def read(path: Path) -> dict[str, dict[str, Array]]:
    """By name and then by seat, an array of (step, value) pairs."""
    found: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    with path.open(newline="", encoding="utf-8") as file:
        lines = csv.reader(file)
        next(lines, None)
        for step, seat, name, value in lines:
            found[name][seat].append((step, value))
    return {
        name: {seat: np.array(pairs, np.float64) for seat, pairs in seats.items()}
        for name, seats in found.items()
    }


def _apart(name: str, source: str) -> str:
    return f"{source}/{name}" if name == RETURN else name
