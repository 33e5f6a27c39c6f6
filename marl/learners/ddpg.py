"""DDPG: Lillicrap et al., "Continuous control with deep reinforcement learning", 2016."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.experience.transitions import Transitions
from marl.learners import losses
from marl.learners.actors import Actor
from marl.learners.bodies import Bodies
from marl.learners.checkpoints import Checkpointer
from marl.learners.encoding import tensor
from marl.learners.networks import Critic
from marl.learners.settings.deterministic import DDPGSettings
from marl.learners.trainer import Trainer
from marl.rows import Rows


class DDPG(Agent):
    """A deterministic actor that climbs a critic, which learns from the team's table."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = DDPGSettings.parse(setup.settings)
        self.view = settings.view()

        rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.relu_, rng)
        self._actor = actor = Actor(setup, settings, bodies, rng)
        self._critic = Critic(bodies.build([actor.encode, actor.head.width], 1, gain=0.1))
        self._checkpointer = Checkpointer(
            settings.algorithm, setup.seat, {"actor": actor.network, "critic": self._critic}
        )
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = Trainer(actor, self._critic, settings, rng)
            self._checkpointer.parts = self._trainer.parts

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def learn(self, lesson: Lesson) -> Report:
        features = self._actor.encode(lesson.transitions.observation)
        critic_loss = self._update_critic(features, lesson.transitions)
        actor_loss = self._update_actor(features)
        self._trainer.follow(self.settings.tau)
        return Report(losses.finite_metrics({"critic_loss": critic_loss, "actor_loss": actor_loss}))

    def _update_critic(self, features: Tensor, batch: Transitions) -> Tensor:
        device = self.setup.device
        next_features = self._actor.encode(batch.next_observation)
        next_action = self._trainer.target_actor.network(next_features).tanh()
        next_value = self._trainer.target_critic.network(next_features, next_action)
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        value = self._critic(features, self._actor.head.read(batch.action))
        return self._trainer.step_critic(losses.squared_error(value, target))

    def _update_actor(self, features: Tensor) -> Tensor:
        output = self._actor.network(features)
        return self._trainer.step_actor(output, self._critic(features, output.tanh()))

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        resumed = self._checkpointer.load(state)
        if self.setup.training and not resumed:
            self._trainer.follow(tau=1.0)
