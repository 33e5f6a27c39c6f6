"""DQN: Mnih et al., "Human-level control through deep reinforcement learning", 2015.

With the target of van Hasselt et al., "Deep reinforcement learning with double Q-learning", 2016,
and a dueling head.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.experience.transitions import Transitions
from marl.learners import losses
from marl.learners.bodies import Bodies
from marl.learners.branches import Branches, Dueling, best_choice, value_of
from marl.learners.checkpoints import Checkpointer, GeneratorState
from marl.learners.encoding import tensor
from marl.learners.exploration import EpsilonGreedy
from marl.learners.optimisers import Adam, Target
from marl.learners.priorities import importance_weights, priority
from marl.learners.settings.base import progress
from marl.learners.settings.dqn import DQNSettings
from marl.rows import Rows


class DQN(Agent):
    """A critic of every action, which learns from the team's table. It plays the best legal one.

    The table adds up the rewards of `n_step` moves, so the target here reads as that of one.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = DQNSettings.parse(setup.settings)
        self.view = settings.view()
        self._branches = Branches(setup.seat.action_space, setup.device)

        rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.relu_, rng)
        self._encode = bodies.encoder(setup.seat)
        self._critic = nn.Sequential(
            bodies.build([self._encode], 1 + self._branches.width, gain=0.1),
            Dueling(self._branches.shape),
        )
        self._checkpointer = Checkpointer(settings.algorithm, setup.seat, {"critic": self._critic})
        if setup.training:
            self._prepare_training(rng)

    def _prepare_training(self, rng: np.random.Generator) -> None:
        settings = self.settings
        self.lessons = settings.lessons()
        self._exploration = EpsilonGreedy(
            settings.epsilon, settings.epsilon_min, settings.epsilon_decay, rng
        )
        self._target = Target(self._critic)
        self._optimiser = Adam(self._critic, settings.lr)
        self._checkpointer.parts = {
            "generator": GeneratorState(rng),
            "exploration": self._exploration,
            "target": self._target,
            "optimiser": self._optimiser,
        }

    @torch.no_grad()
    def act(self, rows: Rows) -> Array:
        values = self._critic(self._encode(rows.observation))
        if self.setup.training:
            values = self._exploration.scramble(values)
        return self._branches.to_env(best_choice(values, self._branches.legal(rows.mask)))

    def learn(self, lesson: Lesson) -> Report:
        batch = lesson.transitions
        values = self._critic(self._encode(batch.observation))
        value = value_of(values, self._branches.from_env(batch.action))
        td_error = self._td_target(batch) - value
        loss = (self._weights(lesson) * td_error.square()).mean()

        if self.settings.anneal:
            self._optimiser.lr = self.settings.lr * (1 - self._progress)
        self._optimiser.minimise(loss)
        self._target.follow(self.settings.tau)
        self._exploration.advance()

        metrics = losses.finite_metrics({"critic_loss": loss, "value": value.detach().mean()})
        return Report(
            metrics | {"epsilon": self._exploration.epsilon},
            priorities=None if lesson.probabilities is None else priority(td_error),
        )

    @torch.no_grad()
    def _td_target(self, batch: Transitions) -> Tensor:
        settings, device = self.settings, self.setup.device
        features = self._encode(batch.next_observation)
        values = self._target.network(features)
        ranking = self._critic(features) if settings.double else values
        next_value = value_of(values, best_choice(ranking, self._branches.legal(batch.next_mask)))
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        return losses.td_target(reward, discount, next_value, settings.gamma)

    def _weights(self, lesson: Lesson) -> Tensor | float:
        """What each row counts for. The bias of priorities matters most at the end."""
        if lesson.probabilities is None:
            return 1.0
        first = self.settings.importance_exponent
        exponent = first + (1 - first) * self._progress
        return tensor(importance_weights(lesson.probabilities, exponent), self.setup.device)

    @property
    def _progress(self) -> float:
        return progress(self.step, self.setup.steps)

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        resumed = self._checkpointer.load(state)
        if self.setup.training and not resumed:
            self._target.follow(1.0)
