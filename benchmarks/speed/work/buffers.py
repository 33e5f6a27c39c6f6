"""Batches a second from replay buffers that live in the learner's own process."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from benchmarks.speed.work.experience import BATCH_SIZE, chunks
from benchmarks.speed.work.timing import per_second
from marl.batch import Array


def deque_batches(rows: int, seconds: float) -> float:
    """The buffer of most tutorials: a tuple for each row, stacked into columns when drawn."""
    # Built in one go, which is its best case: a draw walks the deque's blocks, and is many times
    # slower if they lie scattered among the rows.
    memory = deque([row for chunk in chunks(rows) for row in zip(*chunk.values(), strict=True)])

    def draw() -> Iterator[list[Array]]:
        while True:
            batch = random.sample(memory, BATCH_SIZE)
            yield [np.array(column) for column in zip(*batch, strict=True)]

    return per_second((1 for _ in draw()), seconds)


def torchrl_batches(rows: int, seconds: float) -> float:
    sys.modules["ray"] = None  # TorchRL would import it, if the extra is installed.
    # Here, so that the deque is measured without torch.
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    memory = ReplayBuffer(storage=LazyTensorStorage(rows), batch_size=BATCH_SIZE)
    for chunk in chunks(rows):
        memory.extend(TensorDict(chunk, batch_size=[len(chunk["reward"])]))
    drawn = (memory.sample() for _ in count())
    return per_second((1 for _ in drawn), seconds)
