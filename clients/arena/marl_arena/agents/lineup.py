"""Decides which agent plays which seats, with what settings and on what device.

Everything that can be wrong with that is reported here, before any process starts.
"""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gymnasium.spaces import Discrete

from marl import spaces
from marl.agent import Setup
from marl.description import EnvDescription, Names, Seat, select_seats
from marl.errors import InputError, suggestion
from marl.learners import ALGORITHMS
from marl.learners.common import devices
from marl.learners.settings.base import Settings
from marl.system import references
from marl_arena.agents.names import AgentName, frozen, parse, read_model
from marl_arena.console import listed
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_client.names import names_model

Agents: TypeAlias = Mapping[str, str | os.PathLike[str]]
"""An agent for each glob of seats."""
Devices: TypeAlias = str | Mapping[str, str]
"""One device for all players, or one for each glob of seats."""
_ARCHITECTURE = (
    "hidden",
    "network",
    "recurrent",
    "recurrent_critic",
    "agent_id",
    "normalise",
    "resize",
    "greyscale",
    "frames",
)
"""The settings that decide the shapes of a learner's weights."""
_MOST_PROCESSES = 32
"""Of more seats than this, those of a role and side share a process."""


@dataclass
class AgentSpec:
    """One player: a process, and the seats that it holds."""

    seats: Names
    agent: AgentName
    settings: dict[str, Any] = field(default_factory=dict)
    parsed: Settings | None = None
    """For a built-in learner: its settings, once they have been validated."""
    device: str = "cpu"
    trusted: bool = False
    """For a run's agent: whether code that the run names may be run."""
    saved_as: str | None = None
    """For a run's agent: its name in that run, such as `ppo`."""
    on_ray: bool = False
    """Whether it runs on the Ray cluster."""
    gpus: float | None = None
    """The share of a GPU that it asks for there. None means a fair share."""
    warning: str | None = None
    """Why it holds several seats, if the user may not expect that."""

    @property
    def label(self) -> str:
        return f"{self.agent.text} in {listed(self.seats)}"


def from_flags(env: EnvDescription, seat: Agents, group: Agents) -> list[AgentSpec]:
    """The players that `--seat` and `--group` name. Of two globs for a seat, the narrower wins."""
    names = list(env.seats)
    claims = [
        (select_seats([glob], names), glob, parse(agent), together)
        for agents, together in ((seat, False), (group, True))
        for glob, agent in agents.items()
    ]
    specs: list[AgentSpec] = []
    holders: dict[str, tuple[str, int]] = {}
    for seats, glob, agent, together in sorted(claims, key=lambda claim: len(claim[0])):
        for name in seats:
            if name in holders and holders[name][1] == len(seats):
                raise InputError(
                    f"seat {name} is taken twice: by {holders[name][0]!r} and {glob!r}"
                )
        free = tuple(name for name in seats if name not in holders)
        holders |= dict.fromkeys(free, (glob, len(seats)))
        specs += [AgentSpec(free, agent)] if together else _players(agent, env, free, len(free))
    return [spec for spec in specs if spec.seats]


def _players(
    agent: AgentName, env: EnvDescription, seats: Sequence[str], count: int
) -> list[AgentSpec]:
    """A player for each seat, unless it learns for a whole side, or `count` seats are too many."""
    sides = env.sides if env.sides_known else [tuple(env.seats)]
    if agent.kind == "learner" and ALGORITHMS[agent.text].whole_side:
        groups, warning = _split(seats, sides), None
        if not env.sides_known:
            warning = f"{env.id} declares no sides, so {agent.text} takes its seats to be allies."
    elif count <= _MOST_PROCESSES or agent.joins_by_itself:
        return [AgentSpec((name,), agent) for name in seats]
    elif agent.kind == "code" or agent.is_program:  # It may have been written for one seat.
        warning = f"{agent.text} gets {count} processes. If it can hold several seats, use --group."
        return [AgentSpec((name,), agent, warning=warning) for name in seats]
    elif agent.kind == "run":  # Each seat keeps its own weights, so there is nothing to tell.
        return from_checkpoint(Run.checkpoint_named_by(agent.text), env, seats)
    else:
        groups = _split(seats, env.roles, sides)
        warning = (
            f"{count} seats are too many for a process each, so those of a role and side share one "
            f"{agent.text}. To choose, use --group, or --seat with globs that each match at most "
            f"{_MOST_PROCESSES}."
        )
    return [AgentSpec(each, agent, warning=warning if each[1:] else None) for each in groups]


def _split(seats: Sequence[str], *partitions: Sequence[Names]) -> list[Names]:
    """The groups of these seats that no partition separates."""
    places = [{name: n for n, part in enumerate(each) for name in part} for each in partitions]
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in seats:
        groups.setdefault(tuple(place[name] for place in places), []).append(name)
    return [tuple(group) for group in groups.values()]


def free_seats(env: EnvDescription, specs: Sequence[AgentSpec]) -> list[str]:
    return [name for name in env.seats if not any(name in spec.seats for spec in specs)]


def from_algo(algo: str, env: EnvDescription, seats: Sequence[str]) -> list[AgentSpec]:
    """The players that `--algo` puts in these seats."""
    if algo not in ALGORITHMS:
        raise InputError(f"no algorithm {algo!r}.{suggestion(algo, ALGORITHMS)}")
    if ALGORITHMS[algo].grouped and (env.sides_known or len(env.seats) <= _MOST_PROCESSES):
        return [AgentSpec(group, parse(algo)) for group in _split(seats, env.roles, env.sides)]
    return _players(parse(algo), env, seats, len(env.seats))


def from_checkpoint(
    checkpoint: Checkpoint, env: EnvDescription, seats: Sequence[str]
) -> list[AgentSpec]:
    """A player for each of a checkpoint's agents that would play any of these seats."""
    agent, seats_of = frozen(checkpoint), dict[int, list[str]]()
    for name in seats:
        found, _ = checkpoint.find(env.seats[name])
        seats_of.setdefault(checkpoint.agents.index(found), []).append(name)
    return [AgentSpec(tuple(names), agent) for names in seats_of.values()]


def resolve(
    env: EnvDescription,
    specs: list[AgentSpec],
    settings: Mapping[str, Any],
    device: Devices,
    trust: bool,
    allowed: Set[str] = frozenset(),
    *,
    on_cluster: bool = False,
) -> None:
    """Put the players in seat order, give them their settings and devices, and check them.

    Without `trust`, a run may name only the code that is `allowed`, or that `settings` name too.
    """
    if empty := free_seats(env, specs):
        raise InputError(
            f"no agent is given for {', '.join(empty)}. Add --seat {empty[0]}=AGENT, "
            "or --seat '*=random' for all the rest."
        )
    specs.sort(key=lambda spec: env.seats[spec.seats[0]].index)
    prepare(specs, env.seats, settings, trust, allowed)
    for spec in specs:
        if spec.parsed:
            seats = {name: env.seats[name] for name in spec.seats}
            setup = Setup(seats=seats, sides=env.sides, training=True)
            ALGORITHMS[spec.agent.text].check(setup, spec.parsed)
            _require_one_side(spec, env)
            _warn_of_split_side(spec, specs, env)
    _assign_devices(specs, device, list(env.seats), on_cluster)


def prepare(
    specs: Sequence[AgentSpec],
    seats: Mapping[str, Seat],
    settings: Mapping[str, Any],
    trust: bool,
    allowed: Set[str] = frozenset(),
) -> None:
    """Give the players all their settings, and refuse a run that cannot play its seats."""
    allowed = {*allowed, *networks(settings)}
    allowed |= {spec.agent.text for spec in specs if spec.agent.kind == "code"}
    setups = [Setup(seats={name: seats[name] for name in spec.seats}) for spec in specs]
    for spec, setup in zip(specs, setups, strict=True):
        _check_run(spec, setup, trust, allowed)
        if spec.agent.kind == "model":
            _check_model(spec.agent.text, setup)
        if spec.agent.kind == "human":
            _require_discrete(setup)
    assign_settings(specs, settings, list(seats))
    for spec, setup in zip(specs, setups, strict=True):
        source = None
        if spec.agent.kind != "run" and spec.settings.get("init") is not None:
            source = _check_init(spec, setup, trust, {*allowed, *networks(spec.settings)})
        if spec.agent.kind == "learner":
            _validate(spec, source.settings if source else {})


def _validate(spec: AgentSpec, init_settings: Mapping[str, Any]) -> None:
    """Validate a learner's settings. With `init`, it inherits that run's architecture."""
    inherited = {key: init_settings[key] for key in _ARCHITECTURE if key in init_settings}
    spec.parsed = ALGORITHMS[spec.agent.text].configure({**inherited, **spec.settings})
    spec.settings = merged = spec.parsed.model_dump(mode="json")
    for key, value in inherited.items():
        # A network's file may have moved, so rely on the weights' shapes, not on its path.
        if merged[key] != value and not (key == "network" and value and merged[key]):
            raise InputError(
                f"the weights of {merged['init']} are for {key}={value}, not {merged[key]}. "
                f"Leave {key} unset."
            )


def _check_init(spec: AgentSpec, setup: Setup, trust: bool, allowed: Set[str]) -> SavedAgent:
    """The saved agent that `--set init=RUN` names. Raises if its weights cannot be used."""
    checkpoint, agent = Run.checkpoint_named_by(spec.settings["init"]), spec.agent
    saved, _ = checkpoint.find_first(setup)
    if saved.agent != agent.text and (agent.kind == "learner" or saved.agent in ALGORITHMS):
        raise InputError(
            f"{agent.text} cannot start from {checkpoint.name}, which is {saved.agent}"
        )
    checkpoint.agent_for(setup, trust or allowed >= set(saved.code))
    if not checkpoint.state(saved):
        raise InputError(f"in {checkpoint.name}, {saved.agent} saved no weights to start from")
    return saved


def _check_run(spec: AgentSpec, setup: Setup, trust: bool, allowed: Set[str]) -> None:
    """Check that a run's agent fits the seats. One that was a program is run as that again."""
    if spec.agent.kind == "run":
        checkpoint = Run.checkpoint_named_by(spec.agent.text)
        saved, _ = checkpoint.find_first(setup)
        spec.trusted = trust or allowed >= set(saved.code)
        spec.saved_as = checkpoint.agent_for(setup, spec.trusted).agent
        if names_model(spec.saved_as):
            _check_model(spec.saved_as, setup, checkpoint.state(saved))
        elif (itself := parse(spec.saved_as)).is_program:
            spec.agent = itself


def _check_model(path: str, setup: Setup, saved: Mapping[str, bytes] | None = None) -> None:
    model = read_model(path, saved)
    for seat in setup.seats.values():
        model.require_fit(seat)


def _require_one_side(spec: AgentSpec, env: EnvDescription) -> None:
    algorithm = ALGORITHMS[spec.agent.text]
    if algorithm.whole_side and env.sides_known and (rivals := _split(spec.seats, env.sides))[1:]:
        raise InputError(
            f"{algorithm.name} learns from the reward of all its seats together, and "
            f"{rivals[0][0]} and {rivals[1][0]} are on different sides. "
            f"Use --algo {algorithm.name}, which gives each side its own."
        )


def _warn_of_split_side(spec: AgentSpec, specs: Sequence[AgentSpec], env: EnvDescription) -> None:
    if ALGORITHMS[algo := spec.agent.text].whole_side:
        firsts = [other.seats[0] for other in specs if other.agent == spec.agent]
        if any(group[1:] for group in _split(firsts, env.sides)):
            spec.warning = (
                f"a side has several {algo} learners, and each mixes only its own seats' values. "
                "For one, name them all in one glob, or use --algo alone."
            )


def _require_discrete(setup: Setup) -> None:
    for seat in setup.seats.values():
        if not isinstance(seat.action_space, Discrete):
            raise InputError(
                f"a person can play only Discrete actions, and seat {seat.name} has "
                f"{spaces.brief(seat.action_space)}"
            )


def has_human(specs: Sequence[AgentSpec]) -> bool:
    return any(spec.agent.kind == "human" for spec in specs)


def networks(settings: Mapping[str, Any]) -> set[str]:
    """The networks that settings name, for any seats."""
    return {
        references.absolute(value)
        for scoped, value in settings.items()
        if scoped.rpartition(".")[2] == "network" and isinstance(value, str)
    }


def assign_settings(
    specs: Sequence[AgentSpec], settings: Mapping[str, Any], names: Sequence[str]
) -> None:
    """Give KEY to every agent that has it, and GLOB.KEY to those among the matching seats.

    A run's agent is given only what no other takes: a learner's `hidden` is not meant for it.
    """
    for scoped in sorted(settings, key=lambda key: "." in key):
        glob, _, key = scoped.rpartition(".")
        seats = select_seats([glob], names) if glob else names
        reached = [spec for spec in specs if not set(spec.seats).isdisjoint(seats)]
        takers = [spec for spec in reached if _is_class(spec) or key in _settings_of(spec)]
        takers = [spec for spec in takers if spec.agent.kind != "run"] or takers
        if key == "init":  # A class beside a learner is most likely just its opponent.
            takers = [spec for spec in takers if spec.agent.kind == "learner"] or takers
        if not takers:
            agents = " or ".join(dict.fromkeys(spec.agent.text for spec in reached))
            known = dict.fromkeys(name for spec in reached for name in _settings_of(spec))
            raise InputError(f"{agents} has no setting {key!r}.{suggestion(key, known)}")
        for spec in takers:
            spec.settings[key] = _portable(key, settings[scoped])


def _portable(key: str, value: Any) -> Any:
    """Make a path absolute, and pin `init` to a step, so that a run can store the value."""
    if key == "network" and isinstance(value, str):
        return references.absolute(value)
    if key == "init" and value is not None:
        return Run.checkpoint_named_by(str(value)).name
    return value


def _assign_devices(
    specs: Sequence[AgentSpec], device: Devices, names: Sequence[str], on_cluster: bool
) -> None:
    """Give each player its device. "auto" is left to the player, since finding GPUs is slow."""
    by_glob = {"*": device} if isinstance(device, str) else {"*": "auto", **device}
    wanted = [(select_seats([glob], names), name) for glob, name in by_glob.items()]
    for seats, name in sorted(wanted, key=lambda pair: -len(pair[0])):
        gpus = devices.share(name) if on_cluster else None
        name = "auto" if gpus else name  # For any player that stays on this machine.
        checked = devices.resolve(name)
        for spec in specs:
            if not set(spec.seats).isdisjoint(seats):
                spec.device, spec.gpus = checked, gpus
                spec.on_ray = on_cluster and (spec.agent.kind == "learner" or _is_class(spec))


def wants_joint_table(spec: AgentSpec) -> bool:
    return bool(spec.parsed and (lessons := spec.parsed.lessons()) and lessons.joint)


def may_want_lessons(spec: AgentSpec) -> bool:
    """Whether it is a user's program or class, whose needs show only when it joins."""
    return spec.agent.kind in ("remote", "command") or _is_class(spec)


def _settings_of(spec: AgentSpec) -> Sequence[str]:
    algorithm = ALGORITHMS.get(spec.saved_as or spec.agent.text)
    return list(algorithm.settings.model_fields) if algorithm else []


def _is_class(spec: AgentSpec) -> bool:
    """Whether the agent may be a class of the user's, whose settings are not known here."""
    return spec.agent.kind == "code" and not spec.agent.target.endswith(":act")
