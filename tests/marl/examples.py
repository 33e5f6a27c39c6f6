"""Spaces and rows that the tests of the pure library share."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl import batch
from marl.rows import Rows


def narrow_discrete(n, start):
    """Without the keyword `dtype`, which the light install's oldest Gymnasium lacks."""
    space = Discrete(n, start=start)
    space.dtype = np.dtype(np.int8)
    return space


SPACES = {
    "box": Box(-1, 1, (3,)),
    "scalar box": Box(0, 1, (), np.float64),
    "empty box": Box(0, 1, (0,)),
    "image": Box(0, 255, (4, 5, 3), np.uint8),
    "half box": Box(-2, 2, (2,), np.float16),
    "bool box": Box(0, 1, (2, 2), bool),
    "wide integer box": Box(0, 2**64 - 1, (2,), np.uint64),
    "unbounded box": Box(-np.inf, np.inf, (2,)),
    "unbounded integer box": Box(-np.inf, np.inf, (2,), np.int32),
    "uneven box": Box(np.float32([-np.inf, 0, 3]), np.float32([1, np.inf, 4])),
    "discrete": Discrete(5),
    "discrete with start": Discrete(3, start=-1),
    "narrow discrete": narrow_discrete(100, -50),
    "multi-discrete": MultiDiscrete([2, 3]),
    "2-d multi-discrete": MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, -1], [10, 0]]),
    "multi-binary": MultiBinary(4),
    "2-d multi-binary": MultiBinary([2, 3]),
    "text": Text(6, min_length=0, charset="aé猫🙂"),
    "nested": Dict(
        [
            ("z", Tuple([Discrete(2), Dict([("b/~", Text(3)), ("a", Box(0, 1, (2,)))])])),
            ("a", MultiBinary(2)),
        ]
    ),
}


def make_rows(copy, *, episode=0, move=0, reward=0.0, observation=None, mask=None, **flags):
    """Rows of agent_0. A scalar stands for a whole column, and a row acts unless a flag ends it."""

    def column(values, dtype):
        return np.broadcast_to(values, len(copy)).astype(dtype)

    ends = {
        name: column(flags.pop(name, False), bool) for name in ("terminated", "truncated", "void")
    }
    return Rows(
        seat="agent_0",
        copy=column(copy, np.int32),
        episode=column(episode, np.int64),
        move=column(move, np.int32),
        observation=np.zeros((len(copy), 1), np.float32) if observation is None else observation,
        mask=None if mask is None else np.array(mask, bool),
        reward=column(reward, np.float64),
        acts=~np.any(list(ends.values()), axis=0),
        **ends,
        **flags,
    )


def assert_same(got, expected):
    """The batches have the same nesting, order of keys, dtypes, shapes and values."""
    assert repr(batch.apply(np.shape, got)) == repr(batch.apply(np.shape, expected))
    for one, other in zip(batch.arrays(got), batch.arrays(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
