"""SAC: Haarnoja et al., "Soft actor-critic algorithms and applications", 2018."""

import math

import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState
from marl.learners.common.encoding import ActionScale, tensor
from marl.learners.common.learner import Learner
from marl.learners.common.networks import Critic, GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.settings.off_policy import SACSettings
from marl.replay.transitions import Transitions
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
            action, _ = self._sample(features)
        else:
            action = self._mean_action(self._actor(features))
        return self._scale.to_env(action.numpy(force=True))

    def greedy_actor(self) -> GreedyActor:
        return GreedyActor(self.encode, self._actor, self._mean_action)

    def learn(self, lesson: Lesson) -> Report:
        self.encode.fit(lesson.transitions.observation)
        features, temperature = self.encode(lesson.transitions.observation), self._temperature()
        critic_loss = self._update_critics(features, lesson.transitions, temperature)
        actor_loss, entropy = self._update_actor(features, temperature)
        self._update_temperature(entropy)
        self._target.polyak_update(self.settings.tau)
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy}
        return Report(losses.finite_metrics(metrics | {"temperature": temperature}))

    def _update_critics(self, features: Tensor, batch: Transitions, temperature: Tensor) -> Tensor:
        device = self.setup.device
        with torch.no_grad():
            following = self.encode.next(batch)
            action, log_prob = self._sample(following)
            next_value = soft_value(self._target.network, following, action, temperature * log_prob)
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        taken = tensor(self._scale.from_env(batch.action), device)
        first, second = (losses.squared_error(q(features, taken), target) for q in self._critics)
        self._critic_optimiser.minimise(loss := (first + second) / 2)
        return loss

    def _update_actor(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and an estimate of the policy's entropy before the update."""
        action, log_prob = self._sample(features)
        loss = -soft_value(self._critics, features, action, temperature * log_prob).mean()
        self._actor_optimiser.minimise(loss)
        return loss, -log_prob.detach().mean()

    def _update_temperature(self, entropy: Tensor) -> None:
        """It falls while the entropy is above its target, and rises while it is below."""
        excess = entropy - self.settings.target_entropy * self._scale.width
        self._temperature_optimiser.minimise(self._temperature.log[0] * excess)

    def _mean_action(self, output: Tensor) -> Tensor:
        return output[:, : self._scale.width].tanh()

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        noise = self.rng.standard_normal((len(features), self._scale.width))
        return squashed_gaussian(self._actor(features), tensor(noise, self.setup.device))
