"""QMIX: Rashid et al., "Monotonic value function factorisation for deep multi-agent reinforcement
learning", 2018.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.learners.common.encoding import Encoder
from marl.learners.common.learner import CentralNetworkState
from marl.learners.common.networks import NetworkFactory
from marl.learners.common.optimisers import TargetNetwork
from marl.learners.common.q_learning import after_burn_in, read, valid_steps
from marl.learners.common.value_decomposition import TeamEstimates, TeamLearner
from marl.learners.settings.off_policy import QMIXSettings
from marl.learners.settings.requirements import is_readable


class Mixer(nn.Module):
    """The team's value, from its seats' values and the state, by a network of one hidden layer.

    A hypernetwork of the state gives that network's weights. They are never negative, so the team's
    value rises with each seat's, and the seats' own argmaxes are the team's.
    """

    def __init__(
        self, factory: NetworkFactory, state: Sequence[Encoder], seats: int, width: int
    ) -> None:
        super().__init__()
        self._sizes = [seats * width, width, width, 1]
        self.hypernetwork = factory.build(state, sum(self._sizes), gain=0.25)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """[sequences, steps, seats] and [sequences, steps, features] to [sequences, steps]."""
        outputs = self.hypernetwork(state.flatten(0, 1)).unflatten(0, state.shape[:2])
        w1, b1, w2, b2 = outputs.split(self._sizes, dim=2)
        w1 = w1.unflatten(2, (values.shape[2], -1))
        hidden = nn.functional.elu((values.unsqueeze(3) * w1.abs()).sum(dim=2) + b1)
        total: Tensor = (hidden * w2.abs()).sum(dim=2) + b2.squeeze(2)
        return total


class QMIX(TeamLearner[QMIXSettings]):
    """Q-learning of a monotonic mix of the seats' action values.

    The mixer reads the env's global state or, if there is none, the observations side by side.
    """

    def __init__(self, setup: Setup, settings: QMIXSettings | None = None) -> None:
        settings = settings or QMIXSettings.parse(setup.settings)
        super().__init__(setup, settings)
        if not setup.training:
            return
        self._encode_state: Encoder | None = None
        inputs = [group.encode for group in self.groups for _ in group.setup.seats]
        if setup.state_space is not None and is_readable(setup.state_space):
            self._encode_state = Encoder(
                setup.state_space, setup.device, normalise=settings.normalise, what="state"
            )
            inputs = [self._encode_state]
        layers = settings.model_copy(update={"hidden": settings.hypernetwork})
        # With ReLU the weights would grow without bound in states beyond those seen, as after a
        # time limit. There they multiply the seats' values, and bootstrapping from that diverges.
        factory = NetworkFactory(setup, layers, torch.tanh, self.rng)
        self._mixer = Mixer(factory, inputs, len(setup.seats), settings.mixer_width)
        self._target = TargetNetwork(self._mixer)
        saved = CentralNetworkState("qmix's mixer", self._mixer, self._encode_state)
        self.prepare_training(self._mixer, mixer=saved, target_mixer=self._target)
        self.lessons = self.lessons and replace(self.lessons, state=bool(self._encode_state))

    def learn(self, lesson: Lesson) -> Report:
        team = self.estimate(lesson)
        state, next_state = self._states(lesson, team)
        value = self._mixer(team.values, state)
        next_value = self._target.network(team.next_values, next_state)
        report = self.update(lesson, team, value, next_value)
        self._target.polyak_update(self.settings.tau)
        return report

    def _states(self, lesson: Lesson, team: TeamEstimates) -> tuple[Tensor, Tensor]:
        """The mixer's input at each step and at the next; [sequences, steps, features]."""
        if self._encode_state is None:
            now = [seat for q in team.seats for seat in q.features]
            # A seat that has terminated reads as zeros, as it will in the next step's row.
            then = [seat for q in team.seats for seat in q.next_features * q.discount[..., None]]
            return torch.cat(now, dim=2), torch.cat(then, dim=2)
        # The burn-in is only for the seats' memories.
        learnt = after_burn_in(valid_steps(lesson), self.settings.lessons().burn_in)
        rows = lesson.transitions[learnt]
        discount = np.max(
            [lesson.joint[name].discount[learnt] for name in self.setup.seats], axis=0
        )
        rows = replace(
            rows, observation=rows.state, next_observation=rows.next_state, discount=discount
        )
        state, next_state, _ = read(self._encode_state, rows, team.present, self.setup.device)
        return state.view(*team.present.shape, -1), next_state.view(*team.present.shape, -1)
