"""A group of runs that should differ only in their seeds: its returns, and how its runs differ."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from marl.batch import Array
from marl.description import EnvDescription, Names, select_seats
from marl.errors import InputError, NotFoundError
from marl.learners import ALGORITHMS
from marl_arena.results import Aggregate, GroupSummary, estimate_mean
from marl_arena.runs import metrics
from marl_arena.runs.episodes import Episodes
from marl_arena.runs.run import Run
from marl_arena.runs.statistics import aggregate

_POINTS = 50
_TRAINING_SETTINGS = ("steps", "copies", "teams", "pipeline", "grant_state")
_UNSET = "unset"
_OFF = ({_UNSET, "false"}, {_UNSET, "null"})

Globs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_runs(globs: Globs) -> list[Run]:
    """A folder that `--seeds` wrote stands for its runs."""
    runs: dict[Path, Run] = {}
    for pattern in [globs] if isinstance(globs, str | os.PathLike) else globs:
        text = str(Path(pattern).expanduser())
        matches = [text] if Path(text).is_dir() else sorted(glob.glob(text))  # noqa: PTH207
        found = [
            path
            for match in map(Path, matches)
            for path in ([match] if Run.is_named_by(str(match)) else Run.seeds_in(match))
        ]
        if not found:
            hint = ". Name whole runs: their checkpoints are compared too." * ("@" in text)
            raise NotFoundError(f"no run matches {os.fspath(pattern)!r}{hint}")
        for path in found:
            runs.setdefault(path.resolve(), Run.open(path))
    if not runs:
        raise InputError("a group needs at least one run")
    return list(runs.values())


@dataclass(frozen=True)
class LearningCurves:
    """Several runs' returns at the same steps, as far as the shortest run goes."""

    steps: Array
    returns: Array
    """[runs, steps]"""
    last_step: int

    @classmethod
    def of(cls, runs: Sequence[Run], seat: str = "*") -> Self:
        """Their returns in training."""
        series = [_returns(run, seat) for run in runs]
        last = min(sums[:, 0].max() for seats in series for sums in seats)
        span = last / _POINTS
        means = [
            [metrics.means(sums[sums[:, 0] <= last], span) for sums in seats] for seats in series
        ]
        if not all(len(steps) for seats in means for steps, _ in seats):
            raise InputError(f"{runs[0].path} and the runs beside it have no steps in common")
        # Where episodes end together, many spans are empty, so the first run's steps are used.
        steps = means[0][0][0]
        totals = [sum(np.interp(steps, *points) for points in seats) for seats in means]
        return cls(steps, np.array(totals), int(last))

    def final(self) -> Array:
        """Each run's mean return over the last tenth of the steps."""
        return np.asarray(self.returns[:, self.steps >= 0.9 * self.steps[-1]].mean(axis=1))


def summarise(runs: Sequence[Run], curves: LearningCurves, seat: str) -> GroupSummary:
    training = aggregate(curves.final().tolist())
    assert training
    return GroupSummary(
        runs=[str(run.path) for run in runs],
        steps=curves.last_step,
        final=estimate_mean(curves.final()),
        training=training,
        evaluation=aggregate([_mean_return(run.last_evaluation(), seat) for run in runs]),
        checkpoints=_checkpoints(runs, seat),
    )


def _checkpoints(runs: Sequence[Run], seat: str) -> dict[int, Aggregate]:
    """Only those that every run has, or else a curve would jump where a run drops out."""
    found = {}
    for step in sorted(set.intersection(*(set(run.scores()) for run in runs))):
        values = [_mean_return(run.validation(step), seat) for run in runs]
        if None not in values and (over_runs := aggregate(values)):
            found[step] = over_runs
    return found


def _mean_return(matches: Sequence[Episodes], seat: str) -> float | None:
    """Summed over the seats. Each is taken from a match in which its own agent played it."""
    if not matches:
        return None
    total = 0.0
    for name in select_seats([seat], list(matches[0].returns)):
        match = next((m for m in matches if name not in m.random_seats), matches[0])
        total += float(match.returns[name].mean())
    return total


def _returns(run: Run, seat: str) -> list[Array]:
    """For each of the seats, its returns, as in a `metrics.Series`."""
    by_seat = metrics.read(run.metrics).get(metrics.RETURN, {})
    if not by_seat:
        raise InputError(f"{run.path} has no finished episode yet")
    return [by_seat[name] for name in select_seats([seat], list(by_seat))]


def env_of(run: Run) -> str:
    """The env with its arguments, as text that is equal where they are."""
    limit = {"max_episode_steps": run.env.max_episode_steps} if run.env.max_episode_steps else {}
    arguments = sorted({**run.env.kwargs, **limit}.items())
    return ", ".join([run.factory or run.env.id, *(f"{k}={_shown(v)}" for k, v in arguments)])


def opposes(env: EnvDescription, seat: str = "*") -> bool:
    """Whether some of the seats in `seat` are known to play against others of them."""
    return env.sides_known and len(_sides(env, seat)) > 1


def has_learning_opponent(run: Run, seat: str) -> bool:
    """Whether a built-in learner plays against the seats in `seat`, as in self-play."""
    ours = {name for side in _sides(run.env, seat) for name in side}
    with run.reading_settings():
        return run.env.sides_known and any(
            player["agent"] in ALGORITHMS and not ours.issuperset(player["seats"])
            for player in run.settings.get("players", [])
        )


def _sides(env: EnvDescription, seat: str) -> list[Names]:
    chosen = set(select_seats([seat], list(env.seats)))
    return [side for side in env.sides if not chosen.isdisjoint(side)]


def differences(runs: Sequence[Run]) -> Iterator[str]:
    """Each setting in which the runs differ, with its values.

    One that a run does not record was off: it was not given, or its version did not have it.
    """
    alike = defaultdict(list)
    for run in runs:
        for owner, settings in _settings(run).items():
            alike[owner].append(settings)
    found: dict[str, str] = {}
    for each in alike.values():
        for name in dict.fromkeys(name for settings in each for name in settings):
            values = dict.fromkeys(settings.get(name, _UNSET) for settings in each)
            if len(values) > 1 and values.keys() not in _OFF:
                found.setdefault(name, f"{name} ({' or '.join(values)})")
    yield from found.values()


def _settings(run: Run) -> Mapping[tuple[str, ...], Mapping[str, str]]:
    """The run's own, as text; and each agent's, under its name and its first seat."""
    with run.reading_settings():
        players = run.settings.get("players", [])
        own = {key: run.settings[key] for key in _TRAINING_SETTINGS if key in run.settings}
        own["agents"] = {" ".join(player["seats"]): player["agent"] for player in players}
        owners = {(): own, **{(p["agent"], p["seats"][0]): p["settings"] for p in players}}
        shown = {who: {k: _shown(v) for k, v in each.items()} for who, each in owners.items()}
    shown[()] = {"env": env_of(run), **shown[()]}
    return shown


def _shown(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
