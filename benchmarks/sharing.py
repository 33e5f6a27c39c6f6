"""How many steps does sharing a table save a team of DDPG learners?

Trains each team with and without sharing, unless its runs are there, and prints the tables.
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

import marl_arena
from marl.batch import Array
from marl_arena.results import GroupSummary
from marl_arena.runs.run import Run
from marl_arena.runs.statistics import interquartile_mean, probability_of_improvement

ROOT = Path(__file__).parents[1]
SEEDS = range(5)
TEAMS = {
    2: {"steps": 50_000, "eval_every": 5_000},
    4: {"steps": 100_000, "eval_every": 25_000, "copies": 64, "set": {"rate": 0.05}},
}
TARGETS = {2: (-25, -20, -18, -17), 4: (-98, -96)}
_MOST_BUDGETS = 5


def main() -> None:
    options = _parse()
    for size, flags in TEAMS.items():
        folders = {name: options.runs / f"{name}-{size}" for name in ("shared", "alone")}
        for name, folder in folders.items():
            if not (runs := Run.seeds_in(folder)):
                marl_arena.train(
                    "mpe/simple_spread-v4",
                    kw={"N": size, "continuous_actions": True},
                    algo="ddpg",
                    no_share=name == "alone",
                    seeds=SEEDS,
                    eval_episodes=400,
                    out=folder,
                    **flags,
                )
            elif not all(Run.open(run).last_evaluation() for run in runs):
                marl_arena.train(resume=folder)
        groups = marl_arena.compare(folders, out=options.runs / f"sharing-{size}.png").groups
        shared, alone = groups.values()
        print(f"N={size}", by_budget(shared, alone), sep="\n\n", end="\n\n")
        print(by_target(shared, alone, TARGETS[size]), end="\n\n")


def by_budget(shared: GroupSummary, alone: GroupSummary) -> str:
    rows = []
    steps = list(shared.checkpoints)
    for step in steps[1::2] if len(steps) > _MOST_BUDGETS else steps:
        ours, theirs = (np.array(group.checkpoints[step].values) for group in (shared, alone))
        chance = probability_of_improvement(ours, theirs)
        cells = [_iqm(returns, "{:.1f}") for returns in (ours, theirs, ours - theirs)]
        shown = f"{chance.value:.2f} ({chance.low:.2f} to {chance.high:.2f})"
        rows.append([f"{round(step, -3):,}", *cells, shown])
    return _table(["steps", "return, shared", "alone", "gain", "P(shared > alone)"], rows)


def by_target(shared: GroupSummary, alone: GroupSummary, targets: Iterable[float]) -> str:
    rows = []
    for target in targets:
        ours, theirs = steps_to_reach(shared, target), steps_to_reach(alone, target)
        cells = [_iqm(steps / 1_000, "{:.1f}k") for steps in (ours, theirs, theirs - ours)]
        rows.append([str(target), *cells])
    return _table(["return", "steps to reach it, shared", "alone", "saved"], rows)


def steps_to_reach(group: GroupSummary, target: float) -> Array:
    """When each run's checkpoints, joined by straight lines, first reach it. NaN for never."""
    steps, found = list(group.checkpoints), []
    for returns in np.array([each.values for each in group.checkpoints.values()]).T:
        first = int(np.argmax(returns >= target))
        around = slice(max(first - 1, 0), first + 1)
        reached = returns[first] >= target
        found.append(np.interp(target, returns[around], steps[around]) if reached else np.nan)
    return np.array(found)


def _iqm(values: Array, form: str) -> str:
    if missing := np.isnan(values).sum():
        return f"unknown for {missing} of {len(values)} seeds"
    return "{} ({} to {})".format(*map(form.format, interquartile_mean(values)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([c.replace("-", "−") for c in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    parser.add_argument(
        "--runs",
        type=Path,
        default=ROOT / "runs/sharing",
        metavar="DIR",
        help="where they are kept",
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
