"""Works out an env's seats, spaces, roles and sides, by building it and resetting it."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeAlias

from marl import spaces
from marl.description import Api, EnvDescription, Names, Seat, alike
from marl.envs.action_names import action_names
from marl.envs.adapters import (
    Agent,
    ApiViolation,
    EnvAdapter,
    Info,
    layers,
    limits_time,
    state_space_of,
)
from marl.envs.batched import BatchedEnv
from marl.envs.masks import MASK, flat_mask, mask_method, observes_mask
from marl.errors import InputError, suggestion
from marl.spaces import Space
from marl.wire.spaces import decode_space, encode_space
from marl_server.envs.facts import EnvFacts, facts_of
from marl_server.envs.interface import EnvConfig

Spaces: TypeAlias = Mapping[Agent, tuple[Space, Space]]
"""Each agent's observation and action space."""

if TYPE_CHECKING:  # It imports PettingZoo, and the server describes its simulators itself.
    from marl_server.envs.builder import EnvBuilder


def examine(builder: "EnvBuilder", config: EnvConfig) -> tuple[EnvDescription, list[Agent]]:
    """The description of an env that is not batched, and its own id for each seat."""
    facts = builder.entry.facts
    with builder.first_use():
        adapter = builder.build()
        with contextlib.closing(adapter.env):
            detector = _MaskDetector()
            adapter.reset(0, detector)
            has_mask = detector.info_has_mask or (
                not config.ignore_action_masks and _method_gives_masks(adapter, detector.movers)
            )
            own = adapter.spaces()
            seats = _seats(adapter.env, own, masked=own if has_mask else ())
            state_space, has_time_limit = state_space_of(adapter), limits_time(adapter.env)
            config = replace(config, kwargs=builder.kwargs)
            env = _description(config, adapter.api, adapter.env, list(seats.values()), facts)
    state_space = None if state_space is None else _portable(state_space)
    has_time_limit |= env.has_time_limit
    return replace(env, state_space=state_space, has_time_limit=has_time_limit), list(seats)


def describe_batched(env: BatchedEnv, config: EnvConfig, masked: Collection[str]) -> EnvDescription:
    """`masked` is the agents that it gives masks, besides any in the observations."""
    agents = env.possible_agents
    if len(set(agents)) < len(agents):
        raise ApiViolation(f"two of its agents have the same name: {list(agents)}")
    own: Spaces = {
        agent: (env.observation_spaces[agent], env.action_spaces[agent]) for agent in agents
    }
    seats, facts = _seats(env, own, masked), EnvFacts(hides_information=env.hides_information)
    api: Api = "aec" if env.turn_based else "parallel"
    description = _description(config, api, env, list(seats.values()), facts)
    if env.state_space is not None:
        require_hostable(env.state_space, "the state")
    return replace(
        description,
        state_space=None if env.state_space is None else _portable(env.state_space),
        has_time_limit=env.has_time_limit or description.has_time_limit,
        batched=True,
        weak_seeds=env.weak_seeds,
    )


def _description(
    config: EnvConfig, api: Api, env: Any, seats: Sequence[Seat], facts: EnvFacts
) -> EnvDescription:
    names, declared = tuple(seat.name for seat in seats), _metadata(env).get("sides")
    sides = _known_sides(facts, names) if declared is None else _checked_sides(declared, names)
    apart = tuple((name,) for name in names)
    return EnvDescription(
        id=config.id,
        kwargs=config.kwargs,
        api=api,
        seats={seat.name: seat for seat in seats},
        roles=apart if facts.separate_roles else _roles(seats),
        sides=sides or apart,
        sides_known=sides is not None or len(names) == 1,
        hides_information=facts.hides_information,
        state_space=None,
        max_episode_steps=config.max_episode_steps,
        has_time_limit=config.max_episode_steps is not None,
    )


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


def _metadata(env: Any) -> Any:
    return getattr(env, "metadata", None) or {}


def _mask_is_advice(env: Any) -> bool:
    """By the spec, and not by our id for the env, so that it holds for a user's wrapper too."""
    spec = getattr(layers(env)[-1], "spec", None)
    known = facts_of(str(getattr(spec, "id", ""))).advisory_mask
    return bool(_metadata(env).get("advisory_mask", known))


def _action_names(env: Any, own: Spaces) -> dict[str, Names]:
    try:
        return action_names(_metadata(env), {str(agent): both[1] for agent, both in own.items()})
    except InputError as error:
        raise ApiViolation(str(error)) from None


def _seats(env: Any, own: Spaces, masked: Collection[Agent]) -> dict[Agent, Seat]:
    """`masked` is the agents that have masks besides any in the observations."""
    seats: dict[Agent, Seat] = {}
    is_advice = _mask_is_advice(env)
    named = _action_names(env, own)
    for index, (agent, (observation_space, action_space)) in enumerate(own.items()):
        require_hostable(observation_space, f"{agent}'s observation")
        require_hostable(action_space, f"{agent}'s action")
        is_given = agent in masked or observes_mask(observation_space)
        has_mask = is_given and spaces.mask_size(action_space) > 0
        both = _portable(observation_space), _portable(action_space)
        seats[agent] = Seat(
            str(agent), index, *both, has_mask, has_mask and is_advice, named.get(str(agent), ())
        )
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
