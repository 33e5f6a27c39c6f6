"""`marl describe RUN`: what a run is, what made it, and how its checkpoints did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_arena.results import Estimate, estimate_mean
from marl_arena.runs import provenance
from marl_arena.runs.episodes import Episodes
from marl_arena.runs.run import Run


@dataclass(frozen=True)
class MatchSummary:
    """One match of an evaluation."""

    episodes: int
    seed: int
    random_seats: Sequence[str]
    returns: dict[str, Estimate]
    total: Estimate


@dataclass(frozen=True)
class CheckpointSummary:
    step: int
    whole: bool
    """Whether it has more than weights, so that it can be resumed."""
    score: float | None
    validation: list[MatchSummary]
    """The matches behind the score."""
    evaluation: MatchSummary | None
    """The closing one, if training has ever ended here."""


@dataclass(frozen=True)
class RunDescription:
    """The fields are the keys of `--json`."""

    run: str
    env: str
    kwargs: Mapping[str, Any]
    max_episode_steps: int | None
    factory: str | None
    settings: Mapping[str, Any]
    provenance: list[provenance.Provenance]
    checkpoints: list[CheckpointSummary]
    best: int | None


def describe(run: Run) -> RunDescription:
    scores = run.scores()
    checkpoints = [
        CheckpointSummary(
            step,
            run.checkpoint(step).is_whole,
            scores.get(step),
            [*map(_summary, run.validation(step))],
            next(map(_summary, run.evaluation(step)), None),
        )
        for step in run.steps()
    ]
    return RunDescription(
        run=str(run.path),
        env=run.env.id,
        kwargs=run.env.kwargs,
        max_episode_steps=run.env.max_episode_steps,
        factory=run.factory,
        settings=run.settings,
        provenance=provenance.read(run.path),
        checkpoints=checkpoints,
        best=run.best() if checkpoints else None,
    )


def _summary(match: Episodes) -> MatchSummary:
    return MatchSummary(
        len(match.numbers),
        match.seed,
        match.random_seats,
        {seat: estimate_mean(returns) for seat, returns in match.returns.items()},
        estimate_mean(np.stack(list(match.returns.values()), axis=1).sum(axis=1)),
    )
