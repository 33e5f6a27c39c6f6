"""DDPG: Lillicrap et al., "Continuous control with deep reinforcement learning", 2016."""

from collections.abc import Mapping

import torch
from torch import Tensor

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.backpropagation import NumPyDDPG
from marl.learners.common.deterministic import ActorTrainer, DeterministicActor, Minibatch
from marl.learners.common.learner import Learner
from marl.learners.common.networks import Critic, GreedyActor, NetworkFactory
from marl.learners.settings.off_policy import DDPGSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows


class DDPG(Learner[DDPGSettings]):
    """A deterministic actor and its Q-function, trained off-policy from a replay buffer."""

    def __init__(self, setup: Setup, settings: DDPGSettings | None = None) -> None:
        settings = settings or DDPGSettings.parse(setup.settings)
        super().__init__(setup, settings)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._actor = actor = DeterministicActor(setup, settings, self.encode, factory, self.rng)
        self._critic = Critic(factory.build([actor.encode, actor.head.width], 1, gain=0.1))
        self.networks.update({"actor": actor.network, "critic": self._critic})
        self._by_hand: NumPyDDPG | None = None
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = ActorTrainer(actor, self._critic, settings, self.rng)
            self.training_state = self._trainer.training_state
            if NumPyDDPG.suits(settings, actor.network, setup.device):
                parts = actor.network, self._critic, self._trainer
                self._by_hand = NumPyDDPG(settings, self.encode, *parts)

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def learn(self, lesson: Lesson) -> Report:
        steps = lesson.transitions
        self.encode.fit(steps.observation)
        action = self._actor.head.encode_action(steps.action)
        metrics = (self._by_hand.update if self._by_hand else self._update)(steps, action)
        self._trainer.update_targets(self.settings.tau)
        return Report(metrics)

    def _update(self, steps: Transitions, action: Array) -> Mapping[str, float]:
        batch = Minibatch.send(steps, self.encode, action, self.setup.device)
        critic_loss = self._update_critic(batch)
        actor_loss = self._update_actor(batch.features)
        return losses.finite_metrics({"critic_loss": critic_loss, "actor_loss": actor_loss})

    def _update_critic(self, batch: Minibatch) -> Tensor:
        next_action = self._trainer.target_actor.network(batch.next_features).tanh()
        next_value = self._trainer.target_critic.network(batch.next_features, next_action)
        target = losses.td_target(batch.reward, batch.discount, next_value, self.settings.gamma)
        value = self._critic(batch.features, batch.action)
        return self._trainer.step_critic(losses.squared_error(value, target))

    def _update_actor(self, features: Tensor) -> Tensor:
        output = self._actor.network(features)
        return self._trainer.step_actor(output, self._critic(features, output.tanh()))
