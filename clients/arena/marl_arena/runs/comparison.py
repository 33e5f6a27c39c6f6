"""`marl compare`: groups of runs side by side, as numbers, a table and a figure."""

import csv
import io
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from marl.batch import Array
from marl.errors import InputError
from marl.system.files import replacing, writing
from marl_arena import console
from marl_arena.results import Aggregate, Comparison, GroupSummary, Improvement, Probability
from marl_arena.runs import figure, plots, statistics
from marl_arena.runs.files import as_cell
from marl_arena.runs.groups import (
    Globs,
    LearningCurves,
    differences,
    env_of,
    find_runs,
    has_learning_opponent,
    opposes,
    summarise,
)
from marl_arena.runs.run import Run

_COLUMNS = ("group", "measure", "steps", "statistic", "of", "value", "low", "high")


def compare(
    groups: Mapping[str, Globs],
    *,
    out: str | os.PathLike[str] = "compare.png",
    seat: str = "*",
    progress: bool = True,
) -> Comparison:
    """Compare named groups of runs by their returns in training and in evaluation.

    Returns are summed over the seats in `seat`. The figure goes in `out`, and the table beside it,
    as CSV. `progress=False` hides the warnings, which the result still has.
    """
    if not groups:
        raise InputError("name the runs to compare, as in shared='runs/shared-*'")
    plots.format_of(path := Path(out).expanduser())
    runs = {name: find_runs(globs) for name, globs in groups.items()}
    curves = {name: LearningCurves.of(some, seat) for name, some in runs.items()}
    summaries = {name: summarise(runs[name], curves[name], seat) for name in runs}
    improvements = [_improvement(summaries, *pair) for pair in itertools.combinations(runs, 2)]

    warnings = console.Warnings(progress)
    for name in runs:
        for doubt in _doubts_within(runs[name], summaries[name]):
            warnings.add(f"group {name!r} {doubt}")
    for doubt in _doubts_between(runs, seat):
        warnings.add(doubt)

    plots.save(figure.draw(runs, curves, summaries, improvements, seat), path)
    if may_write := _may_replace(table := path.with_suffix(".csv")):
        _write_table(table, runs, summaries, improvements)
    else:
        warnings.add(f"the table was not written, since {table} is another file. Change --out.")
    return Comparison(
        out=str(path),
        groups=summaries,
        warnings=warnings.texts,
        table=str(table) if may_write else None,
        improvements=improvements,
    )


def _improvement(groups: Mapping[str, GroupSummary], name: str, other: str) -> Improvement:
    def known(measure: Aggregate) -> Array:
        return np.array([value for value in measure.values if value is not None])

    def chance(ours: Aggregate, theirs: Aggregate) -> Probability:
        return statistics.probability_of_improvement(known(ours), known(theirs))

    ours, theirs = groups[name], groups[other]
    evaluation = None
    if ours.evaluation and theirs.evaluation:
        evaluation = chance(ours.evaluation, theirs.evaluation)
    return Improvement(name, other, chance(ours.training, theirs.training), evaluation)


def _doubts_within(runs: Sequence[Run], summary: GroupSummary) -> Iterator[str]:
    if unlike := list(differences(runs)):
        yield f"pools runs with unlike settings: {console.listed(unlike)}"
    seeds = Counter(str(run.settings["seed"]) for run in runs if "seed" in run.settings)
    if repeated := [seed for seed, count in seeds.items() if count > 1]:
        yield f"repeats the seed {console.listed(repeated)}, so its runs are not independent"
    if short := [str(run.path) for run in runs if _is_unfinished(run)]:
        yield f"has runs that stopped short of their steps: {console.listed(short)}"
    for path in (run.path for run in runs):
        if any(Run.is_named_by(str(inner)) for inner in path.glob("seed-*")):
            yield f"has {path} itself, which is a run. For the seeds in it, name '{path}/seed-*'."

    values = summary.evaluation.values if summary.evaluation else [None] * len(runs)
    missing = [run for run, value in zip(summary.runs, values, strict=True) if value is None]
    if missing:
        yield (
            f"has no closing evaluation of {console.listed(missing)}. "
            "`marl train --resume RUN --eval-episodes 100` adds one."
        )
    count = len(runs) - len(missing) or len(runs)
    if verdict := statistics.too_few(count):
        kind = "evaluated run" if count < len(runs) else "run"
        yield f"has {count} {kind}{'s' * (count > 1)}, {verdict}"


def _is_unfinished(run: Run) -> bool:
    with run.reading_settings():
        return bool(max(run.steps(), default=0) < run.settings.get("steps", 0))


def _doubts_between(groups: Mapping[str, Sequence[Run]], seat: str) -> Iterator[str]:
    envs = {name: sorted({*map(env_of, runs)}) for name, runs in groups.items()}
    if len({*map(tuple, envs.values())}) > 1:
        each = "; ".join(f"{name!r} of {' and '.join(found)}" for name, found in envs.items())
        yield f"the groups are of unlike envs, so their returns may not compare: {each}"
    paths = Counter(run.path.resolve() for runs in groups.values() for run in runs)
    if twice := [str(path) for path, count in paths.items() if count > 1]:
        yield f"the groups are not independent, since several hold {console.listed(twice)}"
    for run in itertools.chain(*groups.values()):
        if opposes(run.env, seat):
            yield (
                f"the sides of {run.env.id} oppose each other, so the sum of their returns says "
                "little. Choose one side's seats with --seat."
            )
        elif has_learning_opponent(run, seat):
            yield (
                f"in {run.env.id} the opponents learn too, so each run's returns in training and "
                "in evaluation are against its own. To rank the runs, use the checkpoints of "
                "--eval-every, which play random, or `marl tournament`."
            )


def _may_replace(table: Path) -> bool:
    """Nobody named this file, so it may replace only an earlier table."""
    if not table.is_file():
        return not table.exists()
    with writing(table), table.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(200).rstrip() == ",".join(_COLUMNS)


def _write_table(
    path: Path,
    runs: Mapping[str, Sequence[Run]],
    groups: Mapping[str, GroupSummary],
    improvements: Sequence[Improvement],
) -> None:
    rows: list[Sequence[object]] = [_COLUMNS]
    for name, group in groups.items():
        count = len(group.runs)
        ends = [max(run.steps(), default=0) for run in runs[name]]
        measures = [
            ("training", [group.steps] * count, group.training),
            ("evaluation", ends, group.evaluation),
            *(("checkpoint", [step] * count, each) for step, each in group.checkpoints.items()),
        ]
        for measure, steps, over_runs in measures:
            rows += [(name, measure, *row) for row in _rows(group.runs, steps, over_runs)]
    for each in improvements:
        for measure, chance in (("training", each.training), ("evaluation", each.evaluation)):
            if chance:
                numbers = chance.value, chance.low, chance.high
                rows.append((each.group, measure, None, "improvement", each.over, *numbers))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([as_cell(c) if isinstance(c, str) else c for c in row] for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def _rows(
    runs: Sequence[str], steps: Sequence[int], over_runs: Aggregate | None
) -> Iterator[tuple[object, ...]]:
    """From `steps` on, the columns of one measure."""
    if not over_runs:
        return
    each = [row for row in zip(steps, runs, over_runs.values, strict=True) if row[2] is not None]
    least = min(step for step, _, _ in each)
    yield least, "iqm", None, over_runs.iqm, over_runs.low, over_runs.high
    yield least, "mean", None, over_runs.mean, None, None
    yield from ((step, "run", run, value, None, None) for step, run, value in each)
