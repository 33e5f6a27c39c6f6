"""`marl ladder serve`: checks the options, and starts the ladder, its trials and its page."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlsplit

from marl import spaces
from marl.description import EnvDescription
from marl.errors import ArenaError, InputError, NotFoundError, TakenError, suggestion
from marl.system import addresses
from marl.v1 import tournament_pb2 as pb
from marl.wire.envs import encode_described
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.agents.names import AgentName
from marl_arena.ladder.folder import (
    LadderFile,
    LadderFolder,
    entrant_name,
    number_of,
    owner_of,
    privately_writable,
)
from marl_arena.ladder.intake import Intake
from marl_arena.ladder.names import checked_name
from marl_arena.ladder.ranking import require_no_shared_server, rules_in
from marl_arena.ladder.runner import LadderRunner
from marl_arena.ladder.site import LadderSite
from marl_arena.ladder.trial import Trials
from marl_arena.ladder.views import Leaderboard, OwnGames
from marl_arena.launch import guard
from marl_arena.launch.sandbox import Sandbox
from marl_arena.launch.server import ServerOptions, connect
from marl_arena.tournaments.command import settings_of
from marl_arena.tournaments.entrants import EntrantSpec, Program, parse_entrants, programs, stored
from marl_arena.tournaments.folder import PRIVATE_NAME, TournamentFile
from marl_arena.tournaments.manifests import Manifests
from marl_arena.tournaments.monitor import Monitor
from marl_client.services import TournamentClient, describe, require_whole
from marl_server.options import as_path, tls_context
from marl_server.tournaments.formats import TournamentFormat

_UPLOADS = 20
_SEATS_DESCRIBED = 4


class Ladder:
    """A running ladder. Use it in a `with` block, or call `close`."""

    address: str
    """HOST:PORT, with the port that was chosen."""
    url: str
    """Of the public leaderboard."""

    def __init__(self, saved: LadderFile, runner: LadderRunner, owned: ExitStack) -> None:
        self.address, self.url, self._runner, self._owned = saved.web, saved.url, runner, owned

    def wait(self) -> None:
        """Return once it is closed. Raises if it has failed, as when the disk is full."""
        self._runner.stopped.wait()
        if isinstance(error := self._runner.error, ArenaError | OSError):
            raise ArenaError(f"{error}\nOnce that is mended, the same command goes on.")
        if error:
            raise error

    def close(self) -> None:
        """Games and trials that are under way are played again when it is next served."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    env: str | None = None,
    entrants: Mapping[str, str | os.PathLike[str]] | None = None,
    *,
    out: str | os.PathLike[str],
    web: str | None = None,
    remove: Sequence[str] = (),
    uploads: int | None = None,
    memory: str | int | None = None,
    blocks: int | None = None,
    format: str | None = None,
    move_time: float | None = None,
    reserve: float | None = None,
    startup_time: float | None = None,
    opening_moves: int | None = None,
    concurrency: int | None = None,
    kw: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    no_fast: bool | None = None,
    seed: int | None = None,
    trust: bool = False,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
) -> Ladder:
    """Begin a ladder in the folder `out`, or go on with the one there, on background threads.

    The keywords are the flags of `marl ladder serve`. `entrants` are the host's own bots.
    """
    rules: dict[str, Any] = {
        "format": format,
        "move_time": move_time,
        "reserve": reserve,
        "startup_time": startup_time,
        "opening_moves": opening_moves,
        "concurrency": concurrency,
        "no_fast": no_fast,
        "seed": seed,
    }
    rules = {name: value for name, value in rules.items() if value is not None}
    settings, folder = _settings(blocks, rules), LadderFolder(out)
    tls = tls_context(as_path(tls_cert), as_path(tls_key))
    if uploads is not None:
        require_whole("uploads", uploads, 0, 2**31)
    given = _checked(parse_entrants(entrants or {}, {}), folder)
    if known := folder.read() if folder.exists() else None:
        saved, settings = TournamentFile.read(folder.path), folder.tournament().settings
        _require_same(saved, settings, env, kw, rules | {"max_episode_steps": max_episode_steps})
    else:
        saved = _new_file(folder, env, kw, format)
    removed = _removed([remove] if isinstance(remove, str) else remove, given, folder)
    earlier = known.bots if known else []
    sandbox = Sandbox.of(True, saved.memory if memory is None else memory)
    assert sandbox
    sandbox = replace(sandbox, hidden=frozenset(filter(None, [as_path(tls_key)])))
    saved = replace(saved, sandbox=True, memory=sandbox.memory, trust=trust or saved.trust)
    address, per_day = _address(web, known), known.uploads if known else _UPLOADS
    per_day = per_day if uploads is None else uploads

    with ExitStack() as stack:
        stack.enter_context(privately_writable(folder.path))
        factories = {saved.env: saved.factory} if saved.factory else {}
        connection = stack.enter_context(connect(ServerOptions(), factories, data=folder.path))
        aside = stack.enter_context(connect(ServerOptions(), factories))  # For trials and replays.
        steps = settings.env.max_episode_steps or max_episode_steps
        description = describe(connection, saved.env, saved.kwargs, steps)
        settings.env.CopyFrom(encode_described(description))
        sides = TournamentFormat.of(description, saved.format).sides
        client = TournamentClient(connection, PRIVATE_NAME)
        bots = list(_numbered(given, [name for name in earlier if name not in removed], folder))
        own = programs([bot for bot, _ in bots], description, saved.format, saved.trust, "cpu")
        specs = [program for program in own.values() if isinstance(program, AgentSpec)]
        sandbox = sandbox.around(connection, folder.path, specs)

        def program_of(entrant: pb.Entrant) -> Program:
            if entrant.name in own:
                return own[entrant.name]
            submitted = [stored(entrant, folder.path)]
            return programs(submitted, description, saved.format, False, "cpu")[entrant.name]

        runner = LadderRunner(client, Monitor(client, connection, folder.logs, sandbox), program_of)
        trials = Trials(aside, settings, program_of, folder, sandbox)
        intake, games = (
            Intake(folder, trials, runner, per_day),
            OwnGames(folder, runner, client, aside),
        )
        shown = _described(description, settings, sandbox.memory)
        site = LadderSite(folder, intake, Leaderboard(runner), games, shown)
        if known:
            client.resume([], blocks or 0)
        # The page opens before a new ladder is stored, so that a port in use leaves nothing behind.
        page = stack.enter_context(ExitStack())
        url = page.enter_context(site.serving(address, tls))
        if not known:
            with saved.written(folder.path):
                client.create(settings, [])
        address = f"{addresses.split(address)[0]}:{urlsplit(url).port}"
        taken = [*dict.fromkeys([*earlier, *map(owner_of, own)])]
        ladder = LadderFile(address, url, [*map(list, sides)], taken, per_day)
        folder.write(ladder)
        saved.write(folder.path)
        runner.enter([entry for _, entry in bots], removed)
        stack.enter_context(runner)
        stack.enter_context(intake)
        stack.callback(page.close)  # It closes first too.
        for text in filter(None, (sandbox.warning, _moved(known, ladder, folder))):
            console.say(f"warning: {text}")
        return Ladder(ladder, runner, stack.pop_all())


def _settings(blocks: int | None, rules: Mapping[str, Any]) -> pb.TournamentSettings:
    require_no_shared_server()
    for name in ("move_time", "startup_time"):
        if rules.get(name) == 0:
            flag = name.replace("_", "-")
            raise InputError(f"with --{flag} 0 a bot that hangs would hold up the ladder for ever")
    return settings_of(blocks, **rules, ladder=True)


def _new_file(
    folder: LadderFolder, env: str | None, kw: Mapping[str, Any] | None, format: str | None
) -> TournamentFile:
    if env is None:
        raise InputError(f"{folder.path} holds no ladder yet, so name an env")
    if (folder.path / "tournament.json").exists():
        raise TakenError(f"{folder.path} holds a tournament. Give the ladder another --out.")
    factory = ServerOptions().factories(env).get(env)
    return TournamentFile(PRIVATE_NAME, env, dict(kw or {}), factory, format or "", trust=False)


def _require_same(
    saved: TournamentFile,
    settings: pb.TournamentSettings,
    env: str | None,
    kw: Mapping[str, Any] | None,
    rules: Mapping[str, Any],
) -> None:
    """Games under other rules could not be rated together."""
    given = {"env": env, "kw": json.loads(json.dumps(dict(kw))) if kw else None, **rules}
    kept = {"env": saved.env, "kw": saved.kwargs, **rules_in(settings)}
    for name, value in given.items():
        if value is not None and value != kept[name]:
            what = name if name == "env" else f"--{name.replace('_', '-')}"
            was = "" if name == "seed" else f", {kept[name] or 'none'}"
            raise InputError(f"a ladder keeps its {what}{was}. For another, give another --out.")


def _address(web: str | None, known: LadderFile | None) -> str:
    """Port 0 is the one that it had, if any, since the links name it."""
    host, port = addresses.split(web or (known.web if known else "127.0.0.1:0"))
    return f"{host}:{port or (addresses.split(known.web)[1] if known else 0)}"


def _moved(known: LadderFile | None, ladder: LadderFile, folder: LadderFolder) -> str | None:
    if not (known and known.url != ladder.url and folder.secrets()):
        return None
    return (
        f"The links that were sent begin with {known.url}. `marl ladder invite` has the new ones."
    )


def _checked(given: list[EntrantSpec], folder: LadderFolder) -> list[EntrantSpec]:
    people = {*folder.secrets(), *(each.participant for each in folder.uploads())}
    for bot in given:
        if not isinstance(bot.agent, AgentName) or bot.agent.joins_by_itself:
            raise InputError(f"{bot.name!r} cannot run in a sandbox: name a file, folder or run")
        if checked_name(bot.name) in people:
            raise TakenError(f"{bot.name!r} is a participant. Give your bot another name.")
    return [replace(bot, name=checked_name(bot.name)) for bot in given]


def _removed(names: Iterable[str], given: Sequence[EntrantSpec], folder: LadderFolder) -> set[str]:
    owners = {*map(owner_of, folder.tournament().entrants)} if folder.exists() else set()
    for name in (removed := {*map(checked_name, names)}):
        if name not in owners:
            raise NotFoundError(f"the ladder has no bot {name!r}.{suggestion(name, owners)}")
        if any(bot.name == name for bot in given):
            raise InputError(f"{name!r} cannot be both entered and removed")
    return removed


def _numbered(
    given: Sequence[EntrantSpec], earlier: Collection[str], folder: LadderFolder
) -> Iterator[tuple[EntrantSpec, pb.Entrant]]:
    """The host's bots, old and new. One whose files have changed is a new entrant."""
    entrants = folder.tournament().entrants.values() if folder.exists() else ()
    last = {owner_of(entrant.name): entrant for entrant in entrants}
    bots = {bot.name: bot for bot in given}
    for name, entrant in last.items():
        if name in earlier and name not in bots and not entrant.retired:
            bots[name] = replace(stored(entrant, folder.path), name=name)
    for name, bot in bots.items():
        assert isinstance(bot.agent, AgentName)
        entry, old = bot.message(), last.get(name)
        entry.sha256 = Manifests(folder.path).enter(name, bot.agent)
        same = old and not old.retired and (old.agent, old.sha256) == (entry.agent, entry.sha256)
        entry.name = entrant_name(name, (number_of(old.name) if old else 0) + (not same))
        yield replace(bot, name=entry.name), entry


def _described(env: EnvDescription, settings: pb.TournamentSettings, memory: int) -> dict[str, str]:
    """What a participant needs to know of the game, by heading."""
    clock = settings.clock
    reserve = f", and {clock.reserve_seconds:g} s more in each game" * bool(clock.reserve_seconds)
    facts = {
        "a bot": "bot.py with a function act(observation, mask) that returns its action; or a "
        "program named play, which reads a line of JSON for each move and writes its action",
        "limits": f"{clock.move_seconds:g} s for a move{reserve}; "
        f"{settings.startup_seconds:g} s to start; {guard.size(memory)} of memory; no network",
    }
    seats = defaultdict[str, list[str]](list)
    for name, seat in env.seats.items():
        seen, moves = spaces.brief(seat.observation_space), spaces.brief(seat.action_space)
        seats[f"observes {seen}, and acts in {moves}"].append(name)
    kinds = list(seats.items())[:_SEATS_DESCRIBED]
    return facts | {f"as {console.listed(names)}": text for text, names in kinds}
