"""The learning half of the play loop: an agent's transitions and lessons, and what it reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from marl.agent import Agent, Report, Setup
from marl.batch import Array
from marl.errors import InputError
from marl.experience.assembler import Assembler
from marl.experience.table import check_priorities
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.decisions import decode_decision
from marl.wire.lessons import LessonReader, encode_request
from marl.wire.tensors import decode_tensors, write_tensor, write_tensors

_TURNS_PER_REPORT = 25


class Study:
    def __init__(self, agent: Agent, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        view = agent.view
        remembers = setup.training and type(agent).remember is not Agent.remember
        self._assemblers = {
            name: Assembler(view.seat(seat) if view else seat, setup.copies, setup.state_space)
            for name, seat in setup.seats.items()
            if remembers
        }
        self._reader = LessonReader(setup, is_joint=bool(agent.lessons and agent.lessons.joint))
        self._teammates_shared: dict[str, dict[str, Array]] = {}
        # What the agent has reported and the server has not yet been told.
        self._metrics: dict[str, list[float]] = defaultdict(list)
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
                self._note(report)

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
                self._note(self._agent.learn(lesson) or Report(), ids)

    def write_act(self, act: pb.Act) -> None:
        """Add what has come of learning since the last Act."""
        if self._priorities:
            ids, values = map(np.concatenate, zip(*self._priorities, strict=True))
            write_tensor(act.priorities.ids, ids)
            write_tensor(act.priorities.values, values)
            self._priorities.clear()
        if self._shared:
            write_tensors(act.shared, self._shared)
            self._shared = {}
        self._turns += 1
        if self._turns >= _TURNS_PER_REPORT and (self._updates or self._metrics):
            act.progress.CopyFrom(self.progress())

    def progress(self) -> pb.Progress:
        """The means of the metrics since this was last called."""
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        progress = pb.Progress(metrics=means, updates=self._updates)
        self._metrics.clear()
        self._updates = self._turns = 0
        return progress

    def _note(self, report: Report, ids: Array | None = None) -> None:
        if not isinstance(report, Report):
            raise InputError(
                f"an agent returned a {type(report).__name__} from learning. "
                "Return None or a marl.Report, as in Report(metrics={'loss': loss})."
            )
        for name, value in report.metrics.items():
            self._metrics[name].append(float(value))
        self._updates += report.updates
        if report.shared:  # Copied, since the agent goes on learning before they are sent.
            self._shared = {name: np.array(tensor) for name, tensor in report.shared.items()}
        if report.priorities is not None and ids is not None:
            priorities = np.array(report.priorities, np.float64)
            check_priorities(ids, priorities)
            self._priorities.append((ids, priorities))
