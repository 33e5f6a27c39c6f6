"""The stopwatch for work that can be stopped at any time."""

from collections.abc import Iterator
from time import perf_counter


def per_second(work: Iterator[int], seconds: float) -> float:
    """The rate of endless `work`, which yields how much it has done since it last yielded.

    All that comes before its first yield is start-up, and is not timed.
    """
    next(work)
    done, began = 0, perf_counter()
    while (elapsed := perf_counter() - began) < seconds:
        done += next(work)
    return done / elapsed
