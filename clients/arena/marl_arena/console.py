"""Messages and the progress bar, on standard error."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from marl.batch import Array

_RECENT_EPISODES = 100
_NAMED_SEATS = 3
MANY_SEATS = 32
"""Of more than these in one agent, only the first few are named."""
_LINE_SECONDS = 5.0


def console() -> Console:
    """A console that prints names as they are, never as markup."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console().print(text)


def significant(value: float, decimals: int = 2) -> str:
    """With so many decimals or, if that hides a small number or spells out a huge one, 3 digits."""
    if value and not 10.0 ** (1 - decimals) <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value:z.{decimals}f}"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - _NAMED_SEATS
    return ", ".join(names[:_NAMED_SEATS]) + f" and {more:,} more" * (more > 0)


class Warnings:
    """A command's warnings. It keeps the first of each cause, and prints it at once."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._texts: dict[str, str] = {}

    def add(self, text: str, cause: str | None = None) -> None:
        if (cause := cause or text) not in self._texts:
            self._texts[cause] = text
            if self._shown:
                say(f"warning: {text}")

    def note(self, text: str) -> None:
        """Print something that is no warning, and is not kept, wherever warnings are shown."""
        if self._shown:
            say(text)

    def update(self, by_cause: Mapping[str, str]) -> None:
        for cause in sorted(by_cause):
            self.add(by_cause[cause], cause)

    @property
    def texts(self) -> list[str]:
        return list(self._texts.values())


class ProgressBar:
    """Shows recent returns and speed. Without a terminal, it prints a line now and then.

    So it does while another bar is on the screen.
    """

    _screen_is_taken = False

    def __init__(self, total: int | None, unit: str, seats: Iterable[str], shown: bool) -> None:
        self._total, self._unit, self._shown = total, unit, shown
        self._end = total or math.inf
        self._returns = {seat: deque[float](maxlen=_RECENT_EPISODES) for seat in seats}
        screen = console()
        drawable = screen.is_terminal or screen.is_jupyter
        self._live = shown and drawable and not self._screen_is_taken
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=screen,
            auto_refresh=False,
            disable=not self._live,
        )
        self._task = self._bar.add_task("waiting for the players", total=total, start=False)
        self._printed_at, self._printed = 0.0, 0

    def add_returns(self, seat: str, returns: Array) -> None:
        self._returns[seat].extend(returns[-_RECENT_EPISODES:].tolist())

    def show(self, done: int, steps: int, seconds: float) -> None:
        if not (self._shown and seconds):
            return
        of_total = f"/{self._total:,}" if self._total else ""
        parts = [f"{done:,}{of_total} {self._unit}", f"{steps / seconds:,.0f} steps/s"]
        text = "  ".join(parts + self._recent())
        if self._live:
            self._bar.start_task(self._task)
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        elif seconds > self._printed_at + _LINE_SECONDS or self._printed < self._end <= done:
            self._printed_at, self._printed = seconds, done
            say(text)

    def _recent(self) -> list[str]:
        means = {seat: fmean(returns) for seat, returns in self._returns.items() if returns}
        if not means:
            return []
        seats = [significant(mean, 1) for mean in means.values()]
        each = (
            f" ({', '.join(seats)})" if len(set(seats)) > 1 and len(seats) <= _NAMED_SEATS else ""
        )
        return [f"return {significant(sum(means.values()), 1)}{each}"]

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
            ProgressBar._screen_is_taken = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            ProgressBar._screen_is_taken = False
            self._bar.stop()
