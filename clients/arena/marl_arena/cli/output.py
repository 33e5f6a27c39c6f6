"""Results on standard output: tables for people, JSON for scripts."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_arena.results import Comparison, Estimate, Evaluation, Training


def as_json(result: Any) -> None:
    print(json.dumps(result, default=dataclasses.asdict))


def number(value: float) -> str:
    from marl_arena.console import significant  # Too heavy for `marl --help`.

    return significant(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that grep finds a whole line."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def evaluation(result: "Evaluation") -> None:
    print(f"{result.env}: {_episodes(result)}, {_pace(result.steps, result.seconds)}")
    estimates = [*result.returns.items(), *[("total", result.total)] * (len(result.returns) > 1)]
    table(
        ("seat", "mean return", "95% interval"),
        ((seat, number(estimate.mean), _interval(estimate)) for seat, estimate in estimates),
    )
    if result.exploitability is not None:
        print(f"exploitability: {result.exploitability:.6f}")


def training(result: "Training") -> None:
    from marl_arena.console import MANY_SEATS, listed

    print(f"trained for {_episodes(result)}, {_pace(result.steps, result.seconds)}")
    for learner in result.learners:
        seats = (", ".join if len(learner.seats) <= MANY_SEATS else listed)(learner.seats)
        where = f" on {learner.device}" if learner.device else ""
        print(f"{seats}: {learner.algo}{where}, {learner.updates:,} updates")
    if result.evaluation:
        evaluation(result.evaluation)
    if result.best != result.steps:
        print(f"the best checkpoint, {result.run}@best, is that of step {result.best:,}")
    print(f"the run is in {result.run}")


def comparison(result: "Comparison") -> None:
    rows = (
        (
            name,
            len(group.runs),
            f"{group.steps:,}",
            number(group.final.mean),
            _interval(group.final),
        )
        for name, group in result.groups.items()
    )
    table(("name", "runs", "steps", "final return", "95% interval"), rows)
    print(f"the picture is in {result.out}")


def _episodes(result: "Evaluation | Training") -> str:
    voided = f" and {result.voided:,} voided" if result.voided else ""
    return f"{result.episodes:,} episodes{voided}"


def _pace(steps: int, seconds: float) -> str:
    return f"{steps:,} steps in {seconds:.1f} s"


def _interval(estimate: "Estimate") -> str:
    if estimate.low is None or estimate.high is None:
        return "-"
    return f"{number(estimate.low)} to {number(estimate.high)}"
