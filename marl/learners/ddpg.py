"""DDPG: Lillicrap et al., "Continuous control with deep reinforcement learning", 2016."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.experience.transitions import Transitions
from marl.learners import losses
from marl.learners.bodies import Bodies
from marl.learners.checkpoints import Checkpointer, GeneratorState
from marl.learners.encoding import ActionScale, tensor
from marl.learners.networks import Critic
from marl.learners.noise import Noise
from marl.learners.optimisers import Adam, Target
from marl.learners.settings.deterministic import DDPGSettings
from marl.rows import Rows


class DDPG(Agent):
    """A deterministic actor that climbs a critic, which learns from the team's table."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = DDPGSettings.parse(setup.settings)
        self.view = settings.view()
        self._scale = ActionScale(setup.seat.action_space)

        rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.relu_, rng)
        self._encode = bodies.encoder(setup.seat)
        self._actor = bodies.build([self._encode], self._scale.width, gain=0.01)
        self._critic = Critic(bodies.build([self._encode, self._scale.width], 1, gain=0.1))
        self._checkpointer = Checkpointer(
            settings.algorithm, setup.seat, {"actor": self._actor, "critic": self._critic}
        )
        if setup.training:
            self._prepare_training(rng)

    def _prepare_training(self, rng: np.random.Generator) -> None:
        setup, settings = self.setup, self.settings
        self.lessons = settings.lessons()
        theta = settings.theta if settings.noise == "ou" else 1.0
        shape = (setup.copies, self._scale.width)
        self._noise = Noise(setup.seats, shape, theta, settings.sigma, rng)
        self._target_actor = Target(self._actor)
        self._target_critic = Target(self._critic)
        self._actor_optimiser = Adam(self._actor, settings.lr)
        self._critic_optimiser = Adam(
            self._critic,
            settings.critic_lr or 3 * settings.lr,
            weight_decay=settings.critic_weight_decay,
            max_grad_norm=settings.critic_max_grad_norm,
        )
        self._checkpointer.parts = {
            "generator": GeneratorState(rng),
            "noise": self._noise,
            "target_actor": self._target_actor,
            "target_critic": self._target_critic,
            "actor_optimiser": self._actor_optimiser,
            "critic_optimiser": self._critic_optimiser,
        }

    def act(self, rows: Rows) -> Array:
        with torch.no_grad():
            action = self._actor(self._encode(rows.observation)).tanh().numpy(force=True)
        if self.setup.training:
            action = action + self._noise.draw(rows)
        return self._scale.to_env(action)

    def learn(self, lesson: Lesson) -> Report:
        features = self._encode(lesson.transitions.observation)
        critic_loss = self._update_critic(features, lesson.transitions)
        actor_loss = self._update_actor(features)
        self._update_targets(self.settings.tau)
        return Report(losses.finite_metrics({"critic_loss": critic_loss, "actor_loss": actor_loss}))

    def _update_critic(self, features: Tensor, batch: Transitions) -> Tensor:
        device = self.setup.device
        next_features = self._encode(batch.next_observation)
        next_action = self._target_actor.network(next_features).tanh()
        next_value = self._target_critic.network(next_features, next_action)
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        value = self._critic(features, tensor(self._scale.from_env(batch.action), device))
        loss = losses.squared_error(value, target)
        self._critic_optimiser.minimise(loss)
        return loss

    def _update_actor(self, features: Tensor) -> Tensor:
        output = self._actor(features)
        value = self._critic(features, output.tanh())
        # Far out on tanh there is no gradient, so an actor that strays there early would stay.
        loss: Tensor = self.settings.saturation_penalty * output.square().mean() - value.mean()
        self._actor_optimiser.minimise(loss)
        return loss

    def _update_targets(self, tau: float) -> None:
        self._target_actor.follow(tau)
        self._target_critic.follow(tau)

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        resumed = self._checkpointer.load(state)
        if self.setup.training and not resumed:
            self._update_targets(tau=1.0)
