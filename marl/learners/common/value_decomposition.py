"""What VDN and QMIX share: a Q-function for each seat of a side, learnt from the side's reward."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.description import Seat, alike
from marl.learners.common import checkpoints
from marl.learners.common.checkpoints import TRAINING, WEIGHTS, Stateful
from marl.learners.common.learner import Learner
from marl.learners.common.losses import n_step_target
from marl.learners.common.networks import GreedyActor
from marl.learners.common.q_learning import Estimates, QFunction, QTrainer, valid_steps
from marl.learners.settings.off_policy import VDNSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows

SettingsT = TypeVar("SettingsT", bound=VDNSettings)

_GROUPS = "weights.groups.safetensors"
"""The number of each seat's group, if there are several."""


class TeamEstimates(NamedTuple):
    """The seats' `Estimates` side by side. A seat that is absent, or has died, has zeros."""

    values: Tensor
    """[sequences, steps, seats]."""
    next_values: Tensor
    reward: Tensor
    """[sequences, steps]. The mean of the seats', so a reward that all get counts once."""
    discount: Tensor
    """[sequences, steps]. 0 once the last of the seats has terminated."""
    present: Array
    """bool [sequences, steps]. Whether any of the seats acted."""
    seats: list[Estimates]
    """Each group's own, as [its seats, sequences, steps, ...]."""


class SeatGroup(Learner[VDNSettings]):
    """Seats that are alike, and so share a Q-function. Each group saves files of its own."""

    def __init__(self, setup: Setup, settings: VDNSettings) -> None:
        super().__init__(setup, settings)
        self.q = QFunction(setup, settings, self.encode, self.rng)
        self.networks.update({"critic": self.q.network})
        self.training_state = self.q.training_state

    def estimate(self, lesson: Lesson) -> Estimates:
        """For all its seats in one pass, as [seats, sequences, steps, ...]."""
        names, shape = list(self.setup.seats), valid_steps(lesson).shape
        steps = Transitions.concatenate([lesson.joint[name] for name in names])
        present = np.concatenate([lesson.present[name].reshape(shape) for name in names])
        q = self.q.estimate(steps, present)
        return Estimates._make(each.reshape(len(names), shape[0], *each.shape[1:]) for each in q)


class TeamLearner(Agent, Generic[SettingsT]):
    """Plays each seat by its own observations. A subclass's `learn` mixes the seats' values.

    Only training needs the mixing, so the weights play any of the seats, with any teammates.
    """

    def __init__(self, setup: Setup, settings: SettingsT) -> None:
        super().__init__(setup)
        self.settings, self.view = settings, settings.view()
        self.groups = [
            SeatGroup(replace(setup, seats=seats, seed=setup.seed + number), settings)
            for number, seats in enumerate(_alike_seats(setup.seats))
        ]
        self.rng = self.groups[0].rng
        self._group_of = {name: group for group in self.groups for name in group.setup.seats}

    def prepare_training(self, *mixers: nn.Module, **training_state: Stateful) -> None:
        """The mixers are trained with the Q-functions. `training_state` is restored first."""
        lessons, first = self.settings.lessons(), self.groups[0]
        # The server counts a transition for each seat, and a lesson already grows with the seats.
        self.lessons = replace(lessons, rate=lessons.rate / len(self.setup.seats))
        trained = nn.ModuleList([*(group.q.network for group in self.groups), *mixers])
        self._trainer = QTrainer(self.setup, self.settings, trained, self.rng)
        first.training_state = training_state | first.training_state | self._trainer.training_state

    def act(self, rows: Rows) -> Array:
        exploration = self._trainer.exploration if self.setup.training else None
        return self._group_of[rows.seat].q.act(rows, exploration)

    def probabilities(self, rows: Rows) -> Array:
        return self._group_of[rows.seat].q.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        """That of its first seat."""
        return self.groups[0].q.greedy()

    def estimate(self, lesson: Lesson) -> TeamEstimates:
        seats = [group.estimate(lesson) for group in self.groups]
        discounts = torch.cat([q.discount for q in seats])
        return TeamEstimates(
            values=torch.cat([q.value for q in seats]).movedim(0, 2),
            next_values=(torch.cat([q.next_value for q in seats]) * discounts).movedim(0, 2),
            reward=torch.cat([q.reward for q in seats]).mean(dim=0) * self.settings.reward_scale,
            discount=discounts.amax(dim=0),
            present=np.concatenate([q.present for q in seats]).max(axis=0),
            seats=seats,
        )

    def update(
        self, lesson: Lesson, team: TeamEstimates, value: Tensor, next_value: Tensor
    ) -> Report:
        """Q-learning of the team's `value` and `next_value`, both [sequences, steps]."""
        gamma, n = self.settings.gamma, self.settings.n_step
        target = n_step_target(team.reward, team.discount, next_value, team.present, gamma, n)
        report = self._trainer.update(lesson, value, target, team.present, self.step)
        for group in self.groups:
            group.q.target.polyak_update(self.settings.tau)
        return report

    def save(self) -> Mapping[str, bytes]:
        files = {
            _numbered(name, number): data
            for number, group in enumerate(self.groups)
            for name, data in group.save().items()
        }
        if len(self.groups) > 1:
            numbers = {n: np.array(self.groups.index(group)) for n, group in self._group_of.items()}
            files[_GROUPS] = checkpoints.pack(numbers, self.settings.algorithm)
        return files

    def load(self, state: Mapping[str, bytes]) -> None:
        """Each group takes the files that were saved for its first seat."""
        numbers = checkpoints.unpack(_GROUPS, state[_GROUPS])[0] if _GROUPS in state else {}
        for group in self.groups:
            number = int(numbers.get(group.setup.seat.name, 0))
            names = {name: _numbered(name, number) for name in (WEIGHTS, TRAINING)}
            group.load({name: state[saved] for name, saved in names.items() if saved in state})


def _alike_seats(seats: Mapping[str, Seat]) -> list[dict[str, Seat]]:
    groups: list[list[Seat]] = []
    for seat in seats.values():
        if group := next((group for group in groups if alike(group[0], seat)), None):
            group.append(seat)
        else:
            groups.append([seat])
    return [{seat.name: seat for seat in group} for group in groups]


def _numbered(file: str, group: int) -> str:
    return file.replace(".", f".{group}.", 1) if group else file
