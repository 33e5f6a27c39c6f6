"""Results on standard output: tables for people, JSON for scripts."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_arena.results import (
        Aggregate,
        Comparison,
        Estimate,
        Evaluation,
        Probability,
        Training,
        Trainings,
    )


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
        ((seat, number(estimate.mean), interval(estimate)) for seat, estimate in estimates),
    )
    if result.exploitability is not None:
        print(f"exploitability: {result.exploitability:.6f}")


def training(result: "Training | Trainings") -> None:
    from marl_arena.console import MANY_SEATS, listed
    from marl_arena.results import Trainings

    if isinstance(result, Trainings):
        _trainings(result)
        return
    pace = _pace(result.steps - result.resumed_from, result.seconds)
    if result.resumed_from:
        pace = f"{result.steps:,} steps; the last {pace}"
    print(f"trained for {_episodes(result)}, {pace}")
    for learner in result.learners:
        seats = (", ".join if len(learner.seats) <= MANY_SEATS else listed)(learner.seats)
        where = f" on {learner.device}" if learner.device else ""
        print(f"{seats}: {learner.algo}{where}, {learner.updates:,} updates")
    if result.evaluation:
        evaluation(result.evaluation)
    if result.best != result.steps:
        print(f"the best checkpoint, {result.run}@best, is that of step {result.best:,}")
    print(f"the run is in {result.run}")


def _trainings(result: "Trainings") -> None:
    runs = result.runs
    episodes, steps = sum(run.episodes for run in runs), sum(run.steps for run in runs)
    print(f"trained for {episodes:,} episodes, {steps:,} steps in all")
    table(
        ("run", "steps", "seconds", "mean return", "95% interval"),
        ((run.run, f"{run.steps:,}", f"{run.seconds:.1f}", *_total(run)) for run in runs),
    )
    if each := result.evaluation:
        bounds = "" if each.low is None else f", 95% interval {interval(each)}"
        print(f"over the runs: mean {number(each.mean)}; IQM {number(each.iqm)}{bounds}")
    print(f"the runs are in {result.out}")


def _total(run: "Training") -> tuple[str, str]:
    if not run.evaluation:
        return "-", "-"
    return number(run.evaluation.total.mean), interval(run.evaluation.total)


def comparison(result: "Comparison") -> None:
    groups = result.groups.items()
    columns = ("IQM", "95% interval", "each run")
    table(
        ("name", "runs", "steps", "mean in training", *columns),
        ((name, len(g.runs), f"{g.steps:,}", *_over_runs(g.training)) for name, g in groups),
    )
    if rows := [(name, *_over_runs(g.evaluation)) for name, g in groups if g.evaluation]:
        print()
        table(("name", "mean in evaluation", *columns), rows)
    if result.improvements:
        print()
        measures = ("in training", "95% interval", "in evaluation", "95% interval")
        chances = (
            (f"{each.group} over {each.over}", *_chance(each.training), *_chance(each.evaluation))
            for each in result.improvements
        )
        table(("probability of improvement", *measures), chances)
    print(f"\nthe picture is in {result.out}")
    if result.table:
        print(f"the table is in {result.table}")


def _over_runs(each: "Aggregate") -> tuple[str, ...]:
    values = " ".join("-" if value is None else number(value) for value in each.values)
    return number(each.mean), number(each.iqm), interval(each), values


def _chance(each: "Probability | None") -> tuple[str, str]:
    if each is None:
        return "-", "-"
    return f"{each.value:.2f}", "-" if each.low is None else f"{each.low:.2f} to {each.high:.2f}"


def _episodes(result: "Evaluation | Training") -> str:
    voided = f" and {result.voided:,} voided" if result.voided else ""
    return f"{result.episodes:,} episode{'s' * (result.episodes != 1)}{voided}"


def _pace(steps: int, seconds: float) -> str:
    return f"{steps:,} steps in {seconds:.1f} s"


def interval(estimate: "Estimate | Aggregate") -> str:
    if estimate.low is None or estimate.high is None:
        return "-"
    return f"{number(estimate.low)} to {number(estimate.high)}"
