"""The `Agent` interface and its arguments. Built-in learners use it as a user's own would."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from marl import actions
from marl.batch import Array, Batch
from marl.description import Names, Seat, alike
from marl.errors import InputError
from marl.replay.preprocessing import View
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The arguments of an agent's constructor: its seats, the match, and its settings."""

    seats: Mapping[str, Seat]
    """The agent's own seats, by name."""
    teammates: Mapping[str, Seat] = field(default_factory=dict)
    sides: tuple[Names, ...] = ()
    """All the env's seats, grouped by who wins together."""
    state_space: Space | None = None
    """The space of `Rows.state`, if the match grants it."""
    copies: int = 1
    steps: int | None = None
    """The match's budget of steps, if it has one."""
    seed: int = 0
    """For the agent's own generators. No two players of a match get the same."""
    training: bool = False
    """Whether to explore and learn."""
    pipeline: bool = False
    """Whether the match is pipelined, so that an on-policy learner should update while it acts."""
    device: str = "cpu"
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def seat(self) -> Seat:
        """The first seat, for an agent that treats all its seats alike. They must be alike."""
        first, *others = self.seats.values()
        for other in others:
            if not alike(first, other):
                raise InputError(
                    f"one agent cannot hold {first.name} and {other.name}: their spaces differ"
                )
        return first


@dataclass(frozen=True)
class Decision:
    """Actions, with per-row data that is not for the env."""

    actions: Batch
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Numbers with a row per action, such as log-probabilities. They return in `Transitions`."""
    resign: Array | None = None
    """bool: the rows that give up their episode. Their actions are ignored."""


@dataclass(frozen=True, kw_only=True)
class LessonRequest:
    """The minibatches that an off-policy agent wants, and the replay buffer to sample.

    Teammates that ask for lessons must agree on all but `batch_size`, `rate` and `extras`, and on
    their `Agent.view`.
    """

    batch_size: int = 256
    """The rows in a lesson, or its sequences."""
    rate: float = 1.0
    """Lessons per transition that this agent adds. Fractions carry over."""
    capacity: int = 100_000
    warmup: int = 1_000
    """The rows that the table must have been given before the first lesson."""
    priority_exponent: float = 0.0
    """Rows are drawn in proportion to priority ** this; 0 draws uniformly."""
    n_step: int = 1
    """The moves that a transition spans, unless its trajectory ends first."""
    gamma: float = 0.99
    """Discounts the rewards within a transition. Ignored if it spans one move."""
    joint: bool = False
    """One row per step, with the whole team side by side. For a parallel env; see `Lesson`."""
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The extras to store, each with the shape of one row. NaN where a member gave none."""
    sequence_length: int = 0
    """Draws sequences: this many steps of one trajectory, from the drawn transition on. 0 draws
    single steps. It needs an `n_step` of 1; see `Lesson.valid`."""
    burn_in: int = 0
    """How many steps before the drawn transition a sequence has too, to warm up a memory."""
    state: bool = False
    """Whether a joint table stores the env's global state. The match must grant it."""


@dataclass(frozen=True)
class Lesson:
    """A minibatch sampled from the team's replay buffer."""

    transitions: Transitions
    """From a joint table, those of the agent's first seat, with the state if it is stored."""
    probabilities: Array | None = None
    """Each row's sampling probability, or each sequence's; None if sampling is uniform."""
    shared: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    """The latest `Report.shared` of each teammate, by its first seat."""
    joint: Mapping[str, Transitions] = field(default_factory=dict)
    """From a joint table: the same steps for each of the team's seats, in the env's order."""
    present: Mapping[str, Array] = field(default_factory=dict)
    """From a joint table: the rows in which each seat acted. In the others it is all zeros."""
    valid: Array | None = None
    """bool [sequences, burn_in + sequence_length]; None for single steps. The lesson's rows are
    these steps, one sequence after another, and the drawn transition is at `burn_in`. A step is not
    valid, and its row is zeros, before and after what the table holds of that trajectory."""


class Deferred(Mapping[str, Value]):
    """A report's metrics or shared tensors, left on a device until they are first looked at."""

    def __init__(self, read: Callable[[], Mapping[str, Value]]) -> None:
        self._read = read

    @cached_property
    def _values(self) -> Mapping[str, Value]:
        return self._read()

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Report:
    """The result of an update: metrics, new priorities, and tensors for teammates."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    """Such as losses. Means over a few ticks are logged."""
    updates: int = 1
    """The gradient steps taken."""
    priorities: Array | None = None
    """New priorities for the lesson's rows, or one for each of its sequences."""
    shared: Mapping[str, Array] = field(default_factory=dict)
    """Small tensors for teammates."""


class Agent:
    """Plays one or more seats. Override `act`; a learner overrides any of the rest.

    In each turn, `remember` and then `act` are called once for each seat that has something for
    them. The actions are sent, and `learn` is called on each lesson while the envs step. Unless
    `setup.training`, only `act` is called.
    """

    setup: Setup
    lessons: LessonRequest | None = None
    """Set this to have `learn` called with minibatches from the team's replay buffer."""
    view: View | None = None
    """Set this to preprocess all observations, in rows, transitions and lessons alike."""
    declared_settings: ClassVar[Mapping[str, Any] | None] = None
    """Set this to the class's settings and their defaults. `setup.settings` then has them all, and
    any other is refused."""
    step: int = 0
    """The match's step count, set before each turn. With `setup.steps` it drives schedules."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def act(self, rows: Rows) -> Batch | Decision:
        """One action for each row. All the rows are of one seat, and all need an action."""
        raise NotImplementedError(f"{type(self).__name__} must define act(self, rows)")

    def probabilities(self, rows: Rows) -> Array:
        """The chance of each discrete action in these rows, laid out as a mask is.

        It changes nothing, not even a memory. `marl eval --exploitability` needs it.
        """
        raise InputError(
            f"{type(self).__name__} has no probabilities for its actions. A class gives them by "
            "defining probabilities(self, rows)."
        )

    def remember(self, transitions: Transitions) -> Report | None:
        """Take in the agent's own new experience. An on-policy learner updates here."""
        return None

    def learn(self, lesson: Lesson) -> Report | None:
        """Update from one minibatch. An off-policy learner updates here."""
        return None

    def finish_update(self) -> Report | None:
        """Wait for an update that runs in the background, and report it.

        It is called before `save` if `setup.pipeline`, and must change nothing that is played.
        """
        return None

    def save(self) -> Mapping[str, bytes]:
        """The agent's state, by file name. What playing needs has a name that begins "weights"."""
        return {}

    def load(self, state: Mapping[str, bytes]) -> None:
        """Restore the state that `save` returned. Unless training, that may be only the weights."""


class RandomAgent(Agent):
    """Uniform over the legal actions."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._rng = np.random.default_rng(setup.seed)

    def act(self, rows: Rows) -> Batch:
        seat = self.setup.seats[rows.seat]
        legal = actions.binding(seat, rows).mask
        return actions.sample(seat.action_space, len(rows), legal, self._rng)

    def probabilities(self, rows: Rows) -> Array:
        seat = self.setup.seats[rows.seat]
        return actions.uniform(seat.action_space, len(rows), actions.binding(seat, rows).mask)
