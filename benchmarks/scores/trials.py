"""One row with one seed: a run, and its score beside it."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import marl_arena
from benchmarks.scores.rows import Row
from marl.system.files import locked, replacing


@dataclass(frozen=True)
class Result:
    score: float
    steps: int


@dataclass(frozen=True)
class Trial:
    row: Row
    seed: int
    folder: Path

    @property
    def run(self) -> Path:
        return self.folder / self.row.name / f"seed-{self.seed}"

    def result(self) -> Result | None:
        return Result(**json.loads(self._file.read_bytes())) if self._file.exists() else None

    def measure(self) -> Result:
        """A run that was cut short starts again, since resuming would change its score."""
        if self.run.exists():
            with locked(self.run):
                shutil.rmtree(self.run)
        trained = marl_arena.train(
            **self.row.flags, seed=self.seed, out=self.run, eval_every=0, progress=False
        )
        result = Result(self.row.score(self.run), trained.steps)
        with replacing(self._file) as file:
            file.write(json.dumps(asdict(result)).encode())
        return result

    @property
    def _file(self) -> Path:
        return self.run / "benchmark.json"
