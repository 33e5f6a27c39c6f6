"""A checkpoint: a snapshot's files, and a manifest with their hashes and the agents' settings."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Self

from marl.agent import Setup
from marl.description import EnvDescription, Seat, carries_over, describe_spaces
from marl.errors import InputError, NotFoundError
from marl.learners import ALGORITHMS
from marl.replay.storage import Content, FileContent
from marl.system.files import make_folder, replacing, sync, writing
from marl.v1.match_pb2 import FileChunk
from marl_arena.runs.episodes import Episodes, write_episodes
from marl_arena.runs.files import reading_json, write_json
from marl_client.names import names_model

VERSION = 1
SCORE = "score.json"
VALIDATION, EVALUATION = "validation.json", "evaluation.json"
"""The episodes behind the score, and those of the closing evaluation.

They lie beside the weights that played them, so they move, or are replaced, with those.
"""
_RESULTS = (SCORE, VALIDATION, EVALUATION)
_MANIFEST, _MATCH = "manifest.json", "match.json"


@dataclass(frozen=True)
class SavedAgent:
    """What it takes to build one of the players again."""

    seats: Sequence[str]
    agent: str
    """Its name, such as `ppo` or `bot.py:act`. It is never a run."""
    settings: Mapping[str, Any]

    @property
    def code(self) -> list[str]:
        """The user's code that building it would run."""
        is_ours = self.agent in ("random", "remote", "human", *ALGORITHMS)
        own = not (is_ours or names_model(self.agent))
        network = self.settings.get("network")
        return [self.agent] * own + [str(network)] * (network is not None)

    def require_trust(self, run: str, trusted: bool) -> None:
        if self.code and not trusted:
            raise InputError(
                f"in {run}, {self.seats[0]} is played by the code {' and '.join(self.code)}. "
                "Add --trust (in Python, trust=True) to run it."
            )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    env: EnvDescription
    step: int
    agents: Sequence[SavedAgent]
    digests: Mapping[str, str]
    """Each file's SHA-256, by its path within the checkpoint."""

    @classmethod
    def open(cls, path: Path, env: EnvDescription) -> Self:
        with reading_json(path / _MANIFEST, VERSION) as fields:
            agents = [SavedAgent(**agent) for agent in fields["agents"]]
            return cls(path, env, int(fields["step"]), agents, dict(fields["files"]))

    @property
    def name(self) -> str:
        """RUN@STEP."""
        return f"{self.path.absolute().parents[1]}@{self.step}"

    @property
    def is_whole(self) -> bool:
        """Whether it has more than its weights."""
        return _MATCH in self.digests

    def find_first(self, setup: Setup) -> tuple[SavedAgent, Seat]:
        """`find` for a player's first seat, whose agent plays all of its seats."""
        return self.find(next(iter(setup.seats.values())))

    def agent_for(self, setup: Setup, trusted: bool) -> SavedAgent:
        """The agent that plays these seats, if it fits them and may be run."""
        saved, held = self.find_first(setup)
        for seat in setup.seats.values() if saved.agent in ALGORITHMS else ():
            # One agent may hold seats of unequal spaces. Each is compared with its like.
            own = self._held(saved, seat) or held
            if not carries_over(own, seat):
                raise InputError(
                    f"the weights of {self.name} do not fit seat {seat.name}: they are for "
                    f"{describe_spaces(own)}, and the seat has {describe_spaces(seat)}"
                )
        if who := {"remote": "a remote program", "human": "a person"}.get(saved.agent):
            raise InputError(f"in {self.name}, {held.name} was {who}. Name it again.")
        saved.require_trust(self.name, trusted)
        self.state(saved)
        return saved

    def state(self, agent: SavedAgent) -> dict[str, bytes]:
        """What the agent needs in order to play: its weights or, if it has none, all it saved."""
        return {path.rpartition("/")[2]: self.read(path) for path in self._weight_files(agent)}

    def require_whole(self) -> None:
        """Raise unless a match can be resumed from this checkpoint."""
        if not self.is_whole:
            raise InputError(
                f"{self.name} has only weights, and no later checkpoint is whole. "
                f"Start a new run from them with --set init={self.name}."
            )
        for name in self.digests:
            with self._reading(name) as path, path.open("rb") as file:
                self._require_digest(name, hashlib.file_digest(file, "sha256").hexdigest())

    def snapshot(self) -> dict[str, Content]:
        """Its files. Tables stay on disk, unverified but by `require_whole` and by the server."""
        return {
            name: _OnDisk(_within(self.path, name))
            if name.startswith("tables/")
            else self.read(name)
            for name in self.digests
        }

    def shrink(self) -> None:
        """Delete all but the weights and results. If interrupted, calling it again finishes it."""
        kept = {
            path: self.digests[path] for agent in self.agents for path in self._weight_files(agent)
        }
        _write_manifest(self.path, self.step, self.agents, kept)
        spared = {self.path / name for name in (*kept, _MANIFEST, _MATCH, *_RESULTS)}
        for path in sorted(self.path.rglob("*"), reverse=True):
            if path.is_file() and path not in spared:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        (self.path / _MATCH).unlink(missing_ok=True)

    def write_score(self, score: float, matches: Sequence[Episodes]) -> None:
        """The score comes last, since a checkpoint that lacks one is evaluated again."""
        write_episodes(self.path / VALIDATION, matches)
        write_json(self.path / SCORE, VERSION, {"score": score})

    def write_evaluation(self, match: Episodes) -> None:
        write_episodes(self.path / EVALUATION, [match])

    def _weight_files(self, agent: SavedAgent) -> list[str]:
        folder = f"players/{self.agents.index(agent)}/"
        paths = [path for path in self.digests if path.startswith(folder)]
        return [path for path in paths if path.startswith(f"{folder}weights")] or paths

    def _held(self, agent: SavedAgent, seat: Seat) -> Seat | None:
        """The agent's seat of that name or, if it has none, one of its seats that fits."""
        held = [self.env.seats[name] for name in agent.seats]
        same = [own for own in held if own.name == seat.name]
        return next(iter(same or [own for own in held if carries_over(own, seat)]), None)

    def read(self, name: str) -> bytes:
        with self._reading(name) as path:
            data = path.read_bytes()
        self._require_digest(name, hashlib.sha256(data).hexdigest())
        return data

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = _within(self.path, name)
        try:
            yield path
        except OSError as error:
            raise InputError(f"the checkpoint is damaged: {path}: {error.strerror}") from None

    def _require_digest(self, name: str, digest: str) -> None:
        if digest != self.digests[name]:
            path = self.path / name
            raise InputError(f"the checkpoint is damaged: {path} is not as it was written")

    def find(self, seat: Seat) -> tuple[SavedAgent, Seat]:
        """The agent for a seat, and the seat that it was trained in.

        That is the same seat if it can be, or else one of the same role, or the other seat of a
        duel.
        """
        held = [(agent, self.env.seats[name]) for agent in self.agents for name in agent.seats]
        stem = seat.name.rstrip("0123456789")
        role = [name for name in self.env.seats if name.rstrip("0123456789") == stem]
        role = next((list(names) for names in self.env.roles if seat.name in names), role)
        duel = list(self.env.seats) if len(self.env.seats) == len(self.env.sides) == 2 else []
        for names in ([seat.name], role, duel):
            for agent, its_seat in held:
                if its_seat.name in names:
                    return agent, its_seat
        known = ", ".join(its_seat.name for _, its_seat in held)
        raise NotFoundError(f"{self.name} has no agent for seat {seat.name}. It has: {known}.")


class _OnDisk:
    """Implements `Content` for a file, which is opened for each slice."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __len__(self) -> int:
        return self._path.stat().st_size

    def __getitem__(self, span: slice, /) -> bytes:
        with self._path.open("rb") as file:
            return FileContent(file)[span]


def write_checkpoint(
    checkpoints: Path,
    chunks: Iterable[FileChunk],
    agents: Sequence[SavedAgent],
    step: int | None = None,
    before_commit: Callable[[int], None] = lambda step: None,
) -> int:
    """Write a checkpoint, whole or not at all. Returns its step: by default the snapshot's.

    `before_commit` is called with the step, and may raise to prevent the checkpoint.
    """
    with writing(checkpoints):
        make_folder(checkpoints)
    with writing(checkpoints), TemporaryDirectory(dir=checkpoints, prefix=".partial-") as scratch:
        folder, digests = Path(scratch, "checkpoint"), {}
        for name, pieces in itertools.groupby(chunks, key=lambda chunk: chunk.path):
            digest = hashlib.sha256()
            with replacing(_within(folder, name), secret=name == "tickets.json") as file:
                for data in (piece.data for piece in pieces):
                    file.write(data)
                    digest.update(data)
            digests[name] = digest.hexdigest()
        if step is None:
            step = int(json.loads((folder / _MATCH).read_bytes())["steps"])
        _write_manifest(folder, step, agents, digests)
        before_commit(step)
        if (final := checkpoints / str(step)).exists():
            shutil.move(final, scratch)
        folder.rename(final)
    for written in (*(path for path in final.rglob("*") if path.is_dir()), final, checkpoints):
        sync(written)
    return step


def read_score(folder: Path) -> float:
    with reading_json(folder / SCORE, VERSION) as fields:
        return float(fields["score"])


def _write_manifest(
    folder: Path, step: int, agents: Sequence[SavedAgent], digests: Mapping[str, str]
) -> None:
    manifest = {"step": step, "agents": [*map(asdict, agents)], "files": digests}
    write_json(folder / _MANIFEST, VERSION, manifest)


def _within(folder: Path, name: str) -> Path:
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise InputError(f"{name!r} is not a path within a checkpoint")
    return folder / path
