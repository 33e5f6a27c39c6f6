"""Settling, from its members' `Ready` messages, which table a team has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from marl import spaces
from marl.description import Seat
from marl.errors import InputError, UnsupportedError
from marl.v1 import play_pb2 as pb


@dataclass(frozen=True)
class Agreement:
    capacity: int
    warmup: int
    priority_exponent: float
    extras: dict[str, tuple[int, ...]]


def agree(requests: Mapping[str, pb.LessonRequest], seats: Sequence[Seat]) -> Agreement:
    """The table for these seats. `requests` are by the first seat of the member that made each."""
    (first, wanted), *_ = requests.items()
    extras: dict[str, tuple[int, ...]] = {}
    for member, request in requests.items():
        _check(member, request)
        for name in ("capacity", "warmup", "priority_exponent"):
            if (ours := getattr(request.table, name)) != (theirs := getattr(wanted.table, name)):
                raise InputError(
                    f"{first} and {member} share a table, but one wants {name}={theirs} and the "
                    f"other {name}={ours}. Give them the same, or put them in different teams."
                )
        for extra in request.table.extras:
            if extras.setdefault(extra.name, tuple(extra.shape)) != tuple(extra.shape):
                raise InputError(
                    f"{member} wants the extra {extra.name!r} with the shape {tuple(extra.shape)}, "
                    f"but a teammate wants {extras[extra.name]}"
                )
    require_alike(seats)
    table = wanted.table
    return Agreement(table.capacity, table.warmup, table.priority_exponent, extras)


def require_alike(seats: Sequence[Seat]) -> None:
    for seat in seats[1:]:
        if not seats[0].is_like(seat):
            both = ", and ".join(
                f"{one.name} observes {spaces.brief(one.observation_space)} and acts in "
                f"{spaces.brief(one.action_space)}"
                for one in (seats[0], seat)
            )
            raise InputError(
                f"a team with unequal spaces cannot share a table: {both}. "
                "Put them in different teams."
            )


def _check(member: str, request: pb.LessonRequest) -> None:
    if not request.batch_size or not request.table.capacity:
        raise InputError(f"{member} asks for lessons with a batch_size or a capacity of 0")
    if not (math.isfinite(request.rate) and request.rate >= 0):
        raise InputError(f"{member} asks for lessons at the rate {request.rate}; give 0 or more")
    if request.table.n_step > 1 or request.table.joint or request.table.HasField("view"):
        raise UnsupportedError("this server has no n-step tables, joint tables or views")
