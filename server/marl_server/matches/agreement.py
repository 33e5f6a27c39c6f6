"""Settling, from its members' `Ready` messages, which table a team has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from marl import spaces
from marl.description import Api, Seat, alike
from marl.errors import InputError
from marl.experience.feed import Layout
from marl.v1 import play_pb2 as pb
from marl.wire.lessons import decode_layout

_EXTRA_DIMENSIONS, _EXTRA_VALUES = 16, 2**24


@dataclass(frozen=True)
class Agreement:
    capacity: int
    warmup: int
    priority_exponent: float
    layout: Layout


def agree(requests: Mapping[str, pb.LessonRequest], seats: Sequence[Seat], api: Api) -> Agreement:
    """The table for these seats. `requests` are by the first seat of the member that made each."""
    wishes = {member: _wish(member, request, api) for member, request in requests.items()}
    (first, wanted), *_ = wishes.items()
    extras: dict[str, tuple[int, ...]] = {}
    for member, wish in wishes.items():
        if theirs := _unmet(wanted, wish):
            raise InputError(
                f"{first} and {member} share a table, but one wants {theirs} and the other "
                f"{_unmet(wish, wanted)}. Give them the same, or put them in different teams, "
                "as --no-share does."
            )
        for name, shape in wish.layout.extras.items():
            if extras.setdefault(name, shape) != shape:
                raise InputError(
                    f"{member} wants the extra {name!r} with the shape {shape}, "
                    f"but a teammate wants {extras[name]}"
                )
    if not wanted.layout.joint:
        require_alike(seats)
    return replace(wanted, layout=replace(wanted.layout, extras=extras))


def require_alike(seats: Sequence[Seat]) -> None:
    for seat in seats[1:]:
        if not alike(seats[0], seat):
            both = ", and ".join(
                f"{one.name} observes {spaces.brief(one.observation_space)} and acts in "
                f"{spaces.brief(one.action_space)}"
                for one in (seats[0], seat)
            )
            raise InputError(
                f"a team with unequal spaces cannot share a table: {both}. "
                "Put them in different teams."
            )


def _unmet(wish: Agreement, other: Agreement) -> str:
    """The terms of one wish that the other does not share."""
    own, others = _terms(wish), _terms(other)
    if 1 in (wish.layout.n_step, other.layout.n_step):
        del own["gamma"]  # A table of single moves has none.
    return ", ".join(f"{name}={value}" for name, value in own.items() if value != others[name])


def _terms(wish: Agreement) -> dict[str, object]:
    """What teammates must agree on."""
    terms = {**vars(wish.layout), **vars(wish)}
    return {name: value for name, value in terms.items() if name not in ("layout", "extras")}


def _wish(member: str, request: pb.LessonRequest, api: Api) -> Agreement:
    if not request.batch_size or not request.table.capacity:
        raise InputError(f"{member} asks for lessons with a batch_size or a capacity of 0")
    if not (math.isfinite(request.rate) and request.rate >= 0):
        raise InputError(f"{member} asks for lessons at the rate {request.rate}; give 0 or more")
    table, layout = request.table, decode_layout(request.table)
    if not 0 <= layout.gamma <= 1:
        raise InputError(f"{member} asks for gamma={layout.gamma}; give from 0 to 1")
    for name, shape in layout.extras.items():
        if len(shape) > _EXTRA_DIMENSIONS or math.prod(filter(None, shape)) > _EXTRA_VALUES:
            raise InputError(
                f"{member} asks to store the extra {name[:100]!r}, but a row of one has at most "
                f"{_EXTRA_DIMENSIONS} dimensions and {_EXTRA_VALUES:,} values"
            )
    if layout.joint and (api == "aec" or layout.n_step > 1):
        raise InputError(
            f"{member} asks for a joint table, which needs n_step=1 and an env whose seats move "
            "at the same time"
        )
    return Agreement(table.capacity, table.warmup, table.priority_exponent, layout)
