"""Replays an episode on a private env, and draws it as a GIF. A tournament's game has a caption."""

import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from marl.batch import Array
from marl.envs.adapters import EnvAdapter, TupleAdapter, adapt
from marl.errors import InputError
from marl.ratings.games import Forfeit, Format, Game, Sides, winner
from marl_arena.tournaments.summary import result_of, shortened
from marl_client import private
from marl_client.connection import Connection
from marl_client.private.remote import EnvError
from marl_client.services import TournamentClient, describe
from marl_server.envs.renderer import Renderer
from marl_server.matches.records import Record

_MOST_FRAMES = 600
_LONGEST_SIDE = 640
_LAST_FRAME_MS = 1500
_CAPTION_WIDTH, _LINE_HEIGHT, _MARGIN = 420, 20, 8
_MOST_NAMES, _RESULT_LINES = 6, 3
_PAPER, _INK, _RESULT_INK = "#14181f", "#e6e9ef", "#ffc46b"


class Caption(NamedTuple):
    players: list[str]
    result: str


@dataclass(frozen=True)
class Episode:
    """A record, with what a tournament adds to it."""

    record: Record
    entrants: dict[str, str] = field(default_factory=dict)
    """By seat."""
    winner: str | None = None
    forfeits: dict[str, Forfeit] = field(default_factory=dict)
    stand_ins: dict[str, int] = field(default_factory=dict)
    """By seat: the first step that a stand-in played. Version 0.1 did not record it."""

    @classmethod
    def parse(cls, line: str | bytes, where: str) -> Self:
        record, fields = Record.parse(line, where), json.loads(line)
        try:
            entrants = {seat: str(name) for seat, name in fields.get("entrants", {}).items()}
            faults = {s: f for s, f in fields.get("forfeits", {}).items() if s in entrants}
            return cls(
                record,
                entrants,
                fields.get("winner"),
                {seat: Forfeit(why["fault"], str(why["detail"])) for seat, why in faults.items()},
                {seat: int(why["step"]) for seat, why in faults.items() if "step" in why},
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{where} is not a record: it has odd entrants or forfeits") from None

    @classmethod
    def of_game(cls, line: str, format: Format, sides: Sides, game: Game) -> Self:
        """With the names that `game` has."""
        known = {"entrants": dict(game.seats), "winner": winner(format, sides, game)}
        return cls.parse(json.dumps(json.loads(line) | known), f"game {game.id}")

    @property
    def steps(self) -> int:
        """Those that are shown: none after the forfeit that left no two entrants playing."""
        playing = set(self.entrants.values()) - {self.entrants[seat] for seat in self.forfeits}
        whole = len(self.record.actions)
        if self.stand_ins and len(playing) < 2:
            return int(np.clip(max(self.stand_ins.values()), 0, whole))
        return whole

    def caption(self, step: int) -> Caption:
        """Who made the moves up to this step, and in the last frame the result."""
        names = {seat: shortened(name) for seat, name in self.entrants.items()}
        seats_of: dict[str, list[str]] = {}
        for seat, name in names.items():
            seats_of.setdefault(name, []).append(seat)
        players = []
        for name, seats in list(seats_of.items())[:_MOST_NAMES]:
            since = [self.stand_ins.get(seat) for seat in seats if seat in self.forfeits]
            who = name
            if None in since:
                who = f"it or a stand-in, for {name}"
            elif any(first is not None and first < step for first in since):
                who = f"a stand-in, for {name}"
            players.append(f"{seats[0]}{f' +{len(seats) - 1}' * (len(seats) > 1)}: {who}")
        result = result_of(names, self.forfeits, self.winner and shortened(self.winner))
        return Caption(players, (result or "no winner") if step == self.steps else "")


@dataclass(frozen=True)
class Replay:
    returns: dict[str, float]
    """What the env had paid each seat at the end, or before the first forfeit."""
    warning: str | None
    """Why the GIF shows another game than the record."""


def record_of(tournament: TournamentClient, game: int) -> str:
    """The record of a game that counts. Empty if it was forfeited unplayed."""
    first = next(tournament.games(game - 1, with_records=True), None)
    return first.record if first and first.id == game else ""


def write_gif(connection: Connection, episode: Episode, file: IO[bytes]) -> Replay:
    """A long episode skips frames."""
    record, shown = episode.record, episode.steps
    stride = max(1, math.ceil(shown / _MOST_FRAMES))
    first_forfeit = min(
        (episode.stand_ins.get(seat, 0) for seat in episode.forfeits), default=shown
    )
    frames, returns = [], {}
    with closing(_renderer(connection, record)) as renderer:
        for step in _play(renderer, record):
            if step <= first_forfeit:
                returns = dict(renderer.returns)
            if step == shown or (step < shown and step % stride == 0):
                frames.append(_picture(_frame(renderer, record.env), episode.caption(step)))
    # Viewers slow down frames of under 20 ms. Skipping keeps the pace, until it would look jerky.
    step_ms = 1000 / renderer.fps
    frame_ms = round(np.clip(step_ms * stride, 20, max(step_ms, 100)), -1)
    _save(file, frames, frame_ms, _LAST_FRAME_MS * (3 if episode.forfeits else 1))
    paid = renderer.returns
    if all(math.isclose(paid[seat], record.returns.get(seat, 0), abs_tol=1e-3) for seat in paid):
        return Replay(returns, None)
    return Replay(
        returns,
        f"the env paid {paid}, but the record says {record.returns}. It has changed, or does not "
        "repeat an episode from its seed, so the GIF shows another game.",
    )


def _renderer(connection: Connection, record: Record) -> Renderer:
    env = describe(connection, record.env, record.kwargs)

    def build(kwargs: Mapping[str, Any]) -> EnvAdapter:
        proxy = private.make(connection, record.api, record.env, kwargs)
        is_tuple = (
            record.api == "gymnasium" and proxy.action_space != env.seats["agent_0"].action_space
        )
        return TupleAdapter(proxy) if is_tuple else adapt(proxy)

    return Renderer(env, build)


def _play(renderer: Renderer, record: Record) -> Iterator[int]:
    """Yields the number of steps taken, from 0."""
    renderer.reset(record.seed)
    yield 0
    for number, actions in enumerate(record.actions):
        try:
            renderer.step(actions)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"step {number} of the record does not fit its env: {cause}") from None
        yield number + 1


def _frame(renderer: Renderer, env: str) -> Array:
    try:
        return renderer.render()
    except EnvError as error:
        if ":" in env:  # The user's own code, whose traceback helps.
            raise
        raise InputError(f"env {env!r} cannot draw: {str(error).splitlines()[-1]}") from None


def _picture(frame: Array, caption: Caption) -> Image.Image:
    picture = Image.fromarray(np.ascontiguousarray(frame, np.uint8))
    if (zoom := _LONGEST_SIDE // 2 // max(picture.size)) > 1:
        picture = picture.resize(
            (picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST
        )
    if caption.players:
        picture = _captioned(picture, caption)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture.quantize(method=Image.Quantize.FASTOCTREE)


def _captioned(picture: Image.Image, caption: Caption) -> Image.Image:
    height = (len(caption.players) + _RESULT_LINES) * _LINE_HEIGHT + 2 * _MARGIN
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE - height), Image.Resampling.BOX)
    width = max(picture.width, _CAPTION_WIDTH)
    canvas = Image.new("RGB", (width, picture.height + height), _PAPER)
    canvas.paste(picture, ((width - picture.width) // 2, 0))
    letters = int((width - 2 * _MARGIN) / _font().getlength("0"))
    result = textwrap.wrap(caption.result, letters, max_lines=_RESULT_LINES, placeholder="…")
    lines = [(text, _INK) for text in caption.players]
    lines += [(line, _RESULT_INK) for line in result]
    for number, (line, ink) in enumerate(lines):
        top = picture.height + _MARGIN + number * _LINE_HEIGHT
        ImageDraw.Draw(canvas).text((_MARGIN, top), line, ink, _font())
    return canvas


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own has hardly more letters than ASCII."""
    import matplotlib  # Slow to import.

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 14)


def _save(file: IO[bytes], frames: Sequence[Image.Image], frame_ms: float, last_ms: float) -> None:
    """A GIF has one size, and some envs' pictures grow as cards are dealt."""
    size = max(frame.width for frame in frames), max(frame.height for frame in frames)
    first, *rest = (frame if frame.size == size else _padded(frame, size) for frame in frames)
    durations = [frame_ms] * len(rest) + [max(frame_ms, last_ms)]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)


def _padded(frame: Image.Image, size: tuple[int, int]) -> Image.Image:
    canvas = Image.new("RGB", size, frame.convert("RGB").getpixel((0, 0)))
    canvas.paste(frame, ((size[0] - frame.width) // 2, (size[1] - frame.height) // 2))
    return canvas
