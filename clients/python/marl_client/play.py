"""The play loop, which drives every agent: it calls `act`, `remember` and `learn`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from marl.actions import ActionError
from marl.agent import Agent, Decision, Deferred, LessonRequest, Report, Setup
from marl.batch import Array
from marl.errors import ArenaError, InputError
from marl.replay.buffer import check_priorities
from marl.replay.preprocessing import ImagePreprocessor
from marl.replay.transitions import TransitionAssembler
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_groups, decode_seats
from marl.wire.play import (
    LessonReader,
    decode_decision,
    decode_rows,
    encode_request,
    write_decision,
)
from marl.wire.spaces import decode_space
from marl.wire.tensors import decode_tensors, write_tensor, write_tensors
from marl_client.agents import no_action
from marl_client.stdio import StdioAgent
from marl_client.stream import ReconnectingStream

_TURNS_PER_REPORT = 25


class EndedEarlyError(ArenaError):
    """The match ended before its budget, through no fault of this player's."""


class PlayObserver(Protocol):
    """Callbacks that follow one player's match, as for logging."""

    def on_start(self, start: pb.Start, agent: Agent) -> None: ...

    def on_rows(self, step: int, rows: list[Rows]) -> None: ...

    def on_progress(self, progress: pb.Progress) -> None: ...


class LearningLoop:
    """Gives an agent its transitions and lessons, and collects its reports for the server."""

    def __init__(self, agent: Agent, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        view = agent.view
        remembers = setup.training and type(agent).remember is not Agent.remember
        self._assemblers = {
            name: TransitionAssembler(
                view.seat(seat) if view else seat, setup.copies, setup.state_space
            )
            for name, seat in setup.seats.items()
            if remembers
        }
        self._reader = LessonReader(setup, agent.lessons or LessonRequest())
        self._teammates_shared: dict[str, dict[str, Array]] = {}
        # What the agent has reported and the server has not yet been told.
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._unread: list[Mapping[str, float]] = []
        self._updates = self._turns = 0
        self._priorities: list[tuple[Array, Array]] = []
        self._shared: Mapping[str, Array] = {}

    def request(self) -> pb.LessonRequest | None:
        wanted = self._agent.lessons
        return encode_request(wanted, self._agent.view) if wanted and self._setup.training else None

    def remember(self, given: Iterable[Rows]) -> None:
        for rows in given if self._assemblers else ():
            transitions = self._assemblers[rows.seat].observe(rows)
            if transitions and (report := self._agent.remember(transitions)):
                self._collect(report)

    def acted(self, actions: pb.Actions, rows: Rows) -> None:
        if self._assemblers:
            # Read as the server reads it, so that we remember the action that the env receives.
            decision = decode_decision(actions, self._setup.seats[rows.seat], rows)
            self._assemblers[rows.seat].acted(decision.actions, decision.extras)

    def learn(self, turn: pb.Turn) -> None:
        for shared in turn.shared:
            self._teammates_shared[shared.seat] = decode_tensors(shared.tensors)
        if turn.HasField("lessons"):
            for lesson, ids in self._reader.read(turn.lessons, self._teammates_shared):
                self._collect(self._agent.learn(lesson) or Report(), ids)

    def write_act(self, act: pb.Act) -> None:
        """Add the priorities, shared tensors and metrics since the last Act."""
        if self._priorities:
            ids, values = map(np.concatenate, zip(*self._priorities, strict=True))
            write_tensor(act.priorities.ids, ids)
            write_tensor(act.priorities.values, values)
            self._priorities.clear()
        if self._shared:
            write_tensors(act.shared, self._shared)
            self._shared = {}
        self._turns += 1
        if self._turns >= _TURNS_PER_REPORT and (self._updates or self._metrics or self._unread):
            act.progress.CopyFrom(self.progress())

    def save(self) -> pb.Saved:
        if self._setup.pipeline and (report := self._agent.finish_update()):
            self._collect(report)
        progress = self.progress()  # First, since it may name a loss that has diverged.
        return pb.Saved(state=self._agent.save(), progress=progress)

    def progress(self) -> pb.Progress:
        """The means of the metrics since this was last called."""
        for metrics in self._unread:
            self._add(metrics)
        self._unread.clear()
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        progress = pb.Progress(metrics=means, updates=self._updates)
        self._metrics.clear()
        self._updates = self._turns = 0
        return progress

    def _collect(self, report: Report, ids: Array | None = None) -> None:
        if not isinstance(report, Report):
            raise InputError(
                f"an agent returned a {type(report).__name__} from learning. "
                "Return None or a marl.Report, as in Report(metrics={'loss': loss})."
            )
        if isinstance(report.metrics, Deferred):
            self._unread.append(report.metrics)
        else:
            self._add(report.metrics)
        self._updates += report.updates
        if isinstance(report.shared, Deferred):
            self._shared = report.shared
        elif report.shared:  # Copied, since the agent goes on learning before they are sent.
            self._shared = {name: np.array(tensor) for name, tensor in report.shared.items()}
        if report.priorities is not None and ids is not None:
            priorities = np.array(report.priorities, np.float64)
            check_priorities(ids, priorities)
            self._priorities.append((ids, priorities))

    def _add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics[name].append(float(value))


def play(
    stream: ReconnectingStream,
    join: pb.Join,
    build: Callable[[Setup], Agent],
    *,
    device: str,
    settings: Mapping[str, Any],
    about: Mapping[str, str],
    observer: PlayObserver | None = None,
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
                agent = learning = None  # Or two agents' memory would be needed at once.
                setup = _setup(start, device, settings)
                agent = _build(build, setup, start)
                if observer:
                    observer.on_start(start, agent)
                learning = LearningLoop(agent, setup)
                stream.send(pb.PlayRequest(ready=pb.Ready(lessons=learning.request(), about=about)))
                try:
                    response = _PlayLoop(stream, agent, setup, learning, observer).run()
                except ActionError:
                    learning.progress()  # A loss that is still unread may have diverged.
                    raise
                if isinstance(agent, StdioAgent):
                    agent.close()
            if not response.end.more:
                break
    except BaseException as error:
        leave = pb.Leave(reason=_reason(error), wrong_action=isinstance(error, ActionError))
        stream.send(pb.PlayRequest(leave=leave))
        raise
    finally:
        stream.close()
    if agent is None and response.end.before_join:
        raise EndedEarlyError(f"the ticket's tournament has already ended: {response.end.detail}")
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


class _PlayLoop:
    """Answers one match's messages."""

    def __init__(
        self,
        stream: ReconnectingStream,
        agent: Agent,
        setup: Setup,
        learning: LearningLoop,
        observer: PlayObserver | None,
    ) -> None:
        self._stream, self._agent, self._setup = stream, agent, setup
        self._learning, self._observer = learning, observer
        self._preprocessors = {
            name: ImagePreprocessor(agent.view, seat, setup.copies)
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
        if self._observer:
            self._observer.on_rows(turn.step, given)
        if self._preprocessors:
            given = [self._preprocessors[rows.seat](rows) for rows in given]
        self._agent.step = turn.step
        self._learning.remember(given)

        request = pb.PlayRequest()
        act = request.act
        act.tick = turn.tick
        for rows in filter(None, map(Rows.acting, given)):
            decision = self._agent.act(rows)
            if decision is None:
                raise no_action(seats[rows.seat])
            if not isinstance(decision, Decision):
                decision = Decision(decision)
            write_decision(actions := act.actions.add(), decision, seats[rows.seat])
            self._learning.acted(actions, rows)
        self._learning.write_act(act)
        self._send(request, act.progress)

        self._learning.learn(turn)

    def _save(self) -> None:
        saved = self._learning.save()
        self._send(pb.PlayRequest(saved=saved), saved.progress)

    def _send(self, request: pb.PlayRequest, progress: pb.Progress) -> None:
        self._stream.send(request)
        if self._observer:
            self._observer.on_progress(progress)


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
        pipeline=start.pipeline,
        device=device,
        settings=settings,
    )


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted"
    text = str(error) if isinstance(error, ArenaError) else f"{type(error).__name__}: {error}"
    return text[:1000].encode(errors="replace").decode()
