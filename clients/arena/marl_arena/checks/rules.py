"""The rules that a client must keep. Each is a promise, and a short script that tests it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl.description import Seat
from marl.spaces import Space
from marl.v1 import play_pb2 as pb
from marl.v1.tensor_pb2 import Part
from marl_arena.checks.candidate import Breach
from marl_arena.checks.examiner import Examiner

Script = Callable[[Examiner], None]

_INTEGERS: list[Any] = [np.dtype(f"{sign}{size}").type for sign in "iu" for size in (1, 2, 4, 8)]
_BEYOND_DOUBLES = 2**53 + 1


@dataclass(frozen=True)
class Rule:
    name: str
    promise: str
    needs: str | None
    """The rule without which this one cannot be judged."""
    script: Script


RULES: list[Rule] = []


def _rule(promise: str, needs: str | None = "turns") -> Callable[[Script], None]:
    def add(script: Script) -> None:
        RULES.append(Rule(script.__name__.replace("_", "-"), promise, needs, script))

    return add


def _seat(name: str = "agent_0", action: Space | None = None, masked: bool = False) -> Seat:
    return Seat(name, 0, Box(-1, 1, (3,)), Discrete(1000) if action is None else action, masked)


def _in_each(exam: Examiner, *spaces: Space) -> None:
    """A seat for each space, where it is both what is observed and what is done."""
    exam.start(
        *(Seat(f"agent_{index}", index, space, space) for index, space in enumerate(spaces)),
        copies=16,
    )
    exam.play(3)


@_rule("calls Play with its ticket and no deadline, and sends an empty Join", needs=None)
def join(exam: Examiner) -> None:
    exam.candidate.accept()


@_rule("answers Start with Ready, and each Turn with an Act of its tick", needs="join")
def turns(exam: Examiner) -> None:
    exam.start(seat := _seat(), copies=3)
    exam.play(2)
    exam.turn(exam.rows(seat, [1], move=2), skip=5)


@_rule("plays several matches on one stream, each from tick 1 and with spaces of its own")
def matches(exam: Examiner) -> None:
    clock = pb.Clock(move_seconds=exam.candidate.timeout)
    for name, start in (("agent_0", 0), ("agent_0", 10), ("agent_1", 20)):
        exam.start(_seat(name, Discrete(2, start=start)), clock=clock)
        exam.play(1)


@_rule("holds several seats with different spaces, of which a turn has only some")
def seats(exam: Examiner) -> None:
    first, second = _seat("pursuer", Discrete(2)), _seat("évadé", Discrete(2, start=5))
    exam.start(first, second, copies=3)
    exam.turn(exam.rows(first, [0]), exam.rows(second, [1, 2]))
    exam.turn(exam.rows(second, [0]))


@_rule("gives no action for a final row, and answers a turn in which no row acts")
def final_rows(exam: Examiner) -> None:
    exam.start(seat := _seat(), copies=2)
    exam.play(1)
    exam.turn(exam.rows(seat, [0, 0, 1], episode=[0, 2, 1], move=[1, 0, 1], endings="x.."))
    exam.turn(exam.rows(seat, episode=[2, 1], move=[1, 2], endings="tv"))


@_rule("plays on while one of its seats is dead, and takes it up again")
def deaths(exam: Examiner) -> None:
    mortal, survivor = _seat("agent_0"), _seat("agent_1")
    exam.start(mortal, survivor)
    exam.play(1)
    exam.turn(exam.rows(mortal, move=1, endings="x"), exam.rows(survivor, move=1))
    exam.turn(exam.rows(survivor, move=2))
    exam.turn(
        exam.rows(mortal, episode=[1]),
        exam.rows(survivor, [0, 0], episode=[0, 1], move=[3, 0], endings="t."),
    )


@_rule("acts in a Discrete, a MultiDiscrete and a MultiBinary, with starts and shapes")
def discrete(exam: Examiner) -> None:
    _in_each(
        exam,
        Discrete(3, start=-5),
        MultiDiscrete(np.array([[2, 3], [1, 4]]), start=np.array([[10, -10], [0, 7]])),
        MultiBinary(5),
        MultiBinary((2, 3)),
    )


@_rule("acts in a Box: scalar or of several dimensions, with any bounds")
def box(exam: Examiner) -> None:
    low, high = np.array([[-np.inf, 0, 3], [-1, np.inf, 3]], np.float32)
    _in_each(exam, Box(-1, 1, ()), Box(0, 2, (2, 1, 3)), Box(-np.inf, np.inf, (2,)), Box(low, high))


@_rule("acts in a Text, as code points")
def text(exam: Examiner) -> None:
    _in_each(exam, Text(6, min_length=2, charset="aé雪🎲"), Text(3, min_length=3, charset="🎲"))


@_rule("acts in nested Dicts and Tuples, with their leaves in order")
def nesting(exam: Examiner) -> None:
    def only(value: int) -> Space:
        return Discrete(1, start=value)

    inner = Dict([("z", only(1)), ("a/b~c", Tuple([only(2), only(3)]))])
    _in_each(exam, Dict([("b", inner), ("10", only(4)), ("9", Box(0, 1, (2,))), ("a", only(5))]))


@_rule("reads and acts in every dtype, with integers beyond 2^53")
def dtypes(exam: Examiner) -> None:
    wholes = [(np.iinfo(kind), kind) for kind in _INTEGERS]
    _in_each(
        exam,
        *(Box(-4, 4, (3,), kind) for kind in (np.float16, np.float32, np.float64)),
        Box(0, 1, (3,), np.bool_),
        *(Box(limit.min, limit.max, (3,), kind) for limit, kind in wholes),
        *(
            Discrete(1, start=min(limit.max - 1, _BEYOND_DOUBLES), dtype=kind)
            for limit, kind in wholes
        ),
    )


@_rule("keeps to the masks of a Discrete and a MultiDiscrete, also after a final row")
def masks(exam: Examiner) -> None:
    grid = MultiDiscrete(np.array([[2, 5], [3, 4]]), start=np.array([[0, 1], [-1, 9]]))
    for space in (Discrete(7, start=-3), grid):
        exam.start(seat := _seat(action=space, masked=True), copies=8)
        exam.play(1)
        exam.turn(exam.rows(seat, move=1, endings="x..t...."))


@_rule("takes rows with infos and a global state")
def grants(exam: Examiner) -> None:
    exam.start(seat := _seat(), state_space=Box(0, 1, (2, 2)))
    exam.turn(replace(exam.rows(seat), info=np.array([{"note": "雪", "score": [1, None]}])))


@_rule("joins messages that come in parts, of any size")
def parts_in(exam: Examiner) -> None:
    exam.start(seat := replace(_seat(), observation_space=Box(0, 255, (1024, 1024, 5), np.uint8)))
    exam.play(1)
    data = exam.compose(rows := exam.rows(seat, move=1)).SerializeToString()
    cuts = [0, 1, 100, *range(1000, len(data), 900_000), len(data)]
    exam.candidate.send(*(_part(data[a:b], last=b == len(data)) for a, b in pairwise(cuts)))
    exam.judge(rows)


@_rule("sends a large Act in parts")
def parts_out(exam: Examiner) -> None:
    exam.start(_seat(action=Box(-1, 1, (1100, 1000), np.float32)))
    exam.play(1)


@_rule("answers Save with Saved, plays on, and takes its state back in a Start")
def save(exam: Examiner) -> None:
    exam.start(seat := _seat(), training=True, steps=2)
    exam.play(1)
    exam.save()
    exam.turn(exam.rows(seat, move=1, endings="t"))
    exam.start(seat, training=True, state=exam.save())
    exam.play(1)


@_rule("rejoins by itself when its connection is cut, and plays on")
def rejoin(exam: Examiner) -> None:
    exam.start(seat := _seat())
    exam.play(1)
    exam.candidate.cut()
    exam.rejoin()
    exam.turn(exam.rows(seat, move=1))


@_rule("answers a repeated Turn or Save with the message that it kept", needs="rejoin")
def repeats(exam: Examiner) -> None:
    exam.start(seat := _seat(), copies=16, training=True)
    exam.play(2)  # Or an agent that is built anew, from the same seed, would draw the same.
    exam.candidate.send(turn := exam.compose(rows := exam.rows(seat, move=2)))
    act = exam.judge(rows)
    exam.candidate.cut()
    exam.rejoin()
    exam.candidate.send(turn)
    if exam.judge(rows) != act:
        raise Breach(f"its second Act for tick {act.tick} differs from its first")
    state = exam.save()
    exam.candidate.cut()
    exam.rejoin()
    if exam.save() != state:
        raise Breach(f"its second Saved for tick {act.tick} differs from its first")


@_rule("rejoins after a close with no End, and drops the parts that it had", needs="rejoin")
def bare_close(exam: Examiner) -> None:
    exam.start(seat := _seat())
    data = exam.compose(rows := exam.rows(seat)).SerializeToString()
    exam.candidate.send(first := _part(data[:20], last=False))
    exam.candidate.hang_up()
    exam.rejoin()
    exam.candidate.send(first, _part(data[20:], last=True))
    exam.judge(rows)


@_rule("closes the stream after the last End, and exits with 0")
def end(exam: Examiner) -> None:
    exam.start(_seat())
    exam.play(1)
    exam.end(more=False)
    exam.candidate.see_off()


def _part(data: bytes, *, last: bool) -> pb.PlayResponse:
    return pb.PlayResponse(part=Part(data=data, last=last))
