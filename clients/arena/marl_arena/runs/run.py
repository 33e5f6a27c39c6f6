"""A run's folder, and the settings that it began with."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from google.protobuf import json_format

from marl.description import EnvDescription, carries_over
from marl.errors import InputError, NotFoundError, TakenError
from marl.system.files import locked, writing
from marl.v1 import env_pb2
from marl.wire.envs import decode_description, encode_description
from marl_arena.runs import metrics, provenance
from marl_arena.runs.checkpoint import EVALUATION, SCORE, VALIDATION, Checkpoint, read_score
from marl_arena.runs.episodes import Episodes, read_episodes
from marl_arena.runs.files import reading_json, write_json

VERSION = 1
_SETTINGS = "run.json"
_WRITTEN = ("checkpoints", "metrics.csv", "curve.png", "losses.png", "tensorboard", provenance.FILE)


@dataclass(frozen=True)
class Run:
    path: Path
    env: EnvDescription
    factory: str | None
    """The user's code that builds the env, if it is not in the catalogue."""
    settings: Mapping[str, Any]
    """What training was asked to do."""

    @staticmethod
    def new_path(out: str | os.PathLike[str] | None, env: str) -> Path:
        """A folder for a new run: `out`, which must not hold one, or else a new one in runs/."""
        if out is None:
            name = re.sub(r"[^\w-]+", "-", env.rpartition("/")[2])
            # The time alone would be the same for several seeds that a script starts together.
            return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        path = Path(out).expanduser()
        if (path / _SETTINGS).exists():
            raise TakenError(f"{path} already holds a run. Give another --out, or remove it.")
        for name in _WRITTEN:
            if (path / name).exists():
                raise TakenError(f"a run would overwrite {path / name}. Give another --out.")
        if path.is_file():
            raise InputError(f"{path} is a file, and a run needs a folder. Give another --out.")
        return path

    @staticmethod
    def of_seed(out: Path, seed: int) -> Path:
        return out / f"seed-{seed}"

    @staticmethod
    def seeds_in(out: Path) -> list[Path]:
        """The runs that `--seeds` has made in a folder, in order; none if it is a run itself."""
        found = [] if (out / _SETTINGS).is_file() else out.glob(f"seed-*/{_SETTINGS}")
        seeds = {file.parent: file.parent.name.removeprefix("seed-") for file in found}
        return sorted((at for at in seeds if seeds[at].isdecimal()), key=lambda at: int(seeds[at]))

    @contextlib.contextmanager
    def created(self, local: bool = False) -> Iterator[None]:
        """Make the run, and be its only writer until the block ends. See `Provenance.local`."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            self.new_path(self.path, self.env.id)
            try:
                self.write_settings()
                self.record_provenance(0, local)
                yield
            finally:
                if self.is_empty:
                    self.discard()

    def record_provenance(self, step: int, local: bool) -> None:
        provenance.record(self.path, step, self.env.id, self.factory, local)

    def write_settings(self) -> None:
        env = json_format.MessageToDict(
            encode_description(self.env), preserving_proto_field_name=True
        )
        fields = {"settings": self.settings, "factory": self.factory, "env": env}
        write_json(self.path / _SETTINGS, VERSION, fields)

    def reading_settings(self) -> contextlib.AbstractContextManager[object]:
        """Turns errors in the block into one that names the settings' file as damaged."""
        return reading_json(self.path / _SETTINGS, VERSION)

    def prune(self) -> None:
        """Shrink all checkpoints but the last, and remove what a killed writer has left."""
        for partial in self.checkpoints.glob(".partial-*"):
            shutil.rmtree(partial)
        for temporary in self.path.glob(".*.[0-9]*.tmp"):
            temporary.unlink()
        for step in self.steps()[:-1]:
            if (self.checkpoints / str(step) / "match.json").exists():
                self.checkpoint(step).shrink()

    def rewind(self, step: int) -> Path | None:
        """Go back to a step, from which its match goes on anew.

        Later checkpoints move to a run of their own within this one, whose folder is returned.
        """
        aside = None
        if later := [each for each in self.steps() if each > step]:
            names = (self.path / f"before-restart-{number}" for number in itertools.count(1))
            aside = replace(self, path=next(path for path in names if not path.exists()))
            with writing(aside.path):
                aside.checkpoints.mkdir(parents=True)
                aside.write_settings()
                provenance.write(aside.path, provenance.read(self.path))
                shutil.copyfile(self.metrics, aside.metrics)
                for each in map(str, reversed(later)):
                    (self.checkpoints / each).rename(aside.checkpoints / each)
        metrics.cut(self.metrics, step)
        return aside.path if aside else None

    @property
    def is_empty(self) -> bool:
        return not (self.steps() or metrics.has_lines(self.metrics))

    def discard(self) -> None:
        """Remove a run that is empty, so its folder can be used again. Logs stay."""
        for name in (_SETTINGS, provenance.FILE, "metrics.csv", "tickets.csv"):
            (self.path / name).unlink(missing_ok=True)
        for folder in (self.logs, self.path):
            with contextlib.suppress(OSError):
                folder.rmdir()

    @classmethod
    def open(cls, path: Path) -> Self:
        if seeds := cls.seeds_in(path):
            raise NotFoundError(f"{path} holds a run for each seed. Name one, such as {seeds[0]}.")
        if not (path / _SETTINGS).is_file():
            raise NotFoundError(f"{path} is not a run: it has no {_SETTINGS}")
        with reading_json(path / _SETTINGS, VERSION) as fields:
            try:
                env = json_format.ParseDict(fields["env"], env_pb2.EnvDescription())
            except json_format.ParseError as error:
                raise ValueError(error) from None
            return cls(path, decode_description(env), fields["factory"], fields["settings"])

    @staticmethod
    def is_named_by(text: str) -> bool:
        return (_split(text)[0] / _SETTINGS).is_file()

    @classmethod
    def named_by(cls, text: str) -> Self:
        """The run in RUN or RUN@STEP."""
        return cls.open(_split(text)[0])

    @classmethod
    def checkpoint_named_by(cls, text: str) -> Checkpoint:
        """The checkpoint RUN@STEP or RUN@best, or for a plain RUN its latest."""
        run, which = cls.named_by(text), _split(text)[1]
        if not (steps := run.steps()):
            raise NotFoundError(f"the run {run.path} has no checkpoint")
        if which in ("", "best"):
            return run.checkpoint(run.best() if which else steps[-1])
        # The tick that reaches a step may pass it, by less than a step of each copy.
        for step in steps if which.isdecimal() else ():
            if 0 <= step - int(which) < run.settings.get("copies", 1):
                return run.checkpoint(step)
        known = ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-3:]]))
        raise NotFoundError(f"{run.path} has no checkpoint {which!r}. It has: {known}, best.")

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.checkpoints / str(step), self.env)

    def as_trained(self, env: EnvDescription) -> EnvDescription:
        """Its env as it is now described, but without masks that training did not have."""
        then, now = self.env.seats, env.seats
        fits = then.keys() == now.keys() and all(carries_over(then[s], now[s]) for s in now)
        has_gained = fits and any(now[s].masked and not then[s].masked for s in now)
        return replace(env, seats=then) if has_gained else env

    def best(self) -> int:
        """The step with the highest score, the later of equals; or the last, if none has one."""
        scores = self.scores()
        return max(scores, key=lambda step: (scores[step], step), default=self.steps()[-1])

    def scores(self) -> dict[int, float]:
        """By step, for the checkpoints that have been evaluated."""
        folders = {step: self.checkpoints / str(step) for step in self.steps()}
        return {step: read_score(at) for step, at in folders.items() if (at / SCORE).exists()}

    def validation(self, step: int) -> list[Episodes]:
        """The matches behind a checkpoint's score. The first release kept none."""
        return self._matches(step, VALIDATION)

    def evaluation(self, step: int) -> list[Episodes]:
        """The match of the closing evaluation, if training has ever ended at this checkpoint."""
        return self._matches(step, EVALUATION)

    def last_evaluation(self) -> list[Episodes]:
        """That of the last checkpoint. An earlier one's says nothing of the run as it is now."""
        return self.evaluation(steps[-1]) if (steps := self.steps()) else []

    def _matches(self, step: int, name: str) -> list[Episodes]:
        path = self.checkpoints / str(step) / name
        return read_episodes(path, list(self.env.seats)) if path.exists() else []

    def steps(self) -> list[int]:
        """The step counts of its whole checkpoints, in order."""
        manifests = self.checkpoints.glob("*/manifest.json")
        return sorted(int(m.parent.name) for m in manifests if m.parent.name.isdecimal())

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def events(self) -> Path:
        return self.path / "tensorboard"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"


def _split(text: str) -> tuple[Path, str]:
    folder, at, which = text.rpartition("@")
    if not at or Path(text).expanduser().is_dir():
        return Path(text).expanduser(), ""
    return Path(folder).expanduser(), which
