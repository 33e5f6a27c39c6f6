"""DDPG: Lillicrap et al., "Continuous control with deep reinforcement learning", 2016."""

import torch
from torch import Tensor

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.deterministic import ActorTrainer, DeterministicActor
from marl.learners.common.encoding import tensor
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
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = ActorTrainer(actor, self._critic, settings, self.rng)
            self.training_state = self._trainer.training_state

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def learn(self, lesson: Lesson) -> Report:
        self.encode.fit(lesson.transitions.observation)
        features = self.encode(lesson.transitions.observation)
        critic_loss = self._update_critic(features, lesson.transitions)
        actor_loss = self._update_actor(features)
        self._trainer.update_targets(self.settings.tau)
        return Report(losses.finite_metrics({"critic_loss": critic_loss, "actor_loss": actor_loss}))

    def _update_critic(self, features: Tensor, batch: Transitions) -> Tensor:
        device = self.setup.device
        next_features = self.encode.next(batch)
        next_action = self._trainer.target_actor.network(next_features).tanh()
        next_value = self._trainer.target_critic.network(next_features, next_action)
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        value = self._critic(features, self._actor.head.encode_action(batch.action))
        return self._trainer.step_critic(losses.squared_error(value, target))

    def _update_actor(self, features: Tensor) -> Tensor:
        output = self._actor.network(features)
        return self._trainer.step_actor(output, self._critic(features, output.tanh()))
