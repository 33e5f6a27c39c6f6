"""Works out an env's seats, spaces, roles and sides, by building it and resetting it."""

import contextlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from marl import spaces
from marl.description import EnvDescription, Names, Seat, alike
from marl.errors import InputError, suggestion
from marl.spaces import Space
from marl.wire.spaces import decode_space, encode_space
from marl_server.envs.adapters import Agent, ApiViolation, EnvAdapter, Info, layers
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.facts import EnvFacts, facts_of
from marl_server.envs.interface import EnvConfig
from marl_server.envs.masks import MASK, flat_mask, mask_method, observes_mask


def examine(builder: EnvBuilder, config: EnvConfig) -> tuple[EnvDescription, list[Agent]]:
    """The env's description, and its own id for each seat."""
    facts = builder.entry.facts
    with builder.first_use():
        adapter = builder.build()
        with contextlib.closing(adapter.env):
            detector = _MaskDetector()
            adapter.reset(0, detector)
            has_mask = detector.info_has_mask or (
                not config.ignore_action_masks and _method_gives_masks(adapter, detector.movers)
            )
            seats = _seats(adapter, has_mask)
            state_space = _state_space(adapter)
            has_time_limit = any(map(_limits_time, layers(adapter.env)))
            declared = _metadata(adapter).get("sides")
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
        max_episode_steps=config.max_episode_steps,
        has_time_limit=has_time_limit or config.max_episode_steps is not None,
    )
    return description, list(seats)


class _MaskDetector:
    """A `StepListener` for a reset, which alone shows whether masks come in the info."""

    def __init__(self) -> None:
        self.info_has_mask = False
        self.movers: list[Agent] = []

    def on_warning(self, cause: str, text: str) -> None:
        """It will be given again in play."""

    def on_reward(self, agent: Agent, reward: Any) -> None:
        """Rewards say nothing of masks."""

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        self.info_has_mask |= MASK in (info or {})
        self.movers.append(agent)


def _method_gives_masks(adapter: EnvAdapter, movers: Sequence[Agent]) -> bool:
    """Whether it has an `action_masks()` that fits. A wrapper may have changed the actions."""
    try:
        mask_of, own = mask_method(adapter), adapter.spaces()
        return mask_of is not None and all(
            len(flat_mask(mask_of(agent))) == spaces.mask_size(own[agent][1]) for agent in movers
        )
    except Exception:  # The env still works without masks, and a match warns of that.
        return False


def _limits_time(layer: Any) -> bool:
    arguments = getattr(getattr(layer, "spec", None), "kwargs", {})
    return bool(
        isinstance(layer, TimeLimit)
        or isinstance(getattr(layer, "max_cycles", None), int)
        or arguments.get("max_num_frames_per_episode")
    )


def _metadata(adapter: EnvAdapter) -> Any:
    return getattr(adapter.env, "metadata", None) or {}


def _mask_is_advice(adapter: EnvAdapter) -> bool:
    """By the spec, and not by our id for the env, so that it holds for a user's wrapper too."""
    spec = getattr(layers(adapter.env)[-1], "spec", None)
    known = facts_of(str(getattr(spec, "id", ""))).advisory_mask
    return bool(_metadata(adapter).get("advisory_mask", known))


def _seats(adapter: EnvAdapter, has_mask: bool) -> dict[Agent, Seat]:
    """`has_mask` says that there are masks besides any in the observations."""
    seats: dict[Agent, Seat] = {}
    is_advice = _mask_is_advice(adapter)
    for index, (agent, (observation_space, action_space)) in enumerate(adapter.spaces().items()):
        require_hostable(observation_space, f"{agent}'s observation")
        require_hostable(action_space, f"{agent}'s action")
        given = has_mask or observes_mask(observation_space)
        masked = given and spaces.mask_size(action_space) > 0
        own = _portable(observation_space), _portable(action_space)
        seats[agent] = Seat(str(agent), index, *own, masked, advisory_mask=masked and is_advice)
    for name in (seat.name for seat in seats.values()):
        if name.encode(errors="replace").decode() != name:
            raise ApiViolation(f"its agent {name!r} needs a name that is valid Unicode")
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
