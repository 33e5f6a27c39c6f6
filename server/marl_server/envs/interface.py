"""The interface to an env's copies: apply actions to some of them, and get the rows that follow.

Nothing above it knows whether an env is AEC, parallel, Gymnasium or batched.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from marl import batch
from marl.actions import sample
from marl.batch import Array, Batch
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.rows import Rows
from marl.v1 import env_pb2
from marl.wire.envs import decode_kwargs

Factories: TypeAlias = Mapping[str, str | Callable[..., Any]]
"""The operator's own envs, by id: a reference for `references.load`, or the factory itself."""

ENDLESS_STEPS = 10_000
"""An episode this long, in an env that declares no time limit, may never end."""
ENDLESS = (
    f"it has not ended after {ENDLESS_STEPS:,} steps, and the env declares no time limit. If it "
    "may never end, give --max-episode-steps."
)
COMMAND, REMOTE = "cmd:", "remote"
"""In place of a factory: a simulator that the server starts, and one that connects by itself."""


def is_simulator(source: str) -> bool:
    return source == REMOTE or source.startswith(COMMAND)


def about_env(id: str, text: str) -> str:
    return f"env {id!r}{',' if text.startswith('episode') else ':'} {text}"


class CopiesLostError(ArenaError):
    """None of some copies' episodes can finish, and the copies must be built anew."""


@dataclass(frozen=True)
class EnvConfig:
    """All that a worker needs to build an env."""

    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """From a client, so never a path or a module to load."""
    factories: Factories = field(default_factory=dict)
    grant_info: bool = False
    grant_state: bool = False
    fast: bool = True
    """Whether the env's fast form may stand in for it, where one applies."""
    voids: bool = False
    """Whether an env's exception only voids its episode. If not, it is raised."""
    max_episode_steps: int | None = None
    ignore_action_masks: bool = False
    diagnoses: bool = False
    """For `marl check`: leave the global generators alone, and warn of harmless things too."""

    @classmethod
    def of(cls, env: env_pb2.Env, factories: Mapping[str, str], **options: bool) -> Self:
        return cls(
            env.id,
            decode_kwargs(env),
            factories,
            max_episode_steps=env.max_episode_steps or None,
            ignore_action_masks=env.ignore_action_masks,
            **options,
        )


@dataclass(frozen=True)
class EpisodeSchedule:
    """Which episodes some consecutive copies of a match play."""

    seed: int
    stride: int
    """The copies in the whole match. Episode k is on copy k % stride, and k + stride follows it."""
    first: Array
    """int64. The first episode of each copy, in order of copy."""
    episodes: int | None = None
    """No episode from this number on is played. A copy that has none left gives no rows."""
    fixed: Array | None = None
    """int64. Each episode's seed, if they are not to be derived from `seed`."""

    def seeds(self, episodes: Array) -> Array:
        """The env's seed for each episode. Those derived are below 2³¹, and never repeat."""
        if self.fixed is not None:
            return self.fixed.take(episodes, mode="clip")  # Some are asked for beyond the budget.
        key = hashlib.sha256(f"episodes {self.seed}".encode()).digest()
        bits = np.uint64((1 << 31) - 1)
        mixed = episodes.astype(np.uint64)
        for offset in np.frombuffer(key, "<u4")[:3]:  # Each line permutes the 31-bit numbers.
            mixed = ((mixed + offset) * np.uint64(0x2C1B3C6D)) & bits
            mixed ^= mixed >> np.uint64(15)
        return mixed.astype(np.int64)


class Actions(NamedTuple):
    """One seat's actions, already checked."""

    copy: Array
    """Ascending, and numbered within the whole match, as in `Rows.copy`."""
    action: Batch


def merged_actions(parts: Sequence[Actions]) -> Actions:
    """The actions for several sets of copies, in order of copy."""
    if len(parts) == 1:
        return parts[0]
    copy, action = batch.concatenate([tuple(part) for part in parts])
    return Actions(*batch.take((copy, action), copy.argsort(kind="stable")))


@dataclass(slots=True)
class Episodes:
    """Episodes that have finished, in order of copy."""

    episode: Array
    """int64."""
    length: Array
    """int64. The steps that each took."""
    returns: Array
    """float64 [episodes, seats]."""
    rounding: Array
    """float64. A bound on the rounding error in each episode's returns; 0 if none is known."""
    infos: dict[tuple[str, str], Array] = field(default_factory=dict)
    """float64. The numbers in the last info, by seat and name; NaN where an episode had none."""


@dataclass(slots=True)
class StepResult:
    rows: dict[str, Rows]
    """The seats that have rows, in the env's order. They may share columns, so write to none."""
    steps: int = 0
    """How many copies were stepped."""
    finished: Episodes | None = None
    voided: dict[int, str] = field(default_factory=dict)
    """The episodes that cannot finish, each with the reason."""
    more: bool = False
    """Whether `start` has left copies for its next call, so that no call takes long."""
    warnings: dict[str, str] = field(default_factory=dict)
    """As in `Match.warnings`: all so far."""


class EnvCopies(Protocol):
    """A vectorised env. A copy that finishes an episode is reset within the same call."""

    def start(self) -> StepResult:
        """Reset the copies that have no episode: all at first, and later those that were voided."""

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        """Step the copies that have actions. Each has one for every seat that it waits for."""

    def close(self) -> None: ...


def random_actions(
    env: EnvDescription, result: StepResult, rng: np.random.Generator
) -> dict[str, Actions]:
    """Uniform legal actions for the rows that need them."""
    return {
        rows.seat: Actions(
            rows.copy, sample(env.seats[rows.seat].action_space, len(rows), rows.mask, rng)
        )
        for rows in filter(None, map(Rows.acting, result.rows.values()))
    }
