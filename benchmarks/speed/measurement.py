"""Taking one reading in a fresh process, so that none inherits another's caches or garbage."""

import json
import os
import pkgutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

ROOT = Path(__file__).parents[2]
THREADS = 1
"""For torch and NumPy, in every process of ours and of the peers."""


class MeasurementError(Exception):
    """A measurement gave no reading."""


@dataclass(frozen=True)
class Measurement:
    """A call of one of the functions in `work`."""

    function: str
    """MODULE:NAME. It is named and not imported, so only its own process loads a peer."""
    arguments: str
    """A JSON object."""

    @classmethod
    def of(cls, function: str, **arguments: object) -> Self:
        return cls(function, json.dumps(arguments, sort_keys=True))

    def __str__(self) -> str:
        return f"{self.function} {self.arguments}"

    def take(self) -> float:
        # MARL_SERVER would send our side of the work to some other machine.
        variables = {
            name: text for name, text in os.environ.items() if not name.startswith("MARL_")
        }
        child = subprocess.run(
            [sys.executable, "-m", __name__, self.function, self.arguments],
            cwd=ROOT,
            env=variables | {"OMP_NUM_THREADS": str(THREADS)},
            capture_output=True,
            text=True,
        )
        if child.returncode:
            raise MeasurementError(f"{self} exited with {child.returncode}:\n{child.stderr}")
        return float(child.stdout.splitlines()[-1])  # Libraries print banners before it.


if __name__ == "__main__":
    _, function, arguments = sys.argv
    print(pkgutil.resolve_name(f"{__package__}.work.{function}")(**json.loads(arguments)))
