"""Works out an env's seats, spaces, roles and sides, by building it and resetting it."""

import contextlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import gymnasium

from marl import spaces
from marl.description import EnvDescription, Names, Seat, alike
from marl.errors import InputError, suggestion
from marl.spaces import Space
from marl.wire.spaces import decode_space, encode_space
from marl_server.envs.adapters import Agent, ApiViolation, EnvAdapter, Info
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.columns import MASK, observes_mask
from marl_server.envs.facts import EnvFacts


def examine(builder: EnvBuilder) -> tuple[EnvDescription, list[Agent]]:
    """The env's description, and its own id for each seat."""
    facts = builder.entry.facts
    with builder.first_use():
        adapter = builder.build()
        with contextlib.closing(adapter.env):
            detector = _MaskDetector()
            adapter.reset(0, detector)
            seats = _seats(adapter, detector.info_has_mask)
            state_space = _state_space(adapter)
            declared = (getattr(adapter.env, "metadata", None) or {}).get("sides")
        names = tuple(seat.name for seat in seats.values())
        sides = _known_sides(facts, names) if declared is None else _checked_sides(declared, names)
    apart = tuple((name,) for name in names)
    description = EnvDescription(
        id=builder.entry.id,
        kwargs=builder.kwargs,
        api=adapter.api,
        seats={seat.name: seat for seat in seats.values()},
        roles=apart if facts.separate_roles else _roles(list(seats.values())),
        sides=sides or apart,
        sides_known=sides is not None or len(names) == 1,
        hides_information=facts.hides_information,
        state_space=state_space,
    )
    return description, list(seats)


class _MaskDetector:
    """A `StepListener` for a reset, which alone shows whether masks come in the info."""

    info_has_mask = False

    def on_reward(self, agent: Agent, reward: Any) -> None:
        """Nothing is earned in a reset."""

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        self.info_has_mask |= MASK in (info or {})


def _seats(adapter: EnvAdapter, info_has_mask: bool) -> dict[Agent, Seat]:
    seats: dict[Agent, Seat] = {}
    for index, (agent, (observation_space, action_space)) in enumerate(adapter.spaces().items()):
        require_hostable(observation_space, f"{agent}'s observation")
        require_hostable(action_space, f"{agent}'s action")
        has_mask = info_has_mask or observes_mask(observation_space)
        masked = has_mask and spaces.mask_size(action_space) > 0
        seats[agent] = Seat(
            str(agent), index, _portable(observation_space), _portable(action_space), masked
        )
    if not seats:
        raise ApiViolation("it has no agents")
    if len({seat.name for seat in seats.values()}) < len(seats):
        raise ApiViolation(f"two of its agents have the same name: {list(seats)}")
    return seats


def _portable(space: Space) -> Space:
    """The space in Gymnasium's own classes: the server could not unpickle an env's subclass."""
    return decode_space(encode_space(space))


def require_hostable(space: Space, what: str) -> None:
    try:
        spaces.leaves(space)
    except InputError as error:
        raise ApiViolation(f"in {what}, {error}") from None


def _state_space(adapter: EnvAdapter) -> Space | None:
    """None unless the env both declares a state that can be hosted and gives it."""
    space = getattr(adapter.env, "state_space", None)
    if adapter.api == "gymnasium" or not isinstance(space, gymnasium.Space):
        return None
    try:
        spaces.leaves(space)
        adapter.env.state()
    except (InputError, NotImplementedError):
        return None
    return _portable(space)


def _roles(seats: Sequence[Seat]) -> tuple[Names, ...]:
    roles: list[list[Seat]] = []
    for seat in seats:
        for role in roles:
            if _stem(role[0].name) == _stem(seat.name) and alike(role[0], seat):
                role.append(seat)
                break
        else:
            roles.append([seat])
    return tuple(tuple(seat.name for seat in role) for role in roles)


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def _known_sides(facts: EnvFacts, names: Names) -> tuple[Names, ...] | None:
    match facts.sides:
        case None:
            return None
        case "together":
            return (names,)
        case "apart":
            return tuple((name,) for name in names)
        case globs_by_side:
            sides = (
                tuple(name for name in names if any(fnmatchcase(name, glob) for glob in globs))
                for globs in globs_by_side
            )
            return tuple(side for side in sides if side)


def _checked_sides(declared: Any, names: Names) -> tuple[Names, ...]:
    where = 'metadata["sides"]'
    if not isinstance(declared, list | tuple) or not all(
        isinstance(side, list | tuple | set | frozenset) for side in declared
    ):
        raise ApiViolation(f"{where} must be lists of agents, such as {[list(names)]}")
    sides = [[str(agent) for agent in side] for side in declared]
    listed = [name for side in sides for name in side]
    for name in listed:
        if name not in names:
            raise ApiViolation(
                f"{where} names {name!r}, which is no agent.{suggestion(name, names)}"
            )
    for name in names:
        if listed.count(name) != 1:
            raise ApiViolation(f"{where} must put {name!r} on exactly one side")
    return tuple(tuple(name for name in names if name in side) for side in sides if side)
