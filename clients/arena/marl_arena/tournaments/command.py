"""`marl tournament`: check the options, and have a server begin or resume the tournament."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from marl.errors import InputError, NotFoundError, suggestion
from marl.learners.common import devices
from marl.ratings.sprt import chance_undecided, expected_blocks
from marl.system.files import locked
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import Clock
from marl.wire.envs import encode_described
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.live_page import LivePage
from marl_arena.launch.match import invite, invite_person, unique_name
from marl_arena.launch.sandbox import Sandbox
from marl_arena.launch.server import OperatorConnection, ServerOptions, connect
from marl_arena.tournaments.entrants import EntrantArgument, Program, parse_entrants, programs
from marl_arena.tournaments.folder import (
    LOGS,
    PRIVATE_NAME,
    TournamentFile,
    new_folder,
    resumed_folder,
    writable,
)
from marl_arena.tournaments.follow import follow
from marl_arena.tournaments.monitor import Monitor, stop
from marl_arena.tournaments.roster import HandIns, Roster, taking_back_copies
from marl_arena.tournaments.summary import Tournament
from marl_client.services import TournamentClient, describe, require_whole
from marl_server.tournaments.plan import MAX_GAMES

Entrants: TypeAlias = Mapping[str, EntrantArgument] | str | os.PathLike[str] | HandIns
"""Agents by their names, or a folder of bots that were handed in."""

_BLOCKS, _SPRT_BLOCKS = 20, 10_000
_MOVE_SECONDS, _STARTUP_SECONDS, _WAIT_SECONDS = 10.0, 60.0, 300.0
_HUMAN_MOVE_SECONDS = 120.0
_UNDECIDED = 0.1
"""The chance of a sequential test reaching its cap, above which it warns."""


def tournament(
    env: str | None = None,
    entrants: Entrants | Sequence[Entrants] | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    remove: str | Sequence[str] = (),
    blocks: int | None = None,
    format: str | None = None,
    only: Mapping[str, str] | None = None,
    move_time: float | None = None,
    reserve: float | None = None,
    startup_time: float | None = None,
    wait: float | None = None,
    opening_moves: int | None = None,
    sprt: Sequence[float] | None = None,
    gauntlet: str | None = None,
    concurrency: int | None = None,
    copies: int | None = None,
    kw: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    no_fast: bool | None = None,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    replays: int | None = None,
    sandbox: bool = False,
    memory: str | int | None = None,
    device: str = "cpu",
    trust: bool = False,
    server: str | None = None,
    listen: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    web: str | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Tournament:
    """Play a tournament, write its reports into a folder, and return the standings.

    The keywords are the flags of `marl tournament`. An entrant is an agent's name, as in `bot.py`,
    or a function `act(observation, mask)` or a `marl.Agent` class, which then runs on a thread.
    `entrants` is a dict of those, or a folder as for `--entrants`, or a list of both.
    """
    options = ServerOptions.of(locals())
    rules: dict[str, Any] = {
        "format": format,
        "move_time": move_time,
        "reserve": reserve,
        "startup_time": startup_time,
        "wait": wait,
        "opening_moves": opening_moves,
        "sprt": sprt,
        "gauntlet": gauntlet,
        "concurrency": concurrency,
        "copies": copies,
        "no_fast": no_fast,
        "seed": seed,
    }
    rules = {name: value for name, value in rules.items() if value is not None}
    settings, only = settings_of(blocks, **rules), only or {}
    remove = [remove] if isinstance(remove, str) else list(remove)
    if replays is not None:
        require_whole("replays", replays, 0, 2**31)
    named, sources = _split(entrants or {})
    given, device = parse_entrants(named, only), devices.resolve(device)
    if resume is not None:
        others = {"env": env, "kw": kw, "max_episode_steps": max_episode_steps, "out": out}
        if fixed := [*rules, *(name for name, value in others.items() if value)]:
            raise _fixed(fixed[0].replace("_", "-"))
        saved = TournamentFile.read(folder := resumed_folder(resume))
    elif env is None:
        raise InputError("name an env and the entrants, or a tournament to --resume")
    elif remove:
        raise InputError("--remove is for a tournament that has begun: give --resume too")
    else:
        folder, factory = new_folder(out, env), options.factories(env).get(env)
        name = _shared_name(folder) if options.shared_address else PRIVATE_NAME
        saved = TournamentFile(name, env, dict(kw or {}), factory, format or "", trust)
    if (saved.name == PRIVATE_NAME) == (shared := bool(options.shared_address)):
        where = "in its folder: give no" if saved.name == PRIVATE_NAME else "on a server: give"
        raise InputError(f"the tournament {folder} is kept {where} --server or MARL_SERVER")
    limits, before = _limits(saved, sandbox, memory), saved
    hidden = sorted({*saved.handed_in, *(str(source.folder.absolute()) for source in sources)})
    saved = replace(saved, handed_in=hidden, left_out=dict(saved.left_out))
    saved = replace(saved, sandbox=limits.isolated, memory=limits.memory) if limits else saved
    warnings = console.Warnings(progress)

    with ExitStack() as stack:
        factories = {saved.env: saved.factory} if saved.factory else {}
        stack.enter_context(writable(folder))
        if shared:  # A private server holds the folder's lock itself.
            stack.enter_context(locked(folder))
        connection = stack.enter_context(connect(options, factories, data=folder))
        description = describe(connection, saved.env, saved.kwargs, max_episode_steps)
        client, roster = TournamentClient(connection, saved.name), Roster(folder, given, warnings)
        # Whatever can refuse the command comes before the one call that changes the tournament.
        with ExitStack() as refusable:
            refusable.enter_context(taking_back_copies(folder))
            for source in sources:
                saved.left_out.update(roster.take_in(source, only, but=remove))
            for name in only.keys() - {*named, *roster.playing}:
                hint = suggestion(name, roster.playing)
                raise NotFoundError(f"--only names no entrant {name!r}.{hint}")
            if resume is None:
                refusable.enter_context(saved.written(folder))
            entries = (
                roster.changes(client, blocks or 0, remove)
                if resume is not None
                else roster.entries()
            )
            playing, trust = roster.playing.values(), trust or saved.trust
            local = programs(playing, description, saved.format, trust, device)
            limits = limits and _confining(limits, local, connection, folder, saved)
            refusable.enter_context(_stopped_if_interrupted(client))
            if resume is None:
                settings.env.CopyFrom(encode_described(description))
                status = client.create(settings, entries)
            else:
                status = client.resume(entries, blocks or 0, remove=remove)
        stack.callback(stop, client)  # A shared server would go on waiting for the entrants.
        for presence in status.entrants:
            saved.left_out.pop(presence.entrant.name, None)
        if resume is not None and saved != before:
            saved.write(folder)
        roster.commit(status)
        for text in _warnings(status, saved, limits, begins=resume is None or bool(blocks)):
            warnings.add(text)
        _invite(status, connection, folder)
        monitor = Monitor(client, connection, folder / LOGS, limits)
        for name, program in local.items():
            monitor.add(name, program)
        again = f"marl tournament --resume {shlex.quote(str(folder))}"
        again += f" --server {connection.address}" * shared
        with LivePage(connection, folder, lambda: again, tournament=saved.name) as page:
            page.begin()
            result = follow(
                monitor, roster, folder, warnings, resume=again, replays=replays, progress=progress
            )
            page.finish(_score(result))
        return result


def _shared_name(folder: Path) -> str:
    """After the folder, so that people know it among the others on a server."""
    words = re.findall(r"\w+", folder.absolute().name, re.ASCII)
    return unique_name("-".join(words)[:80] or "tournament")


def _score(result: Tournament) -> str:
    first = [s.name + (f" as {s.role}" if s.role else "") for s in result.standings if s.rank == 1]
    score = f"Ranked first: {console.listed(first)}." if first else "Nobody could be ranked."
    return "\n".join([score, *(f"Warning: {text}" for text in result.warnings)])


def _split(
    entrants: Entrants | Sequence[Entrants],
) -> tuple[dict[str, EntrantArgument], list[HandIns]]:
    """Those that are named, and the folders of hand-ins."""
    named, folders = dict[str, EntrantArgument](), []
    for part in entrants if isinstance(entrants, list | tuple) else [entrants]:
        if isinstance(part, Mapping):
            named |= part
        elif isinstance(part, HandIns):
            folders.append(part)
        elif isinstance(part, str | os.PathLike):
            folders.append(HandIns(Path(part).expanduser()))
        else:
            raise InputError(f"give the entrants as a dict by name, or a folder, not as {part!r}")
    return named, folders


def _fixed(flag: str) -> InputError:
    return InputError(f"a resumed tournament keeps its {flag}: give only entrants and blocks")


def _limits(saved: TournamentFile, sandbox: bool, memory: str | int | None) -> Sandbox | None:
    """A tournament may gain them when it is resumed, and never loses them."""
    limits = Sandbox.of(sandbox or saved.sandbox, saved.memory if memory is None else memory)
    if limits and saved.memory not in (None, limits.memory):
        raise _fixed("memory")
    return limits


def _confining(
    limits: Sandbox,
    local: Mapping[str, Program],
    connection: OperatorConnection,
    folder: Path,
    saved: TournamentFile,
) -> Sandbox:
    specs = {name: program for name, program in local.items() if isinstance(program, AgentSpec)}
    for name in sorted(local.keys() - specs.keys()):
        raise InputError(
            f"entrant {name!r} would run on a thread, which no sandbox or limit on memory can "
            "confine. Name its file instead."
        )
    hiding = replace(limits, hidden=frozenset(map(Path, saved.handed_in)))
    return hiding.around(connection, folder, specs.values())


def _warnings(
    status: pb.Tournament, saved: TournamentFile, limits: Sandbox | None, *, begins: bool
) -> Iterator[str]:
    """What is known before any game. `begins` is whether the number of blocks is new."""
    yield from saved.left_out.values()
    if limits and limits.warning:
        yield limits.warning
    if begins and status.settings.sprt:
        (elo0, elo1), cap = status.settings.sprt, status.settings.blocks
        if (chance := chance_undecided(elo0, elo1, cap)) > _UNDECIDED:
            needs = expected_blocks(elo0, elo1)
            enough = min(int(float(f"{4 * needs:.2g}")), MAX_GAMES // 2)
            yield (
                f"The sequential test needs about {needs:,} blocks if either hypothesis is true, "
                f"and has a {chance:.0%} chance of being undecided at its cap of {cap:,}. "
                f"Raise the cap with --blocks {enough}, now or with --resume, or widen --sprt."
            )


def _invite(status: pb.Tournament, connection: OperatorConnection, folder: Path) -> None:
    awaited = [p for p in status.entrants if p.needed and not p.entrant.supervised]
    if remote := {p.entrant.name: p.ticket for p in awaited if p.entrant.agent != "human"}:
        invite(remote, "entrant", connection.agent_flags, folder / "tickets.csv")
    for presence in awaited:
        if presence.entrant.agent == "human":
            invite_person(presence.entrant.name, presence.ticket, connection)


@contextmanager
def _stopped_if_interrupted(client: TournamentClient) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        stop(client)
        raise


def settings_of(
    blocks: int | None,
    move_time: float | None = None,
    reserve: float = 0.0,
    startup_time: float = _STARTUP_SECONDS,
    wait: float = _WAIT_SECONDS,
    **same: Any,
) -> pb.TournamentSettings:
    """From the keywords of `tournament`, which it checks."""
    least = {"blocks": 1, "copies": 1, "concurrency": 1, "opening_moves": 0, "seed": 0}
    for name, value in {"blocks": blocks, **same}.items():
        if name in least and value is not None:
            require_whole(name, value, least[name], 2**63 if name == "seed" else 2**31)
    if move_time is None:
        move_time, same["human_move_seconds"] = _MOVE_SECONDS, _HUMAN_MOVE_SECONDS
    if reserve and not move_time:
        raise InputError("--move-time 0 drops the clock, so it takes no --reserve")
    try:
        return pb.TournamentSettings(
            blocks=blocks or (_SPRT_BLOCKS if "sprt" in same else _BLOCKS),
            clock=Clock(move_seconds=move_time, reserve_seconds=reserve) if move_time else None,
            startup_seconds=startup_time,
            wait_seconds=wait,
            **same,
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"a setting of the tournament has the wrong type: {error}") from None
