"""SAC: Haarnoja et al., "Soft actor-critic algorithms and applications", 2018."""

import math

import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState
from marl.learners.common.deterministic import Minibatch
from marl.learners.common.encoding import ActionScale
from marl.learners.common.learner import Learner
from marl.learners.common.networks import Critic, GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.common.transfers import tensor
from marl.learners.settings.off_policy import SACSettings
from marl.rows import Rows

_LOG_STD_RANGE = (-20.0, 2.0)


def squashed_gaussian(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std × noise), [rows, width], and its log-density, [rows].

    `output` is the means and then the log standard deviations, [rows, 2 × width].
    """
    mean, log_std = output.chunk(2, dim=1)
    log_std = log_std.clamp(*_LOG_STD_RANGE)
    drawn = torch.addcmul(mean, log_std.exp(), noise)
    log_gaussian = -(noise.square() + math.log(math.tau)) / 2 - log_std
    # This is log(1 − tanh²), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), (log_gaussian - log_slope).sum(dim=1)


def soft_value(critics: nn.ModuleList, features: Tensor, action: Tensor, cost: Tensor) -> Tensor:
    """The lower critic's value, less the `cost` temperature × log-density; [rows]."""
    first, second = (critic(features, action) for critic in critics)
    return torch.minimum(first, second) - cost


class Temperature(nn.Module):
    """The weight of entropy against reward. Its logarithm is learnt, so it stays positive."""

    def __init__(self, first: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor([math.log(first)]))

    def forward(self) -> Tensor:
        return self.log.detach().exp()[0]


class SAC(Learner[SACSettings]):
    """An actor that maximises reward plus entropy, two soft Q-functions and a temperature."""

    def __init__(self, setup: Setup, settings: SACSettings | None = None) -> None:
        settings = settings or SACSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._scale = ActionScale(setup.seat.action_space)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._actor = factory.build([self.encode], 2 * self._scale.width, gain=0.01)
        inputs = (self.encode, self._scale.width)
        self._critics = nn.ModuleList(Critic(factory.build(inputs, 1, gain=0.1)) for _ in range(2))
        self._temperature = Temperature(settings.temperature).to(setup.device)
        self.networks.update(
            {"actor": self._actor, "critic": self._critics, "temperature": self._temperature}
        )
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        settings = self.settings
        self.lessons = settings.lessons()
        self._target = TargetNetwork(self._critics)
        self._critic_optimiser = Adam(self._critics, settings.lr)
        self._actor_optimiser = Adam(self._actor, settings.lr)
        self._temperature_optimiser = Adam(self._temperature, settings.lr)
        self.training_state = {
            "generator": GeneratorState(self.rng),
            "target_critic": self._target,
            "critic_optimiser": self._critic_optimiser,
            "actor_optimiser": self._actor_optimiser,
            "temperature_optimiser": self._temperature_optimiser,
        }

    @torch.no_grad()
    def act(self, rows: Rows) -> Array:
        features = self.encode(rows.observation)
        if self.setup.training or not self.settings.greedy:
            noise = self.rng.standard_normal((len(rows), self._scale.width))
            action, _ = self._sample(features, tensor(noise, self.setup.device))
        else:
            action = self._mean_action(self._actor(features))
        return self._scale.to_env(action.numpy(force=True))

    def greedy_actor(self) -> GreedyActor:
        return GreedyActor(self.encode, self._actor, self._mean_action)

    def learn(self, lesson: Lesson) -> Report:
        steps, temperature = lesson.transitions, self._temperature()
        self.encode.fit(steps.observation)
        action = self._scale.from_env(steps.action)
        noise = self.rng.standard_normal((2, *action.shape))  # For the critics, and for the actor.
        batch = Minibatch.send(steps, self.encode, action, self.setup.device, noise)
        critic_loss = self._update_critics(batch, temperature)
        actor_loss, entropy = self._update_actor(batch, temperature)
        self._update_temperature(entropy)
        self._target.polyak_update(self.settings.tau)
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy}
        return Report(losses.finite_metrics(metrics | {"temperature": temperature}))

    def _update_critics(self, batch: Minibatch, temperature: Tensor) -> Tensor:
        with torch.no_grad():
            following = batch.next_features
            action, log_prob = self._sample(following, batch.noise[0])
            next_value = soft_value(self._target.network, following, action, temperature * log_prob)
        target = losses.td_target(batch.reward, batch.discount, next_value, self.settings.gamma)
        values = (q(batch.features, batch.action) for q in self._critics)
        first, second = (losses.squared_error(value, target) for value in values)
        self._critic_optimiser.minimise(loss := (first + second) / 2)
        return loss

    def _update_actor(self, batch: Minibatch, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and an estimate of the policy's entropy before the update."""
        action, log_prob = self._sample(batch.features, batch.noise[1])
        loss = -soft_value(self._critics, batch.features, action, temperature * log_prob).mean()
        self._actor_optimiser.minimise(loss)
        return loss, -log_prob.detach().mean()

    def _update_temperature(self, entropy: Tensor) -> None:
        """It falls while the entropy is above its target, and rises while it is below."""
        excess = entropy - self.settings.target_entropy * self._scale.width
        self._temperature_optimiser.minimise(self._temperature.log[0] * excess)

    def _mean_action(self, output: Tensor) -> Tensor:
        return output[:, : self._scale.width].tanh()

    def _sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(self._actor(features), noise)
