"""`marl watch`: replay one episode on a private env, and write its frames as a GIF."""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from marl.batch import Array
from marl.envs.adapters import EnvAdapter, TupleAdapter, adapt
from marl.errors import InputError, NotFoundError
from marl.system.files import replacing
from marl_arena import console, evaluation
from marl_arena.agents import lineup
from marl_arena.launch.server import ServerOptions, connect
from marl_arena.runs.run import Run
from marl_arena.tournaments.folder import PRIVATE_NAME, TournamentFile
from marl_client import private
from marl_client.connection import Connection
from marl_client.private.remote import EnvError
from marl_client.services import TournamentClient, describe, match_settings
from marl_server.envs.renderer import Renderer
from marl_server.matches.records import Record
from marl_server.tournaments.store import TournamentStore

_MOST_FRAMES = 600
_LONGEST_SIDE = 640
_LAST_FRAME_MS = 1500


@dataclass(frozen=True)
class Film:
    """The result of `watch`: the GIF's file, and the episode that it shows."""

    out: str
    env: str
    steps: int
    returns: dict[str, float]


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

    with source as (connection, record), replacing(out) as file:
        returns = _replay(connection, record, file)
    if not all(math.isclose(returns[s], record.returns.get(s, 0), abs_tol=1e-3) for s in returns):
        console.say(
            f"warning: the env paid {returns}, but the record says {record.returns}. It has "
            "changed, or does not repeat an episode from its seed, so the GIF shows another game."
        )
    return Film(str(out), record.env, len(record.actions), returns)


def _refuse(what: str, **flags: int | None) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"--{flag} does not apply to {what}")


@contextmanager
def _from_run(
    target: str, seed: int | None, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Record]]:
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
        yield connection, Record.parse(line.getvalue(), "the episode")


@contextmanager
def _from_record(
    path: Path, episode: int | None, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Record]]:
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        records = (Record.parse(line, f"line {number} of {path}") for number, line in lines)
        record = next((each for each in records if episode in (None, each.episode)), None)
    if record is None:
        raise NotFoundError(f"{path} has no episode{'' if episode is None else f' {episode}'}")
    factories = options.stored_factories(record.env, record.env, path, trust)
    with connect(options, factories) as connection:
        yield connection, record


@contextmanager
def _from_tournament(
    folder: Path, game: int, options: ServerOptions, trust: bool
) -> Iterator[tuple[Connection, Record]]:
    saved, store = TournamentFile.read(folder), folder / f"{PRIVATE_NAME}.sqlite"
    if saved.name != PRIVATE_NAME and not options.shared_address:
        raise InputError(f"the tournament {folder} is kept on a server: give --server")
    factories = options.stored_factories(saved.env, saved.factory, folder, trust)
    with connect(options, factories) as connection:
        if not 0 < game < 1 << 63:
            line = None
        elif saved.name == PRIVATE_NAME:
            line = _stored_record(store, game)
        else:
            games = TournamentClient(connection, saved.name).games(game - 1, with_records=True)
            first = next(games, None)
            line = first.record if first and first.id == game else None
        if line is None:
            raise NotFoundError(f"{folder} has no game {game}. Its games.csv lists them.")
        if not line:
            raise InputError(f"game {game} was forfeited unplayed, so there is nothing to watch")
        yield connection, Record.parse(line, f"game {game} of {folder}")


def _stored_record(path: Path, game: int) -> str | None:
    if not path.is_file():
        raise NotFoundError(f"{path}, which holds the tournament's games, is missing")
    return TournamentStore(path).find_record(game)


def _replay(connection: Connection, record: Record, file: IO[bytes]) -> dict[str, float]:
    """Write the GIF, and return each seat's return. A long episode skips frames."""
    env = describe(connection, record.env, record.kwargs)

    def build(kwargs: Mapping[str, Any]) -> EnvAdapter:
        proxy = private.make(connection, record.api, record.env, kwargs)
        is_tuple = (
            record.api == "gymnasium" and proxy.action_space != env.seats["agent_0"].action_space
        )
        return TupleAdapter(proxy) if is_tuple else adapt(proxy)

    steps = len(record.actions)
    stride = max(1, math.ceil(steps / _MOST_FRAMES))
    with closing(Renderer(env, build)) as renderer:
        renderer.reset(record.seed)
        frames = [_picture(_frame(renderer, record.env))]
        for number, actions in enumerate(record.actions):
            try:
                renderer.step(actions)
            except (LookupError, TypeError, ValueError) as error:
                cause = f"{type(error).__name__}: {error}"
                raise InputError(
                    f"step {number} of the record does not fit its env: {cause}"
                ) from None
            if (number + 1) % stride == 0 or number + 1 == steps:
                frames.append(_picture(_frame(renderer, record.env)))
    # Viewers slow down frames of under 20 ms. Skipping keeps the pace, until it would look jerky.
    step_ms = 1000 / renderer.fps
    _write_gif(file, frames, round(np.clip(step_ms * stride, 20, max(step_ms, 100)), -1))
    return renderer.returns


def _frame(renderer: Renderer, env: str) -> Array:
    try:
        return renderer.render()
    except EnvError as error:
        if ":" in env:  # The user's own code, whose traceback helps.
            raise
        raise InputError(f"env {env!r} cannot draw: {str(error).splitlines()[-1]}") from None


def _picture(frame: Array) -> Image.Image:
    picture = Image.fromarray(np.ascontiguousarray(frame, np.uint8))
    if (zoom := _LONGEST_SIDE // 2 // max(picture.size)) > 1:
        picture = picture.resize(
            (picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST
        )
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture.quantize(method=Image.Quantize.FASTOCTREE)


def _write_gif(file: IO[bytes], frames: Sequence[Image.Image], frame_ms: float) -> None:
    """A GIF has one size, and some envs' pictures grow as cards are dealt."""
    size = max(frame.width for frame in frames), max(frame.height for frame in frames)
    first, *rest = (frame if frame.size == size else _padded(frame, size) for frame in frames)
    durations = [frame_ms] * len(rest) + [max(frame_ms, _LAST_FRAME_MS)]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)


def _padded(frame: Image.Image, size: tuple[int, int]) -> Image.Image:
    canvas = Image.new("RGB", size, frame.convert("RGB").getpixel((0, 0)))
    canvas.paste(frame, ((size[0] - frame.width) // 2, (size[1] - frame.height) // 2))
    return canvas
