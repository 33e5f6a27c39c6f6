"""The table and the curves of the trials that have finished."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.scores.rows import ROWS, SEEDS, Row
from benchmarks.scores.trials import Trial
from marl_arena.runs import figure, metrics, plots
from marl_arena.runs.groups import LearningCurves
from marl_arena.runs.run import Run

BEGIN = "<!-- results: written by `make scores` -->"
END = "<!-- end of results -->"
_SMAX_MARKS = (100_000, 200_000, 300_000, 500_000, 1_000_000, 2_000_000, 5_000_000)
_SEEDS = [f"seed {seed}" for seed in SEEDS]
_HEADER = ["row", "env", "learner", "steps", *_SEEDS, "median", "target", "verdict"]


def table(folder: Path) -> str:
    lines = [_HEADER, ["---"] * len(_HEADER), *(_cells(row, folder) for row in ROWS.values())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cells(row: Row, folder: Path) -> list[str]:
    def shown(score: float) -> str:
        return row.form.format(score).replace("-", "−")

    results = [Trial(row, seed, folder).result() for seed in row.seeds]
    done = [result for result in results if result]
    middle, verdict = "", "**unmeasured**"
    if len(done) == len(results):
        middle = shown(score := median(result.score for result in done))
        verdict = "" if row.target is None else "met" if row.meets(score) else "**missed**"
        middle += " (one seed)" * (len(done) == 1)
    steps = row.flags.get("steps") or (done[0].steps if done else None)
    return [
        f"`{row.name}`",
        row.env,
        row.learner,
        f"{steps:,}" if steps else "",
        *(shown(result.score) if result else "" for result in results),
        *[""] * (len(SEEDS) - len(results)),
        middle,
        "none" if row.target is None else f"{row.bound} {shown(row.target)}",
        verdict,
    ]


def smax_win_rates(folder: Path) -> str:
    """A table of the battles won in training, in the tenth of the steps before each mark."""
    trial = Trial(ROWS["smax-mappo"], 0, folder)
    if not (result := trial.result()):
        return ""
    steps, won, played = metrics.read(trial.run / "metrics.csv")["won"]["ally_0"].T
    marks = [mark for mark in _SMAX_MARKS if mark <= result.steps]
    spans = [(0.9 * mark < steps) & (steps <= mark) for mark in marks]
    lines = [
        ["SMAX 2s3z: steps", *(f"{mark:,}" for mark in marks)],
        ["---"] * (1 + len(marks)),
        ["won in training", *(f"{won[span].sum() / played[span].sum():.1%}" for span in spans)],
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw(folder: Path, path: Path) -> bool:
    """A panel for each env. Whether there was anything to draw."""
    envs: dict[str, dict[str, LearningCurves]] = defaultdict(dict)
    for row in ROWS.values():
        trials = [Trial(row, seed, folder) for seed in row.seeds]
        if runs := [Run.open(trial.run) for trial in trials if trial.result()]:
            title = f"{row.env}, {row.curve}" if row.curve else row.env
            envs[title][row.learner] = LearningCurves.of(runs, row.curve or "*")
    if envs:
        picture, grid = plots.panels(len(envs))
        for axes, (title, groups) in zip(grid, envs.items(), strict=True):
            plots.legend(axes, figure.draw_curves(axes, groups), figure.labels(groups))
            axes.set_ylabel("return while training")
            axes.set_title(title, fontsize="small")
        plots.save(picture, path)
    return bool(envs)


def write(page: Path, results: str) -> None:
    """Put `results` between the page's markers, which are added if it lacks them."""
    text = page.read_text("utf-8") if page.exists() else "# Scores\n"
    before, _, rest = text.partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    page.write_text(f"{before.rstrip()}\n\n{BEGIN}\n\n{results}\n\n{END}{after}", "utf-8")
