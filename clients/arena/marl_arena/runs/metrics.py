"""A run's metrics.csv: a line of `step,seat,name,value` for each number."""

import codecs
import csv
import hashlib
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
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
_LONGEST_NAME = 200

Line = tuple[int, str, str, float]
Series = dict[str, dict[str, Array]]
"""By name and then by seat, rows of a step, the sum of its finite values, and their number."""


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
    return zip(
        repeat(step),
        repeat(as_cell(label(seat))),
        repeat(as_cell(label(name))),
        values,
        strict=False,
    )


@lru_cache(maxsize=1024)
def label(name: str) -> str:
    """A name that an env or an agent chose, as one printable line. Unequal names stay unequal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name[: _LONGEST_NAME + 1])
    if len(text) <= _LONGEST_NAME:
        return text
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{text[: _LONGEST_NAME - 11]}...{digest}"


def read(path: Path) -> Series:
    return summed(lines_in(path))


def summed(lines: Iterable[Line]) -> Series:
    """A long run has millions of lines, and far fewer steps at which anything was logged."""
    found: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
    for step, seat, name, value in lines:
        sums = found[name][seat]
        if not sums or sums[-3] != step:
            sums.extend((step, 0, 0))
        if math.isfinite(value):
            sums[-2] += value
            sums[-1] += 1
    return {
        label(name): {label(seat): np.reshape(sums, (-1, 3)) for seat, sums in seats.items()}
        for name, seats in found.items()
    }


def has_lines(path: Path) -> bool:
    return next(lines_in(path), None) is not None


def cut(path: Path, step: int) -> None:
    """Drop the lines after a step."""
    with replacing(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        writer.writerow(("step", "seat", "name", "value"))
        writer.writerows(row for row in lines_in(path) if row[0] <= step)


def lines_in(path: Path) -> Iterator[Line]:
    """The file's lines, without a last one that is half written."""
    if not path.exists():
        return
    # An earlier version wrote names of any length, and left a carriage return in one unquoted.
    csv.field_size_limit(2**31 - 1)
    with path.open(newline="\n", encoding="utf-8", errors="replace") as file:
        whole = (line[:-1].removesuffix("\r") for line in file if line.endswith("\n"))
        rows = csv.reader(line.replace("\r", r"\r") + "\n" for line in whole)
        next(rows, None)
        try:
            for step, seat, name, value in filter(None, rows):
                yield int(step), seat, name, float(value)
        except (csv.Error, ValueError):
            raise InputError(f"{path} is damaged: line {rows.line_num} is not a metric's") from None


def means(sums: Array, span: float) -> tuple[Array, Array]:
    """The mean step and value within each span of steps that has a value, in one of a `Series`."""
    steps, totals, counts = sums[sums[:, 2] > 0].T
    _, spans = np.unique(np.ceil(steps / span), return_inverse=True)
    count = np.bincount(spans, counts)
    return np.bincount(spans, steps * counts) / count, np.bincount(spans, totals) / count


def is_loss(name: str) -> bool:
    return "loss" in name.lower()


def metric_name(name: str, source: str) -> str:
    """The name, with a prefix if it could be mistaken for the episodes' returns."""
    return f"{source}/{name}" if name == RETURN else name
