"""`marl tournament`: check what is asked for, and have a server begin or resume it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from marl.description import EnvDescription
from marl.errors import InputError
from marl.files import locked
from marl.learners import devices
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import Clock
from marl.wire.envs import encode_env
from marl_arena import hosting
from marl_arena.supervision import invite, unique_name
from marl_arena.tournaments import entrants as entering
from marl_arena.tournaments.entrants import Entrant, Given
from marl_arena.tournaments.folder import PRIVATE_NAME, Pointer, vacant
from marl_arena.tournaments.following import Tournament, follow, halt
from marl_arena.tournaments.keeping import Recipe
from marl_client import envs, tournaments
from marl_client.matches import require_whole
from marl_server.tournaments.formats import Arrangement

_BLOCKS, _SPRT_BLOCKS = 20, 10_000
_MOVE_SECONDS, _STARTUP_SECONDS, _WAIT_SECONDS = 10.0, 60.0, 300.0


def tournament(
    env: str | None = None,
    entrants: Mapping[str, Given] | None = None,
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

    The keywords are the flags of `marl tournament`. An entrant is an agent in the usual notation,
    or a function `act(observation, mask)` or a `marl.Agent` class, which then runs on a thread.
    """
    site = hosting.Site.among(locals())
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
    new = entering.parse(entrants or {}, only or {})
    device = device if device == "auto" else devices.resolve(device)
    if resume is not None:
        if fixed := [*rules, *(name for name, v in (("env", env), ("kw", kw), ("out", out)) if v)]:
            flag = fixed[0].replace("_", "-")
            raise InputError(
                f"a resumed tournament keeps its {flag}: give only entrants and blocks"
            )
        pointer = Pointer.read(folder := Path(resume).expanduser())
    elif env is None:
        raise InputError("name an env and the entrants, or a tournament to --resume")
    else:
        folder, factory = vacant(out, env), hosting.own_env(env, server).get(env)
        name = unique_name("tournament") if hosting.given(server) else PRIVATE_NAME
        pointer = Pointer(name, env, dict(kw or {}), factory, format or "", trust)
    if (pointer.name == PRIVATE_NAME) == (shared := bool(hosting.given(server))):
        where = "in its folder: give no" if pointer.name == PRIVATE_NAME else "on a server: give"
        raise InputError(f"the tournament {folder} is kept {where} --server or MARL_SERVER")

    with ExitStack() as stack:
        own = {pointer.env: pointer.factory} if pointer.factory else {}
        if resume is not None and shared:  # A private server holds the folder's lock itself.
            stack.enter_context(locked(folder))
        if not folder.exists():
            stack.callback(_discard_if_empty, folder)
        connection = stack.enter_context(hosting.hosted(site, own, data=folder))
        description = envs.describe(connection, pointer.env, pointer.kwargs)
        starter = _Starter(description, pointer.format, trust or pointer.trust, device)
        recipes = starter.recipes(new)
        hosted = tournaments.Tournament(connection, pointer.name)
        stack.callback(halt, hosted)  # A shared server would go on waiting for the entrants.
        if resume is None:
            settings.env.CopyFrom(encode_env(description.id, description.kwargs))
            status = hosted.create(settings, [entrant.message() for entrant in new])
            pointer.write(folder)
            if shared:
                stack.enter_context(locked(folder))
        else:
            status = _resume(hosted, new, blocks or 0)
            old = [p for p in status.entrants if p.needed and p.entrant.name not in recipes]
            recipes |= starter.recipes([entering.stored(presence.entrant) for presence in old])
        remote = {
            p.entrant.name: p.ticket
            for p in status.entrants
            if p.needed and not p.entrant.supervised
        }
        if remote:
            invite(remote, "entrant", connection.joining, folder / "tickets.csv")
        return follow(hosted, connection, recipes, folder, progress, shared=shared)


def _discard_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class _Starter:
    """Checks entrants against the env, and says how those that are local are started."""

    def __init__(self, env: EnvDescription, format: str, trust: bool, device: str) -> None:
        self._env, self._trust, self._device = env, trust, device
        self._arrangement = Arrangement.of(env, format)

    def recipes(self, entrants: Sequence[Entrant]) -> dict[str, Recipe]:
        recipes: dict[str, Recipe] = {}
        for entrant in entrants:
            entry = entering.vet(entrant, self._env, self._arrangement, self._trust)
            if callable(entrant.agent):
                recipes[entrant.name] = entrant.agent
            elif entry and entry.agent.kind != "remote":
                recipes[entrant.name] = replace(entry, device=self._device)
        return recipes


def _resume(hosted: tournaments.Tournament, given: Sequence[Entrant], blocks: int) -> pb.Tournament:
    """A function must be given each time, so giving it again replaces nothing."""
    messages = [entrant.message() for entrant in given]
    functions = [message for message in messages if message.agent == entering.IN_PYTHON]
    if functions:
        known = [presence.entrant for presence in hosted.resume([]).entrants]
        messages = [m for m in messages if not (m in functions and m in known)]
    return hosted.resume(messages, blocks)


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
