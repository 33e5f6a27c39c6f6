"""`marl watch`: play one episode again on a private env, and write its frames as a GIF."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from marl.errors import InputError, NotFoundError
from marl.files import replacing
from marl_arena import display, evaluation, hosting, lineup
from marl_arena.replaying import Record, replay
from marl_arena.runs.run import Run
from marl_arena.tournaments.folder import PRIVATE_NAME, Pointer
from marl_client import envs, private
from marl_client.connection import Connection
from marl_client.matches import match_settings
from marl_client.private.raising import EnvError
from marl_client.tournaments import Tournament
from marl_server.tournaments.store import Store

_MOST_FRAMES = 600
_LONGEST_SIDE = 640
_LAST_FRAME_MS = 1500


@dataclass(frozen=True)
class Film:
    """What `watch` wrote."""

    out: str
    env: str
    steps: int
    returns: dict[str, float]


@dataclass(frozen=True)
class _Host:
    """Where envs run, and whether code that a file names may."""

    site: hosting.Site
    trust: bool

    @contextmanager
    def hosting(self, env: str, factory: str | None, named_by: Path) -> Iterator[hosting.Operator]:
        own = hosting.own_env(factory, self.site.server) if factory else {}
        if own and not self.trust:
            raise InputError(
                f"the env of {named_by} is built by the code {factory}. "
                "Add --trust (in Python, trust=True) to run it."
            )
        factories = {env: own[factory]} if factory and own else {}
        with hosting.hosted(self.site, factories) as connection:
            yield connection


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
    text, host = os.fspath(target), _Host(hosting.Site(server, token_file, tls_ca), trust)
    path = Path(text).expanduser()
    if path.is_file():
        _refuse("a record", game=game, seed=seed)
        source, default = _recorded(path, episode, host), path.with_name(f"{path.stem}.gif")
    elif (path / "tournament.json").is_file():
        _refuse("a tournament", episode=episode, seed=seed)
        if game is None:
            raise InputError(f"say which game to watch: --game ID, from {path / 'games.csv'}")
        source, default = _contested(path, game, host), path / f"game-{game}.gif"
    elif Run.is_named_by(text):
        _refuse("a run", game=game, episode=episode)
        source, default = _played(text, seed, host), Run.named_by(text).path / "episode.gif"
    else:
        raise NotFoundError(f"{text} is not a run, a record or a tournament's folder")
    out = Path(out or default).expanduser()
    if out.suffix.lower() != ".gif":
        raise InputError(f"{out} would hold a GIF: end its name with .gif")

    with source as (connection, record), replacing(out) as file:
        returns = _film(connection, record, file)
    if not all(math.isclose(returns[s], record.returns.get(s, 0), abs_tol=1e-3) for s in returns):
        display.say(
            f"warning: the env paid {returns}, but the record says {record.returns}. It has "
            "changed, or does not repeat an episode from its seed, so the GIF shows another game."
        )
    return Film(str(out), record.env, len(record.actions), returns)


def _refuse(what: str, **flags: int | None) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"--{flag} does not apply to {what}")


@contextmanager
def _played(target: str, seed: int | None, host: _Host) -> Iterator[tuple[Connection, Record]]:
    """The first episode that `marl eval` would play."""
    run, checkpoint = Run.named_by(target), Run.checkpoint_named_by(target)
    seed = evaluation.unseen(run.settings.get("seed", 0)) if seed is None else seed
    settings, line = match_settings(episodes=1, seed=seed, record=True), io.BytesIO()
    with host.hosting(run.env.id, run.factory, run.path) as connection:
        env = envs.describe(connection, run.env.id, run.env.kwargs)
        entries = lineup.saved(checkpoint, env, lineup.vacant(env, []))
        lineup.settle(env, entries, {}, "auto", host.trust)
        with evaluation.scratch() as folder:
            evaluation.play(connection, env, entries, settings, folder, line, progress=False)
        yield connection, Record.parse(line.getvalue(), "the episode")


@contextmanager
def _recorded(path: Path, episode: int | None, host: _Host) -> Iterator[tuple[Connection, Record]]:
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        records = (Record.parse(line, f"line {number} of {path}") for number, line in lines)
        record = next((each for each in records if episode in (None, each.episode)), None)
    if record is None:
        raise NotFoundError(f"{path} has no episode{'' if episode is None else f' {episode}'}")
    with host.hosting(record.env, record.env, path) as connection:
        yield connection, record


@contextmanager
def _contested(folder: Path, game: int, host: _Host) -> Iterator[tuple[Connection, Record]]:
    pointer, store = Pointer.read(folder), folder / f"{PRIVATE_NAME}.sqlite"
    if pointer.name != PRIVATE_NAME and not hosting.given(host.site.server):
        raise InputError(f"the tournament {folder} is kept on a server: give --server")
    with host.hosting(pointer.env, pointer.factory, folder) as connection:
        if not 0 < game < 1 << 63:
            line = None
        elif pointer.name == PRIVATE_NAME:
            line = _stored(store, game)
        else:
            first = next(
                Tournament(connection, pointer.name).games(game - 1, with_records=True), None
            )
            line = first.record if first and first.id == game else None
        if line is None:
            raise NotFoundError(f"{folder} has no game {game}. Its games.csv lists them.")
        if not line:
            raise InputError(f"game {game} was forfeited unplayed, so there is nothing to watch")
        yield connection, Record.parse(line, f"game {game} of {folder}")


def _stored(path: Path, game: int) -> str | None:
    if not path.is_file():
        raise NotFoundError(f"{path}, which holds the tournament's games, is missing")
    with closing(Store(path)) as store:
        try:
            return store.record(game)
        except IndexError:
            return None


def _film(connection: Connection, record: Record, file: IO[bytes]) -> dict[str, float]:
    """Write the GIF, and return what the env paid each seat. A long episode is thinned out."""
    description = envs.describe(connection, record.env, record.kwargs)
    steps = len(record.actions)
    stride = max(1, math.ceil(steps / _MOST_FRAMES))
    frames = []
    with closing(_drawing_env(connection, record)) as env:
        for step, returns in enumerate(replay(record, description, env)):  # noqa: B007
            if step % stride == 0 or step == steps:
                frames.append(_picture(record.env, env))
        step_ms = 1000 / (env.metadata.get("render_fps") or 10)
    # Viewers slow a frame of under 20 ms right down. Thinning keeps the pace, until it would jerk.
    _write_gif(file, frames, round(np.clip(step_ms * stride, 20, max(step_ms, 100)), -1))
    return returns


def _drawing_env(connection: Connection, record: Record) -> Any:
    try:
        kwargs = record.kwargs | {"render_mode": "rgb_array"}
        return private.make(connection, record.api, record.env, kwargs)
    except InputError:  # It may draw without being asked to.
        return private.make(connection, record.api, record.env, record.kwargs)


def _picture(id: str, env: Any) -> Image.Image:
    frame = None
    if "rgb_array" in (env.metadata.get("render_modes") or ["rgb_array"]):  # Or it opens a window.
        try:
            frame = env.render()
        except NotImplementedError:
            pass
        except EnvError as error:
            if ":" in id:  # The user's own code, whose traceback helps.
                raise
            raise InputError(f"env {id!r} cannot draw: {str(error).splitlines()[-1]}") from None
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        raise InputError(
            f'env {id!r} draws no pictures: with render_mode="rgb_array", its render() must '
            "return an array [height, width, 3]"
        )
    picture = Image.fromarray(np.ascontiguousarray(frame[..., :3], np.uint8))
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
