"""The rows that fill our tables and the peers' buffers: transitions of simple_spread's shape."""

from collections.abc import Iterator

import numpy as np

from marl.batch import Array

BATCH_SIZE = 256
_ROWS_PER_CHUNK = 1_000


def chunks(rows: int) -> Iterator[dict[str, Array]]:
    rng = np.random.default_rng(0)
    for start in range(0, rows, _ROWS_PER_CHUNK):
        count = min(_ROWS_PER_CHUNK, rows - start)
        yield {
            "observation": rng.random((count, 18), np.float32),
            "action": rng.random((count, 5), np.float32),
            "reward": rng.random(count, np.float32),
            "next_observation": rng.random((count, 18), np.float32),
            "terminated": rng.random(count) < 0.04,
        }


def raw_megabytes(rows: int) -> float:
    return rows * sum(column.nbytes for column in next(chunks(1)).values()) / 1e6
