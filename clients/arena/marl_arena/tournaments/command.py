"""`marl tournament`: check the options, and have a server begin or resume the tournament."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from marl.errors import InputError
from marl.learners.common import devices
from marl.system.files import locked
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import Clock
from marl.wire.envs import encode_described
from marl_arena.launch.match import invite, invite_person, unique_name
from marl_arena.launch.server import ServerOptions, connect
from marl_arena.tournaments.entrants import (
    IN_PYTHON,
    EntrantArgument,
    EntrantSpec,
    parse_entrants,
    programs,
    stored,
)
from marl_arena.tournaments.folder import PRIVATE_NAME, TournamentFile, new_folder, writable
from marl_arena.tournaments.monitor import Tournament, follow, stop
from marl_client.services import TournamentClient, describe, require_whole

_BLOCKS, _SPRT_BLOCKS = 20, 10_000
_MOVE_SECONDS, _STARTUP_SECONDS, _WAIT_SECONDS = 10.0, 60.0, 300.0


def tournament(
    env: str | None = None,
    entrants: Mapping[str, EntrantArgument] | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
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
    settings = _settings(blocks, **rules)
    new = parse_entrants(entrants or {}, only or {})
    device = devices.resolve(device)
    if resume is not None:
        others = {"env": env, "kw": kw, "max_episode_steps": max_episode_steps, "out": out}
        if fixed := [*rules, *(name for name, value in others.items() if value)]:
            flag = fixed[0].replace("_", "-")
            raise InputError(
                f"a resumed tournament keeps its {flag}: give only entrants and blocks"
            )
        saved = TournamentFile.read(folder := Path(resume).expanduser())
    elif env is None:
        raise InputError("name an env and the entrants, or a tournament to --resume")
    else:
        folder, factory = new_folder(out, env), options.factories(env).get(env)
        name = unique_name("tournament") if options.shared_address else PRIVATE_NAME
        saved = TournamentFile(name, env, dict(kw or {}), factory, format or "", trust)
    if (saved.name == PRIVATE_NAME) == (shared := bool(options.shared_address)):
        where = "in its folder: give no" if saved.name == PRIVATE_NAME else "on a server: give"
        raise InputError(f"the tournament {folder} is kept {where} --server or MARL_SERVER")

    with ExitStack() as stack:
        factories = {saved.env: saved.factory} if saved.factory else {}
        stack.enter_context(writable(folder))
        if shared:  # A private server holds the folder's lock itself.
            stack.enter_context(locked(folder))
        connection = stack.enter_context(connect(options, factories, data=folder))
        description = describe(connection, saved.env, saved.kwargs, max_episode_steps)
        trust = trust or saved.trust
        local = programs(new, description, saved.format, trust, device)
        client = TournamentClient(connection, saved.name)
        # Whatever can refuse the command comes before the one call that changes the tournament.
        if resume is None:
            settings.env.CopyFrom(encode_described(description))
            with saved.written(folder), _stopped_if_interrupted(client):
                status = client.create(settings, [entrant.message() for entrant in new])
        else:
            changes = _changes(client, new)
            planned = client.preview(changes, blocks or 0)
            old = [stored(p.entrant) for p in planned if p.needed and p.entrant.name not in local]
            local |= programs(old, description, saved.format, trust, device)
            with _stopped_if_interrupted(client):
                status = client.resume(changes, blocks or 0)
        stack.callback(stop, client)  # A shared server would go on waiting for the entrants.
        remote = {
            p.entrant.name: p.ticket
            for p in status.entrants
            if p.needed and not p.entrant.supervised and p.entrant.agent != "human"
        }
        if remote:
            invite(remote, "entrant", connection.agent_flags, folder / "tickets.csv")
        for p in status.entrants:
            if p.needed and p.entrant.agent == "human":
                invite_person(p.entrant.name, p.ticket, connection)
        return follow(client, connection, local, folder, progress, shared=shared)


@contextmanager
def _stopped_if_interrupted(client: TournamentClient) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        stop(client)
        raise


def _changes(client: TournamentClient, given: Sequence[EntrantSpec]) -> list[pb.Entrant]:
    """The entrants to add or replace. A function is given each time, and so replaces nothing."""
    messages = [entrant.message() for entrant in given]
    if all(message.agent != IN_PYTHON for message in messages):
        return messages
    known = {presence.entrant.name: presence.entrant for presence in client.preview([])}
    return [m for m in messages if not (m.agent == IN_PYTHON and m == known.get(m.name))]


def _settings(
    blocks: int | None,
    move_time: float = _MOVE_SECONDS,
    reserve: float = 0.0,
    startup_time: float = _STARTUP_SECONDS,
    wait: float = _WAIT_SECONDS,
    **same: Any,
) -> pb.TournamentSettings:
    least = {"blocks": 1, "copies": 1, "concurrency": 1, "opening_moves": 0, "seed": 0}
    for name, value in {"blocks": blocks, **same}.items():
        if name in least and value is not None:
            require_whole(name, value, least[name], 2**63 if name == "seed" else 2**31)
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
