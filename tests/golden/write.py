"""Writes the golden messages: `python -m tests.golden.write`.

Each JSON file is made from the values here, and not by decoding its message.
"""

import json
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl import spaces
from marl.agent import Decision
from marl.description import EnvDescription, Seat
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_description, encode_seat
from marl.wire.play import write_decision, write_rows
from marl.wire.tensors import write_tensor, write_tensors

FOLDER = Path(__file__).parent
TICK, BIG = 7, 2**53 + 1  # The first integer that a float64 cannot hold.

EXTREMES = {
    "bool": [1, 0, 1],
    "int8": [-128, -1, 127],
    "int16": [-32768, 258, 32767],
    "int32": [-(2**31), 16909060, 2**31 - 1],
    "int64": [-(2**63), BIG, 2**63 - 1],
    "uint8": [0, 128, 255],
    "uint16": [0, 258, 65535],
    "uint32": [0, 2**31, 2**32 - 1],
    "uint64": [0, BIG, 2**64 - 1],
    "float16": [-65504, 2**-24, 0.333251953125],  # The lowest, a subnormal, and nearly a third.
    "float32": [-1.5, 0.1, 2**127],
    "float64": [-1e300, 0.1, 5e-324],
}
DTYPES = Dict(
    [(n, Box(*np.array([[min(v)] * 3, [max(v)] * 3], n), dtype=n)) for n, v in EXTREMES.items()]
)
EVERY_DTYPE = {name: np.array([values], name) for name, values in EXTREMES.items()}

NESTED = Dict(
    [  # The keys are not in sorted order, and one needs escaping in its path.
        ("words", Text(4, min_length=1, charset="aé雪🎲")),
        ("a/b~c", Tuple([MultiBinary((2, 2)), Dict(speed=Box(-np.inf, np.inf, (), np.float64))])),
        ("bounds", Box(np.float32([0, -np.inf]), np.float32([1, 5]))),
        ("far", Discrete(3, start=BIG)),
    ]
)
NESTED_VALUES = {
    "words": np.array(["é雪🎲", "a"], "U4"),
    "a/b~c": (np.int8([[[1, 0], [0, 0]], [[0, 1], [1, 1]]]), {"speed": np.array([-2.5, 1e100])}),
    "bounds": np.float32([[0.25, -100], [1, 5]]),
    "far": np.int64([BIG, BIG + 2]),
}
DIALS = MultiDiscrete([2, 3], np.int32, start=[1, -1])

SEATS = [
    Seat("learner", 0, Box(-1, 1, (2,)), Discrete(3, start=-1), masked=True),
    Seat("dials", 1, Discrete(5, dtype=np.uint8), DIALS, masked=True),
    Seat("dtypes", 2, DTYPES, DTYPES),
    Seat("imbriqué", 3, NESTED, NESTED),
    Seat("dead", 4, Box(0, 255, (2, 2, 3), np.uint8), Discrete(2)),
]
TEAMMATE = Seat("teammate", 5, SEATS[0].observation_space, SEATS[0].action_space, masked=True)


def rows(seat, observation, copy, mask=None, **columns):
    """Acting first rows with no reward, but for the columns that are given."""

    def column(name, dtype, default):
        return np.array(columns.get(name, np.broadcast_to(default, len(copy))), dtype)

    return Rows(
        seat=seat,
        copy=np.int32(copy),
        episode=column("episode", np.int64, copy),
        move=column("move", np.int32, 0),
        observation=observation,
        mask=None if mask is None else np.array(mask, bool),
        reward=column("reward", np.float64, 0),
        terminated=column("terminated", bool, False),
        truncated=column("truncated", bool, False),
        void=column("void", bool, False),
        acts=column("acts", bool, True),
    )


ROWS = [
    rows(
        "learner",
        np.float32([[0.5, -0.5], [0, 1], [-1, 0.25]]),
        copy=[0, 0, 1],
        mask=[[0, 0, 0], [0, 0, 1], [1, 0, 0]],
        episode=[BIG + 1, BIG + 3, 1],
        move=[4, 0, 2],
        reward=[-1, 0, 0.1],
        terminated=[1, 0, 0],
        acts=[0, 1, 1],
    ),
    rows("dials", np.uint8([4, 0]), copy=[0, 1], mask=[[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]),
    rows("dtypes", EVERY_DTYPE, copy=[1]),
    rows("imbriqué", NESTED_VALUES, copy=[0, 1]),
    rows(
        "dead",
        np.uint8([np.arange(12).reshape(2, 2, 3), np.zeros((2, 2, 3))]),
        copy=[0, 1],
        move=[3, 1],
        truncated=[1, 0],
        void=[0, 1],
        acts=[0, 0],
    ),
]
ACTIONS = {
    "learner": np.int64([1, -1]),
    "dials": np.int32([[2, -1], [1, 1]]),
    "dtypes": EVERY_DTYPE,
    "imbriqué": NESTED_VALUES,
}
LESSONS = {
    "seat": np.int32([0, 5, 5, 0]),
    "copy": np.int32([0, 1, 0, 1]),
    "episode": np.int64([0, 1, 2, 1]),
    "move": np.int32([0, 1, 2, 0]),
    "observation": np.float32([[0, 0.5], [1, -1], [0.25, 0], [-0.5, 1]]),
    "mask": np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], bool),
    "action": np.int64([-1, 0, 1, 0]),
    "reward": np.float64([0, 0.5, -1, 2]),
    "discount": np.float32([1, 1, 0, 1]),
    "next_observation": np.float32([[0.5, 0], [-1, 1], [0, 0.25], [1, -0.5]]),
    "next_mask": np.array([[0, 1, 0], [1, 1, 1], [0, 0, 0], [1, 0, 0]], bool),
    "last": np.array([0, 0, 1, 1], bool),
}
IDS, CHANCES = np.int64([3, BIG, 0, 3]), np.float64([0.5, 0.125, 0.25, 0.5])
SHARED = {"target": np.float32([[1, 2], [3, 4]])}


def plain(number):
    if isinstance(number, float) and np.isinf(number):
        return "Infinity" if number > 0 else "-Infinity"
    return number


def values(array):
    flat = np.ravel(array).tolist()
    return list(map(str if array.dtype.name in ("int64", "uint64") else plain, flat))


def tensor(array, leaf=None):
    if array.dtype.kind == "U":
        width = leaf.space.max_length
        codes = np.uint32([[*map(ord, text.ljust(width, "\0"))] for text in array])
        return tensor(codes) | {"text": array.tolist()}
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values(array)}


def tensors(space, batch):
    return list(map(tensor, spaces.flatten(space, batch), spaces.leaves(space)))


def space_json(space):
    match space:
        case Dict():
            return {"kind": "dict", "keys": [*space], "spaces": [*map(space_json, space.values())]}
        case Tuple():
            return {"kind": "tuple", "spaces": [*map(space_json, space)]}
        case Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"kind": "text", **lengths, "charset": space.characters}
        case Box():
            own = {"kind": "box", "low": values(space.low), "high": values(space.high)}
        case Discrete():
            own = {"kind": "discrete", "n": str(space.n), "start": str(space.start)}
        case MultiDiscrete():
            counts = {"nvec": values(space.nvec), "start": values(space.start)}
            own = {"kind": "multi_discrete", **counts}
        case MultiBinary():
            own = {"kind": "multi_binary"}
    return own | {"dtype": np.dtype(space.dtype).name, "shape": space.shape}


def leaves_json(space):
    return [
        {"path": leaf.path, "dtype": "uint32", "shape": [leaf.space.max_length]}
        if isinstance(leaf.space, Text)
        else {"path": leaf.path, "dtype": leaf.dtype.name, "shape": leaf.shape}
        for leaf in spaces.leaves(space)
    ]


def seat_json(seat):
    return {
        "name": seat.name,
        "index": seat.index,
        "masked": seat.masked,
        "observation_space": space_json(seat.observation_space),
        "action_space": space_json(seat.action_space),
        "observation_leaves": leaves_json(seat.observation_space),
        "action_leaves": leaves_json(seat.action_space),
    }


def start():
    everyone = {seat.name: seat for seat in (*SEATS, TEAMMATE)}
    alone = tuple((name,) for name in everyone)
    env = EnvDescription("golden-v0", {}, "parallel", everyone, alone, alone, True, False, None)
    facts = {
        "match": "golden",
        "copies": 2,
        "training": True,
        "seed": 2**31 - 1,
        "ticket": "golden-ticket",
        "grace_seconds": 30.0,
    }
    message = pb.Start(
        env=encode_description(env),
        seats=map(encode_seat, SEATS),
        teammates=[encode_seat(TEAMMATE)],
        state={"weights.bin": b"\x00\xff\x80"},
        steps=BIG,
        **facts,
    )
    return pb.PlayResponse(start=message), facts | {
        "steps": str(BIG),
        "state": {"weights.bin": "00ff80"},
        "seats": list(map(seat_json, SEATS)),
        "teammates": [seat_json(TEAMMATE)],
    }


def rows_json(given, seat):
    names = ("copy", "episode", "move", "reward", "terminated", "truncated", "void", "acts")
    return {
        "seat": seat.name,
        **{name: values(getattr(given, name)) for name in names},
        "observation": tensors(seat.observation_space, given.observation),
        "mask": tensor(given.mask) if seat.masked else None,
    }


def turn():
    message = pb.Turn(tick=TICK, step=12, lessons=pb.Lessons(count=2))
    for given, seat in zip(ROWS, SEATS, strict=True):
        write_rows(message.rows.add(), given, seat, None)
    write_tensors(message.lessons.columns, LESSONS)
    write_tensor(message.lessons.ids, IDS)
    write_tensor(message.lessons.probabilities, CHANCES)
    write_tensors(message.shared.add(seat=TEAMMATE.name).tensors, SHARED)
    return pb.PlayResponse(turn=message), {
        "tick": str(TICK),
        "step": "12",
        "rows": list(map(rows_json, ROWS, SEATS)),
        "lessons": {
            "count": 2,
            "columns": {name: tensor(column) for name, column in LESSONS.items()},
            "ids": tensor(IDS),
            "probabilities": tensor(CHANCES),
        },
        "shared": [{"seat": TEAMMATE.name, "tensors": {"target": tensor(SHARED["target"])}}],
    }


def act():
    message, expected = pb.Act(tick=TICK), []
    for seat in SEATS:
        if (actions := ACTIONS.get(seat.name)) is not None:
            write_decision(message.actions.add(), Decision(actions), seat)
            expected.append({"seat": seat.name, "action": tensors(seat.action_space, actions)})
    return pb.PlayRequest(act=message), {"tick": str(TICK), "actions": expected}


def files():
    """Every file's content, by name."""
    made = {}
    for name, (message, expected) in {"start": start(), "turn": turn(), "act": act()}.items():
        made[f"{name}.binpb"] = message.SerializeToString(deterministic=True)
        made[f"{name}.json"] = f"{json.dumps(expected, ensure_ascii=False, indent=1)}\n".encode()
    whole = made["turn.binpb"]
    for index, data in enumerate([whole[:1], whole[1:1000], whole[1000:]]):
        response = pb.PlayResponse()
        response.part.data, response.part.last = data, index == 2
        made[f"turn.part{index}.binpb"] = response.SerializeToString()
    return made


if __name__ == "__main__":
    for name, content in files().items():
        (FOLDER / name).write_bytes(content)
