"""Counts the memory of tables, and of the rows that are on their way into and out of them."""

from dataclasses import dataclass
from typing import Self

from pydantic import ByteSize

from marl.errors import LimitError
from marl_server.limits import Limits


@dataclass
class MemoryBudget:
    """The bytes left for tables. Calling it, as an `Admit`, reserves some or raises."""

    limits: Limits
    taken: int

    def __call__(self, capacity: int, row_bytes: int) -> None:
        size, free = capacity * row_bytes, self.limits.table_bytes - self.taken
        if size > free:
            others = f" beside the {_size(self.taken)} of other tables" if self.taken else ""
            fits = f" A capacity of {free // row_bytes} would fit." if free >= row_bytes else ""
            raise LimitError(
                f"a table of {capacity:,} rows needs {_size(size)}{others}, "
                f"{self.limits.beyond('table_bytes')}{fits}"
            )
        self.taken += size


@dataclass
class TransitBudget:
    """The bytes that count towards `transit_bytes`."""

    limits: Limits
    taken: int = 0


class Reservation:
    """One call's or one match's part of a `TransitBudget`. It is given back as a block ends."""

    def __init__(self, budget: TransitBudget, what: str) -> None:
        """`what` is the subject of the sentence that refuses it."""
        self._budget, self._what, self._size = budget, what, 0

    def resize(self, size: int) -> None:
        others = self._budget.taken - self._size
        if size > self._size:
            beside = f" beside the {_size(others)} of other calls and matches" if others else ""
            what = f"{self._what} would take {_size(size)}{beside},"
            self._budget.limits.require("transit_bytes", others + size, what)
        self._budget.taken, self._size = others + size, size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


def _size(count: int) -> str:
    return ByteSize(count).human_readable()
