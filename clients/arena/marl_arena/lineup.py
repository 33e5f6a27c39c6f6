"""Who plays which seats, with what settings. All that can be wrong is named before any start."""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gymnasium.spaces import Discrete

from marl import references, spaces
from marl.agent import Setup
from marl.description import EnvDescription, Names, Seat, select_seats
from marl.errors import InputError, suggestion
from marl.learners import ALGORITHMS, devices
from marl_arena import inheritance, notation
from marl_arena.notation import AgentName
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run

Agents: TypeAlias = Mapping[str, str | os.PathLike[str]]
"""An agent for each glob of seats."""
Devices: TypeAlias = str | Mapping[str, str]
"""One device for all players, or one for each glob of seats."""


@dataclass
class Entry:
    """One player: a process, and the seats that it holds."""

    seats: Names
    agent: AgentName
    settings: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    trusted: bool = False
    """For a run's agent: whether code that the run names may be run."""
    saved_as: str | None = None
    """For a run's agent, once admitted: what the run says that it is."""
    placed: bool = False
    """Whether it runs on the Ray cluster."""
    gpus: float | None = None
    """The share of a GPU that it asks for there. None leaves that to us."""


def named(env: EnvDescription, seat: Agents, group: Agents) -> list[Entry]:
    """The players that `--seat` and `--group` name. Of two globs for a seat, the narrower wins."""
    names = list(env.seats)
    claims = [
        (select_seats([glob], names), glob, notation.parse(agent), together)
        for agents, together in ((seat, False), (group, True))
        for glob, agent in agents.items()
    ]
    entries: list[Entry] = []
    holders: dict[str, tuple[str, int]] = {}
    for seats, glob, agent, together in sorted(claims, key=lambda claim: len(claim[0])):
        for name in seats:
            if name in holders and holders[name][1] == len(seats):
                raise InputError(
                    f"seat {name} is taken twice: by {holders[name][0]!r} and {glob!r}"
                )
        free = tuple(name for name in seats if name not in holders)
        holders |= dict.fromkeys(free, (glob, len(seats)))
        entries += [Entry(free, agent)] if together else [Entry((name,), agent) for name in free]
    return [entry for entry in entries if entry.seats]


def vacant(env: EnvDescription, entries: Sequence[Entry]) -> list[str]:
    return [name for name in env.seats if not any(name in entry.seats for entry in entries)]


def learners(algo: str, env: EnvDescription, seats: Sequence[str]) -> list[Entry]:
    """What `--algo` stands for."""
    if algo not in ALGORITHMS:
        raise InputError(f"no algorithm {algo!r}.{suggestion(algo, ALGORITHMS)}")
    groups: list[Names] = [(name,) for name in seats]
    if ALGORITHMS[algo].grouped:
        groups = [
            tuple(name for name in seats if name in role and name in side)
            for role in env.roles
            for side in env.sides
        ]
    return [Entry(group, notation.parse(algo)) for group in groups if group]


def saved(checkpoint: Checkpoint, env: EnvDescription, seats: Sequence[str]) -> list[Entry]:
    """A player for each of a checkpoint's agents that would play any of these seats."""
    agent, seats_of = notation.frozen(checkpoint), dict[int, list[str]]()
    for name in seats:
        found, _ = checkpoint.find(env.seats[name])
        seats_of.setdefault(checkpoint.agents.index(found), []).append(name)
    return [Entry(tuple(names), agent) for names in seats_of.values()]


def settle(
    env: EnvDescription,
    entries: list[Entry],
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
    if empty := vacant(env, entries):
        raise InputError(
            f"no agent is given for {', '.join(empty)}. Add --seat {empty[0]}=AGENT, "
            "or --seat '*=random' for all the rest."
        )
    entries.sort(key=lambda entry: env.seats[entry.seats[0]].index)
    prepare(entries, env.seats, settings, trust, allowed)
    for entry in entries:
        if entry.agent.kind == "learner":
            held = {name: env.seats[name] for name in entry.seats}
            setup = Setup(seats=held, sides=env.sides, training=True, settings=entry.settings)
            ALGORITHMS[entry.agent.text].check(setup)
    _place(entries, device, list(env.seats), on_cluster)


def prepare(
    entries: Sequence[Entry],
    seats: Mapping[str, Seat],
    settings: Mapping[str, Any],
    trust: bool,
    allowed: Set[str] = frozenset(),
) -> None:
    """Give the players all their settings, and refuse a run that cannot play its seats."""
    allowed = {*allowed, *networks(settings)}
    allowed |= {entry.agent.text for entry in entries if entry.agent.kind == "code"}
    setups = [Setup(seats={name: seats[name] for name in entry.seats}) for entry in entries]
    for entry, setup in zip(entries, setups, strict=True):
        _admit(entry, setup, trust, allowed)
        if entry.agent.kind == "human":
            _require_buttons(setup)
    configure(entries, settings, list(seats))
    for entry, setup in zip(entries, setups, strict=True):
        if entry.agent.kind != "run" and entry.settings.get("init") is not None:
            mine = {*allowed, *networks(entry.settings)}
            entry.settings = inheritance.settings(entry.agent, entry.settings, setup, trust, mine)
        if entry.agent.kind == "learner":
            algorithm = ALGORITHMS[entry.agent.text]
            entry.settings = algorithm.configure(entry.settings).model_dump(mode="json")


def _admit(entry: Entry, setup: Setup, trust: bool, allowed: Set[str]) -> None:
    """A run's program stands in for the run."""
    if entry.agent.kind == "run":
        checkpoint = Run.checkpoint_named_by(entry.agent.text)
        saved, _ = checkpoint.find(next(iter(setup.seats.values())))
        entry.trusted = trust or allowed >= set(saved.code)
        entry.saved_as = checkpoint.agent_for(setup, entry.trusted).agent
        if (itself := notation.parse(entry.saved_as)).kind == "command":
            entry.agent = itself


def _require_buttons(setup: Setup) -> None:
    for seat in setup.seats.values():
        if not isinstance(seat.action_space, Discrete):
            raise InputError(
                f"a person can play only Discrete actions, and seat {seat.name} has "
                f"{spaces.brief(seat.action_space)}"
            )


def has_human(entries: Sequence[Entry]) -> bool:
    return any(entry.agent.kind == "human" for entry in entries)


def networks(settings: Mapping[str, Any]) -> set[str]:
    """The networks that settings name, for any seats."""
    return {
        references.absolute(value)
        for scoped, value in settings.items()
        if scoped.rpartition(".")[2] == "network" and isinstance(value, str)
    }


def configure(entries: Sequence[Entry], settings: Mapping[str, Any], names: Sequence[str]) -> None:
    """Give KEY to every agent that has it, and GLOB.KEY to those among the matching seats.

    A run's agent is given only what no other takes: a learner's `hidden` is not meant for it.
    """
    for scoped in sorted(settings, key=lambda key: "." in key):
        glob, _, key = scoped.rpartition(".")
        seats = select_seats([glob], names) if glob else names
        reached = [entry for entry in entries if not set(entry.seats).isdisjoint(seats)]
        takers = [entry for entry in reached if _is_class(entry) or key in _settings_of(entry)]
        takers = [entry for entry in takers if entry.agent.kind != "run"] or takers
        if key == "init":  # Beside a learner, a class is more likely an opponent than an heir.
            takers = [entry for entry in takers if entry.agent.kind == "learner"] or takers
        if not takers:
            agents = " or ".join(dict.fromkeys(entry.agent.text for entry in reached))
            known = dict.fromkeys(name for entry in reached for name in _settings_of(entry))
            raise InputError(f"{agents} has no setting {key!r}.{suggestion(key, known)}")
        for entry in takers:
            entry.settings[key] = _portable(key, settings[scoped])
    for entry in entries:
        if entry.agent.kind == "learner":
            ALGORITHMS[entry.agent.text].configure(entry.settings)


def _portable(key: str, value: Any) -> Any:
    """The value, spelled so that it holds in any folder, and names the same weights later."""
    if key == "network" and isinstance(value, str):
        return references.absolute(value)
    if key == "init" and value is not None:
        return Run.checkpoint_named_by(str(value)).name
    return value


def _place(
    entries: Sequence[Entry], device: Devices, names: Sequence[str], on_cluster: bool
) -> None:
    """Give each player its device. "auto" is left to the player, since finding GPUs is slow."""
    by_glob = {"*": device} if isinstance(device, str) else {"*": "auto", **device}
    wanted = [(select_seats([glob], names), name) for glob, name in by_glob.items()]
    for seats, name in sorted(wanted, key=lambda pair: -len(pair[0])):
        gpus = devices.share(name) if on_cluster else None
        name = "auto" if gpus else name  # What plays on this machine takes what it finds.
        checked = name if name == "auto" else devices.resolve(name)
        for entry in entries:
            if not set(entry.seats).isdisjoint(seats):
                entry.device, entry.gpus = checked, gpus
                entry.placed = on_cluster and (entry.agent.kind == "learner" or _is_class(entry))


def wants_joint_table(entry: Entry) -> bool:
    if entry.agent.kind != "learner":
        return False
    lessons = ALGORITHMS[entry.agent.text].configure(entry.settings).lessons()
    return lessons is not None and lessons.joint


def is_opaque(entry: Entry) -> bool:
    """Whether it may ask for lessons that cannot be known here."""
    return entry.agent.kind in ("remote", "command") or _is_class(entry)


def _settings_of(entry: Entry) -> Sequence[str]:
    algorithm = ALGORITHMS.get(entry.saved_as or entry.agent.text)
    return list(algorithm.settings.model_fields) if algorithm else []


def _is_class(entry: Entry) -> bool:
    """Whether the agent may be a class of the user's, whose settings are not known here."""
    return entry.agent.kind == "code" and not entry.agent.target.endswith(":act")
