"""`marl check --agent`: the protocol's rules for a client, each with a script that tests it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl.description import Seat
from marl.errors import ArenaError, InputError
from marl.spaces import Space
from marl.v1 import play_pb2 as pb
from marl.v1.tensor_pb2 import Part
from marl_arena.agents.names import AgentName
from marl_arena.checks.client_under_test import ClientUnderTest, ProtocolViolation
from marl_arena.checks.findings import Finding, skipped
from marl_arena.checks.scripted_matches import ScriptedMatches

_ONE_ENV = "marl check ENV --agent AGENT"
Script = Callable[[ScriptedMatches], None]
_INTEGERS: list[Any] = [np.dtype(f"{sign}{size}").type for sign in "iu" for size in (1, 2, 4, 8)]
_BEYOND_DOUBLES = 2**53 + 1


def check_client(agent: AgentName, timeout: float) -> Iterator[Finding]:
    """One process plays all the rules' matches. After a failure, a new one plays the rest."""
    if agent.kind == "learner":
        raise InputError(f"{agent.text} has no weights. Train it, and check the run: `{_ONE_ENV}`")
    if agent.kind in ("run", "model"):
        raise InputError(f"{agent.text} plays only its own env's spaces. Name that: `{_ONE_ENV}`")
    causes: dict[str | None, str] = {}  # For each rule that has not passed, the one that failed.
    server = None
    with ExitStack() as stack:
        for rule in RULES:
            if cause := causes.get(rule.needs):
                causes[rule.name] = cause
                yield skipped(rule.name, cause)
                continue
            server = server or ScriptedMatches(
                stack.enter_context(closing(ClientUnderTest(agent, timeout)))
            )
            yield (finding := _run_rule(rule, server))
            if finding.status == "fail":
                causes[rule.name] = rule.name
            if finding.status == "fail" or "matches" in causes:
                server = None
                stack.close()
    if causes and agent.kind in ("code", "stdio"):
        yield Finding("scope", "note", f"a bot that is written for one env needs `{_ONE_ENV}`")


def _run_rule(rule: "Rule", server: ScriptedMatches) -> Finding:
    try:
        rule.script(server)
    except ArenaError as error:
        return Finding(rule.name, "fail", str(error), server.client.log_tail())
    return Finding(rule.name, "pass", rule.promise)


@dataclass(frozen=True)
class Rule:
    name: str
    promise: str
    needs: str | None
    """The rule that must pass before this one can be tested."""
    script: Script


RULES: list[Rule] = []


def _rule(promise: str, needs: str | None = "turns") -> Callable[[Script], None]:
    def add(script: Script) -> None:
        RULES.append(Rule(script.__name__.replace("_", "-"), promise, needs, script))

    return add


def _seat(name: str = "agent_0", action: Space | None = None, masked: bool = False) -> Seat:
    return Seat(name, 0, Box(-1, 1, (3,)), Discrete(1000) if action is None else action, masked)


def _in_each(server: ScriptedMatches, *spaces: Space) -> None:
    """A seat for each space, where it is both what is observed and what is done."""
    server.start(
        *(Seat(f"agent_{index}", index, space, space) for index, space in enumerate(spaces)),
        copies=16,
    )
    server.play(3)


@_rule("calls Play with its ticket and no deadline, and sends an empty Join", needs=None)
def join(server: ScriptedMatches) -> None:
    server.client.accept()


@_rule("answers Start with Ready, and each Turn with an Act of its tick", needs="join")
def turns(server: ScriptedMatches) -> None:
    server.start(seat := _seat(), copies=3)
    server.play(2)
    server.turn(server.rows(seat, [1], move=2), skip=5)


@_rule("plays several matches on one stream, each from tick 1 and with spaces of its own")
def matches(server: ScriptedMatches) -> None:
    clock = pb.Clock(move_seconds=server.client.timeout)
    for name, start in (("agent_0", 0), ("agent_0", 10), ("agent_1", 20)):
        server.start(_seat(name, Discrete(2, start=start)), clock=clock)
        server.play(1)


@_rule("holds several seats with different spaces, of which a turn has only some")
def seats(server: ScriptedMatches) -> None:
    first, second = _seat("pursuer", Discrete(2)), _seat("évadé", Discrete(2, start=5))
    server.start(first, second, copies=3)
    server.turn(server.rows(first, [0]), server.rows(second, [1, 2]))
    server.turn(server.rows(second, [0]))


@_rule("gives no action for a final row, and answers a turn in which no row acts")
def final_rows(server: ScriptedMatches) -> None:
    server.start(seat := _seat(), copies=2)
    server.play(1)
    server.turn(server.rows(seat, [0, 0, 1], episode=[0, 2, 1], move=[1, 0, 1], endings="x.."))
    server.turn(server.rows(seat, episode=[2, 1], move=[1, 2], endings="tv"))


@_rule("plays on while one of its seats is dead, and takes it up again")
def deaths(server: ScriptedMatches) -> None:
    mortal, survivor = _seat("agent_0"), _seat("agent_1")
    server.start(mortal, survivor)
    server.play(1)
    server.turn(server.rows(mortal, move=1, endings="x"), server.rows(survivor, move=1))
    server.turn(server.rows(survivor, move=2))
    server.turn(
        server.rows(mortal, episode=[1]),
        server.rows(survivor, [0, 0], episode=[0, 1], move=[3, 0], endings="t."),
    )


@_rule("acts in a Discrete, a MultiDiscrete and a MultiBinary, with starts and shapes")
def discrete(server: ScriptedMatches) -> None:
    _in_each(
        server,
        Discrete(3, start=-5),
        MultiDiscrete(np.array([[2, 3], [1, 4]]), start=np.array([[10, -10], [0, 7]])),
        MultiBinary(5),
        MultiBinary((2, 3)),
    )


@_rule("acts in a Box: scalar or of several dimensions, with any bounds")
def box(server: ScriptedMatches) -> None:
    low, high = np.array([[-np.inf, 0, 3], [-1, np.inf, 3]], np.float32)
    _in_each(
        server, Box(-1, 1, ()), Box(0, 2, (2, 1, 3)), Box(-np.inf, np.inf, (2,)), Box(low, high)
    )


@_rule("acts in a Text, as code points")
def text(server: ScriptedMatches) -> None:
    _in_each(server, Text(6, min_length=2, charset="aé雪🎲"), Text(3, min_length=3, charset="🎲"))


@_rule("acts in nested Dicts and Tuples, with their leaves in order")
def nesting(server: ScriptedMatches) -> None:
    def only(value: int) -> Space:
        return Discrete(1, start=value)

    inner = Dict([("z", only(1)), ("a/b~c", Tuple([only(2), only(3)]))])
    _in_each(server, Dict([("b", inner), ("10", only(4)), ("9", Box(0, 1, (2,))), ("a", only(5))]))


@_rule("reads and acts in every dtype, with integers beyond 2^53")
def dtypes(server: ScriptedMatches) -> None:
    wholes = [(np.iinfo(kind), kind) for kind in _INTEGERS]
    _in_each(
        server,
        *(Box(-4, 4, (3,), kind) for kind in (np.float16, np.float32, np.float64)),
        Box(0, 1, (3,), np.bool_),
        *(Box(limit.min, limit.max, (3,), kind) for limit, kind in wholes),
        *(
            Discrete(1, start=min(limit.max - 1, _BEYOND_DOUBLES), dtype=kind)
            for limit, kind in wholes
        ),
    )


@_rule("keeps to the masks of a Discrete and a MultiDiscrete, also after a final row")
def masks(server: ScriptedMatches) -> None:
    grid = MultiDiscrete(np.array([[2, 5], [3, 4]]), start=np.array([[0, 1], [-1, 9]]))
    for space in (Discrete(7, start=-3), grid):
        server.start(seat := _seat(action=space, masked=True), copies=8)
        server.play(1)
        server.turn(server.rows(seat, move=1, endings="x..t...."))


@_rule("takes rows with infos and a global state")
def grants(server: ScriptedMatches) -> None:
    server.start(seat := _seat(), state_space=Box(0, 1, (2, 2)))
    server.turn(replace(server.rows(seat), info=np.array([{"note": "雪", "score": [1, None]}])))


@_rule("joins messages that come in parts, of any size")
def parts_in(server: ScriptedMatches) -> None:
    server.start(seat := replace(_seat(), observation_space=Box(0, 255, (1024, 1024, 5), np.uint8)))
    server.play(1)
    data = server.compose(rows := server.rows(seat, move=1)).SerializeToString()
    cuts = [0, 1, 100, *range(1000, len(data), 900_000), len(data)]
    server.client.send(*(_part(data[a:b], last=b == len(data)) for a, b in pairwise(cuts)))
    server.expect_act(rows)


@_rule("sends a large Act in parts")
def parts_out(server: ScriptedMatches) -> None:
    server.start(_seat(action=Box(-1, 1, (1100, 1000), np.float32)))
    server.play(1)


@_rule("answers Save with Saved, plays on, and takes its state back in a Start")
def save(server: ScriptedMatches) -> None:
    server.start(seat := _seat(), training=True, steps=2)
    server.play(1)
    server.save()
    server.turn(server.rows(seat, move=1, endings="t"))
    server.start(seat, training=True, state=server.save())
    server.play(1)


@_rule("rejoins by itself when its connection is cut, and plays on")
def rejoin(server: ScriptedMatches) -> None:
    server.start(seat := _seat())
    server.play(1)
    server.client.cut()
    server.rejoin()
    server.turn(server.rows(seat, move=1))


@_rule("answers a repeated Turn or Save with the message that it kept", needs="rejoin")
def repeats(server: ScriptedMatches) -> None:
    server.start(seat := _seat(), copies=16, training=True)
    server.play(2)  # Or an agent that is built anew, from the same seed, would draw the same.
    server.client.send(turn := server.compose(rows := server.rows(seat, move=2)))
    act = server.expect_act(rows)
    server.client.cut()
    server.rejoin()
    server.client.send(turn)
    if server.expect_act(rows) != act:
        raise ProtocolViolation(f"its second Act for tick {act.tick} differs from its first")
    state = server.save()
    server.client.cut()
    server.rejoin()
    if server.save() != state:
        raise ProtocolViolation(f"its second Saved for tick {act.tick} differs from its first")


@_rule("rejoins after a close with no End, and drops the parts that it had", needs="rejoin")
def bare_close(server: ScriptedMatches) -> None:
    server.start(seat := _seat())
    data = server.compose(rows := server.rows(seat)).SerializeToString()
    server.client.send(first := _part(data[:20], last=False))
    server.client.hang_up()
    server.rejoin()
    server.client.send(first, _part(data[20:], last=True))
    server.expect_act(rows)


@_rule("closes the stream after the last End, and exits with 0")
def end(server: ScriptedMatches) -> None:
    server.start(_seat())
    server.play(1)
    server.end(more=False)
    server.client.expect_exit()


def _part(data: bytes, *, last: bool) -> pb.PlayResponse:
    return pb.PlayResponse(part=Part(data=data, last=last))
