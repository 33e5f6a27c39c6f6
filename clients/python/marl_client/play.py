"""The play loop: the one piece of code that drives every agent."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from marl.actions import ActionError
from marl.agent import Agent, Decision, Setup
from marl.errors import ArenaError, InputError
from marl.experience.views import Viewer
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.decisions import write_decision
from marl.wire.envs import decode_groups, decode_seats
from marl.wire.rows import decode_rows
from marl.wire.spaces import decode_space
from marl_client.rejoining import RejoiningStream
from marl_client.study import Study


class EndedEarlyError(ArenaError):
    """The match ended before its budget, through no fault of this player's."""


class Witness(Protocol):
    """Follows what one player sees, and has no say in it."""

    def started(self, start: pb.Start, agent: Agent) -> None: ...

    def saw(self, step: int, rows: list[Rows]) -> None: ...

    def reported(self, progress: pb.Progress) -> None: ...


def play(
    stream: RejoiningStream,
    join: pb.Join,
    build: Callable[[Setup], Agent],
    *,
    device: str,
    settings: Mapping[str, Any],
    about: Mapping[str, str],
    witness: Witness | None = None,
) -> Agent | None:
    """Play until the last End, and return the last agent: each Start builds a new one.

    If anything raises, the server is told why.
    """
    agent, match = None, ""
    try:
        stream.send(pb.PlayRequest(join=join))
        while True:
            response = stream.receive()
            if response.HasField("start"):
                start, match = response.start, response.start.match
                setup = _setup(start, device, settings)
                agent = _build(build, setup, start)
                if witness:
                    witness.started(start, agent)
                study = Study(agent, setup)
                stream.send(pb.PlayRequest(ready=pb.Ready(lessons=study.request(), about=about)))
                response = _Loop(stream, agent, setup, study, witness).run()
            if not response.end.more:
                break
    except BaseException as error:
        leave = pb.Leave(reason=_reason(error), wrong_action=isinstance(error, ActionError))
        stream.send(pb.PlayRequest(leave=leave))
        raise
    finally:
        stream.close()
    if response.end.reason != pb.End.REASON_FINISHED:
        raise EndedEarlyError(f"match {match!r} ended early: {response.end.detail}")
    return agent


def _build(build: Callable[[Setup], Agent], setup: Setup, start: pb.Start) -> Agent:
    agent = build(setup)
    if not isinstance(agent, Agent):
        raise InputError(f"{type(agent).__name__} is not a subclass of marl.Agent")
    if start.state:
        agent.load(dict(start.state))
    return agent


class _Loop:
    def __init__(
        self,
        stream: RejoiningStream,
        agent: Agent,
        setup: Setup,
        study: Study,
        witness: Witness | None,
    ) -> None:
        self._stream, self._agent, self._setup = stream, agent, setup
        self._study, self._witness = study, witness
        self._viewers = {
            name: Viewer(agent.view, seat, setup.copies)
            for name, seat in setup.seats.items()
            if agent.view
        }

    def run(self) -> pb.PlayResponse:
        """Play one match, and return its End."""
        while True:
            response = self._stream.receive()
            match response.WhichOneof("message"):
                case "turn":
                    self._turn(response.turn)
                case "save":
                    self._save()
                case "rejected":
                    raise ActionError(response.rejected.reason)
                case "end":
                    return response

    def _turn(self, turn: pb.Turn) -> None:
        seats, state_space = self._setup.seats, self._setup.state_space
        given = [decode_rows(rows, seats[rows.seat], state_space) for rows in turn.rows]
        if self._witness:
            self._witness.saw(turn.step, given)
        if self._viewers:
            given = [self._viewers[rows.seat](rows) for rows in given]
        self._agent.step = turn.step
        self._study.remember(given)

        request = pb.PlayRequest()
        act = request.act
        act.tick = turn.tick
        for rows in filter(None, map(Rows.acting, given)):
            decision = self._agent.act(rows)
            if not isinstance(decision, Decision):
                decision = Decision(decision)
            write_decision(actions := act.actions.add(), decision, seats[rows.seat])
            self._study.acted(actions, rows)
        self._study.write_act(act)
        self._send(request, act.progress)

        self._study.learn(turn)

    def _save(self) -> None:
        saved = pb.Saved(state=self._agent.save(), progress=self._study.progress())
        self._send(pb.PlayRequest(saved=saved), saved.progress)

    def _send(self, request: pb.PlayRequest, progress: pb.Progress) -> None:
        self._stream.send(request)
        if self._witness:
            self._witness.reported(progress)


def _setup(start: pb.Start, device: str, settings: Mapping[str, Any]) -> Setup:
    return Setup(
        seats=decode_seats(start.seats),
        teammates=decode_seats(start.teammates),
        sides=decode_groups(start.env.sides),
        state_space=decode_space(start.state_space) if start.HasField("state_space") else None,
        copies=start.copies,
        steps=start.steps or None,
        seed=start.seed,
        training=start.training,
        device=device,
        settings=settings,
    )


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    text = str(error) if isinstance(error, ArenaError) else f"{type(error).__name__}: {error}"
    return text[:1000].encode(errors="replace").decode()
