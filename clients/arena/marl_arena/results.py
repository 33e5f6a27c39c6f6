"""What the commands return. The fields are the keys of `--json`."""

from dataclasses import dataclass

import numpy as np

from marl.batch import Array


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval, which one episode cannot bound."""

    mean: float
    low: float | None
    high: float | None


def estimate_mean(values: Array) -> Estimate:
    from scipy.special import stdtrit  # Slow to import, and agent processes never need it.

    mean, count = float(values.mean()), len(values)
    if count < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count))
    return Estimate(mean, mean - margin, mean + margin)


@dataclass(frozen=True)
class Evaluation:
    env: str
    episodes: int
    voided: int
    """The further episodes that the env spoilt. Their returns do not count."""
    steps: int
    seconds: float
    """Of play, without start-up."""
    returns: dict[str, Estimate]
    """By seat."""
    total: Estimate
    """Of the sum of the seats' returns."""


@dataclass(frozen=True)
class Learner:
    seats: list[str]
    algo: str
    pid: int | None
    device: str | None
    updates: int


@dataclass(frozen=True)
class Team:
    seats: list[str]
    rows: int
    """In its table; 0 if no member asked for one."""


@dataclass(frozen=True)
class Training:
    run: str
    """The run's folder."""
    steps: int
    episodes: int
    voided: int
    """The further episodes that the env spoilt."""
    seconds: float
    """Of play, without start-up."""
    learners: list[Learner]
    teams: list[Team]
    evaluation: Evaluation | None
    """On seeds unseen in training. None if a `remote` player was not a built-in learner."""
    best: int
    """The step of RUN@best."""


@dataclass(frozen=True)
class Group:
    runs: list[str]
    steps: int
    """As far as all of the runs go."""
    final: Estimate
    """Over the runs, of the return in the last tenth of those steps."""


@dataclass(frozen=True)
class Comparison:
    out: str
    """The picture."""
    groups: dict[str, Group]
    """By name."""
