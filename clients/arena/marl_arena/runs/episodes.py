"""The episodes of a checkpoint's evaluations, as the run keeps them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from marl.batch import Array
from marl_arena.runs.files import reading_json, write_json

VERSION = 1


@dataclass(frozen=True)
class Episodes:
    """Those that count in one evaluation match, in order. Each array has an entry for each."""

    seed: int
    """The match's."""
    numbers: Array
    lengths: Array
    returns: Mapping[str, Array]
    """By seat."""
    random_seats: Sequence[str] = ()
    """The seats that `random` took over from the checkpoint's agents."""


def write_episodes(path: Path, matches: Sequence[Episodes]) -> None:
    write_json(path, VERSION, {"matches": [*map(_encode, matches)]})


def read_episodes(path: Path, seats: Sequence[str]) -> list[Episodes]:
    with reading_json(path, VERSION) as fields:
        return [_decode(match, seats) for match in fields["matches"]]


def _encode(match: Episodes) -> dict[str, Any]:
    return {
        "seed": match.seed,
        "random_seats": match.random_seats,
        "episodes": match.numbers.tolist(),
        "lengths": match.lengths.tolist(),
        "returns": {seat: returns.tolist() for seat, returns in match.returns.items()},
    }


def _decode(fields: Mapping[str, Any], seats: Sequence[str]) -> Episodes:
    numbers, lengths = (np.array(fields[key], np.int64) for key in ("episodes", "lengths"))
    returns = {seat: np.array(fields["returns"][seat], np.float64) for seat in seats}
    if any(column.shape != (len(numbers) or 1,) for column in (lengths, *returns.values())):
        raise ValueError("it needs a length and each seat's return for every episode")
    if not np.isfinite(list(returns.values())).all():  # The server refuses such a reward.
        raise ValueError("a return is not a finite number")
    return Episodes(int(fields["seed"]), numbers, lengths, returns, list(fields["random_seats"]))
