"""What the commands return. The fields are the keys of `--json`."""

from dataclasses import dataclass, field

import numpy as np

from marl.batch import Array


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval. With one value there is no interval."""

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
    """The result of `evaluate`."""

    env: str
    episodes: int
    voided: int
    """Episodes that were abandoned because the env failed. Their returns do not count."""
    steps: int
    seconds: float
    """The time spent playing, without start-up."""
    returns: dict[str, Estimate]
    """Each seat's mean return."""
    total: Estimate
    """The mean of the sum of the seats' returns."""
    warnings: list[str] = field(default_factory=list)
    """Why the result may not be what was wanted."""
    exploitability: float | None = None
    """If asked for: what a seat gains on average by a best response, which is 0 at equilibrium."""


@dataclass(frozen=True)
class LearnerSummary:
    """One learner's process, and how many updates it made."""

    seats: list[str]
    algo: str
    pid: int | None
    device: str | None
    updates: int


@dataclass(frozen=True)
class TeamSummary:
    """Seats that share a replay buffer."""

    seats: list[str]
    rows: int
    """The rows in its table; 0 if no member asked for one."""


@dataclass(frozen=True)
class Training:
    """The result of `train`."""

    run: str
    """The run's folder."""
    steps: int
    episodes: int
    voided: int
    """Episodes that were abandoned because the env failed."""
    seconds: float
    """The time spent playing, without start-up."""
    learners: list[LearnerSummary]
    teams: list[TeamSummary]
    evaluation: Evaluation | None
    """On seeds unseen in training. None if it was skipped, or a player cannot be rerun."""
    best: int
    """The step of RUN@best."""
    warnings: list[str] = field(default_factory=list)
    """Why the result may not be what was wanted. The evaluation's are among them."""
    resumed_from: int = 0
    """The step at which `seconds` began."""


@dataclass(frozen=True)
class Aggregate:
    """One measure over several runs."""

    values: list[float | None]
    """Each run's, in order; None for one that lacks it."""
    mean: float
    iqm: float
    """The interquartile mean, which leaves out the lowest and the highest quarter."""
    low: float | None
    """With `high`, a 95% bootstrap interval for `iqm`. With under three runs there is none."""
    high: float | None


@dataclass(frozen=True)
class Trainings:
    """The result of `train` with `seeds`."""

    out: str
    """The folder of the runs."""
    runs: list[Training]
    """Those that finished."""
    evaluation: Aggregate | None
    """Of their evaluations' totals."""
    failures: dict[str, str]
    """The error of each of the others, by its folder."""
    warnings: list[str]


@dataclass(frozen=True)
class GroupSummary:
    """Runs that `compare` averages over."""

    runs: list[str]
    steps: int
    """The length of the shortest run."""
    final: Estimate
    """The mean over the runs of the return in the last tenth of those steps."""
    training: Aggregate
    """Of that same return."""
    evaluation: Aggregate | None
    """Of the mean return in the closing evaluation. None if no run has one."""
    checkpoints: dict[int, Aggregate]
    """Of the mean return at each step at which all the runs were scored."""


@dataclass(frozen=True)
class Probability:
    """An estimate and its 95% interval. With under three runs in a group there is no interval."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Improvement:
    """The probability that a run of `group` has a higher return than one of `over`."""

    group: str
    over: str
    training: Probability
    evaluation: Probability | None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    out: str
    """The picture's file."""
    groups: dict[str, GroupSummary]
    """By the names that they were given."""
    warnings: list[str] = field(default_factory=list)
    """Why the comparison may mislead."""
    table: str | None = None
    """The CSV file, unless another file was in its way."""
    improvements: list[Improvement] = field(default_factory=list)
    """Of each group over each later one."""
