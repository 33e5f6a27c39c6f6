"""`marl watch`: replay one episode on a private env, and write its frames as a GIF."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from marl.errors import InputError, NotFoundError
from marl.ratings.games import Forfeit, Format, Game, Sides, winner
from marl.system.files import replacing
from marl.wire.games import decode_game
from marl_arena import console, evaluation
from marl_arena.agents import lineup
from marl_arena.launch.server import ServerOptions, connect
from marl_arena.runs.run import Run
from marl_arena.tournaments.folder import PRIVATE_NAME, TournamentFile
from marl_arena.tournaments.replays import Episode, write_gif
from marl_arena.tournaments.summary import result_of, rules_of
from marl_client.connection import Connection
from marl_client.services import TournamentClient, describe, match_settings
from marl_server.tournaments.formats import TournamentFormat
from marl_server.tournaments.store import TournamentStore


@dataclass(frozen=True)
class Film:
    """The result of `watch`: the GIF's file, and the episode that it shows."""

    out: str
    env: str
    steps: int
    returns: dict[str, float]
    """By seat. In a forfeited game, those from before a stand-in took over."""
    entrants: dict[str, str] = field(default_factory=dict)
    """By seat, in a tournament's game."""
    winner: str | None = None
    forfeits: dict[str, Forfeit] = field(default_factory=dict)
    """By seat."""


def watch(
    target: str | os.PathLike[str],
    *,
    game: int | None = None,
    episode: int | None = None,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    trust: bool = False,
    server: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> Film:
    """Write a GIF of a run's agents, of a record's `episode`, or of a tournament's `game`.

    The keywords are the flags of `marl watch`.
    """
    options, text = ServerOptions.of(locals()), os.fspath(target)
    path = Path(text).expanduser()
    if path.is_file():
        _refuse("a record", game=game, seed=seed)
        source = _from_record(path, episode, options, trust)
        default = path.with_name(f"{path.stem}.gif")
    elif (path / "tournament.json").is_file():
        _refuse("a tournament", episode=episode, seed=seed)
        if game is None:
            raise InputError(f"say which game to watch: --game ID, from {path / 'games.csv'}")
        source, default = _from_tournament(path, game, options, trust), path / f"game-{game}.gif"
    elif Run.is_named_by(text):
        _refuse("a run", game=game, episode=episode)
        source = _from_run(text, seed, options, trust)
        default = Run.named_by(text).path / "episode.gif"
    else:
        raise NotFoundError(f"{text} is not a run, a record or a tournament's folder")
    out = Path(out or default).expanduser()
    if out.suffix.lower() != ".gif":
        raise InputError(f"{out} would hold a GIF: end its name with .gif")

    with source as (connection, shown), replacing(out) as file:
        replay = write_gif(connection, shown, file)
    if replay.warning:
        console.say(f"warning: {replay.warning}")
    result = shown.entrants, shown.winner, shown.forfeits
    return Film(str(out), shown.record.env, shown.steps, replay.returns, *result)


def _refuse(what: str, **flags: int | None) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"--{flag} does not apply to {what}")


@contextmanager
def _from_run(
    target: str, seed: int | None, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Episode]]:
    """The first episode that `marl eval` would play."""
    run, checkpoint = Run.named_by(target), Run.checkpoint_named_by(target)
    seed = evaluation.held_out_seed(run.settings.get("seed", 0)) if seed is None else seed
    settings, line = match_settings(episodes=1, seed=seed, record=True), io.BytesIO()
    factories = options.stored_factories(run.env.id, run.factory, run.path, trust)
    with connect(options, factories) as connection:
        env = run.as_trained(
            describe(connection, run.env.id, run.env.kwargs, run.env.max_episode_steps)
        )
        specs = lineup.from_checkpoint(checkpoint, env, lineup.free_seats(env, []))
        lineup.resolve(env, specs, {}, "auto", trust)
        with evaluation.log_folder() as folder:
            evaluation.play(connection, env, specs, settings, folder, line, progress=False)
        yield connection, Episode.parse(line.getvalue(), "the episode")


@contextmanager
def _from_record(
    path: Path, episode: int | None, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Episode]]:
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        parsed = (Episode.parse(line, f"line {number} of {path}") for number, line in lines)
        found = next((each for each in parsed if episode in (None, each.record.episode)), None)
    if found is None:
        raise NotFoundError(f"{path} has no episode{'' if episode is None else f' {episode}'}")
    factories = options.stored_factories(found.record.env, found.record.env, path, trust)
    with connect(options, factories) as connection:
        yield connection, found


@contextmanager
def _from_tournament(
    folder: Path, id: int, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Episode]]:
    saved = TournamentFile.read(folder)
    if saved.name != PRIVATE_NAME and not options.shared_address:
        raise InputError(f"the tournament {folder} is kept on a server: give --server")
    factories = options.stored_factories(saved.env, saved.factory, folder, trust)
    with connect(options, factories) as connection:
        if not 0 < id < 1 << 63:
            found = None
        elif saved.name == PRIVATE_NAME:
            found = _stored(connection, saved, folder / f"{PRIVATE_NAME}.sqlite", id)
        else:
            found = _hosted(TournamentClient(connection, saved.name), id)
        if found is None:
            raise NotFoundError(f"{folder} has no game {id}. Its games.csv lists them.")
        yield connection, found


def _stored(connection: Connection, saved: TournamentFile, path: Path, id: int) -> Episode | None:
    if not path.is_file():
        raise NotFoundError(f"{path}, which holds the tournament's games, is missing")
    store = TournamentStore(path)
    if (line := store.find_record(id)) is None or not (contents := store.load()):
        return None
    if game := next((game for game in contents.games if game.id == id), None):
        env = describe(connection, saved.env, saved.kwargs)
        rules = TournamentFormat.of(env, contents.settings.format)
        return _played(line, rules.format, rules.sides, game)
    if not line:
        return None
    console.say(f"warning: game {id} no longer counts: an entrant was replaced or removed")
    return Episode.parse(line, f"game {id} of {path}")


def _hosted(tournament: TournamentClient, id: int) -> Episode | None:
    first = next(tournament.games(id - 1, with_records=True), None)
    if not (first and first.id == id):
        return None
    return _played(first.record, *rules_of(tournament.status()), decode_game(first))


def _played(line: str, format: Format, sides: Sides, game: Game) -> Episode:
    if not line:
        result = result_of(game.seats, game.forfeits, winner(format, sides, game))
        raise InputError(
            f"game {game.id} was forfeited unplayed, so there is nothing to watch: {result}"
        )
    return Episode.of_game(line, format, sides, game)
