"""An env's description: its seats, their spaces, and their roles and sides."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from marl.errors import NotFoundError, suggestion
from marl.spaces import Space, brief

Api: TypeAlias = Literal["parallel", "aec", "gymnasium"]
Names: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Seat:
    """One agent name of an env."""

    name: str
    index: int
    """Its position among the env's seats, which `Transitions.seat` holds."""
    observation_space: Space
    action_space: Space
    masked: bool = False
    """Whether its rows have a mask of legal actions."""
    advisory_mask: bool = False
    """Whether that mask is only advice, as Taxi's is: an action outside it is still legal."""
    action_names: Names = field(default=(), compare=False)
    """What a person calls each Discrete action, in order. Empty if the env does not name them."""


def alike(one: Seat, other: Seat) -> bool:
    """Whether one network, or one table, can serve both seats."""
    return (
        one.observation_space == other.observation_space
        and one.action_space == other.action_space
        and one.masked == other.masked
    )


def carries_over(then: Seat, now: Seat) -> bool:
    """Whether what was learnt in one seat can play the other, which may have gained masks."""
    return alike(replace(then, masked=then.masked or now.masked), now)


@dataclass(frozen=True)
class EnvDescription:
    """See `EnvDescription` in env.proto."""

    id: str
    kwargs: Mapping[str, Any]
    api: Api
    seats: Mapping[str, Seat]
    roles: tuple[Names, ...]
    sides: tuple[Names, ...]
    sides_known: bool
    hides_information: bool
    state_space: Space | None
    fast: bool = False
    max_episode_steps: int | None = None
    has_time_limit: bool = False
    batched: bool = False
    weak_seeds: bool = False
    max_copies: int | None = None


def describe_spaces(seat: Seat) -> str:
    """Exported models store this text, so it must not change."""
    return f"{brief(seat.observation_space)} -> {brief(seat.action_space)}"


def select_seats(globs: Iterable[str], names: Sequence[str]) -> Names:
    """The names that match any glob, in their own order. A comma separates two globs."""
    chosen: set[str] = set()
    for text in globs:
        for glob in [text] if text in names else map(str.strip, text.split(",")):
            found = [glob] if glob in names else [n for n in names if fnmatchcase(n, glob)]
            if not found:
                raise NotFoundError(f"no seat matches {glob!r}.{suggestion(glob, names)}")
            chosen.update(found)
    return tuple(name for name in names if name in chosen)
