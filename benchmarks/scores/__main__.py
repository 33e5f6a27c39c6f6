"""Train each row with its seeds, and write the table and the curves into the docs.

Runs are kept, and those that have finished are not trained again: remove a row's folder for that.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benchmarks.scores import report
from benchmarks.scores.rows import ROOT, ROWS
from benchmarks.scores.trials import Trial
from benchmarks.speed import machine
from marl.errors import ArenaError


def main() -> None:
    options = _parse()
    names = () if options.report else dict.fromkeys(options.rows or ROWS)
    trials = [Trial(ROWS[name], seed, options.runs) for name in names for seed in ROWS[name].seeds]
    failures = _measure([trial for trial in trials if not trial.result()], options.jobs)
    parts = report.table(options.runs), report.smax_win_rates(options.runs), machine.describe()
    print(text := "\n\n".join(filter(None, parts)))
    if report.draw(options.runs, picture := options.page.with_suffix(".png")):
        text += f"\n\n![Return against steps, with 95% intervals over the seeds]({picture.name})"
    report.write(options.page, text)
    sys.exit(bool(failures))


def _measure(trials: list[Trial], jobs: int) -> int:
    """Each in a new process, as a user's command would be. Returns how many failed."""
    failures, context = 0, multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, max_tasks_per_child=1)
    try:
        futures = {pool.submit(trial.measure): trial for trial in trials}
        for future in as_completed(futures):
            trial = futures[future]
            try:
                result = future.result()
                outcome = trial.row.form.format(result.score)
            except ArenaError as error:
                failures, outcome = failures + 1, f"error: {error}"
            print(f"{trial.row.name}, seed {trial.seed}: {outcome}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    add("--jobs", type=int, default=1, metavar="N", help="runs at once (default: 1)")
    add("--report", action="store_true", help="train nothing: write up the runs that there are")
    add(
        "--runs", type=Path, default=ROOT / "runs/scores", metavar="DIR", help="where they are kept"
    )
    add(
        "--page", type=Path, default=ROOT / "docs/scores.md", metavar="FILE", help="what to rewrite"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


if __name__ == "__main__":
    main()
