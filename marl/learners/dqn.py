"""DQN: Mnih et al., "Human-level control through deep reinforcement learning", 2015.

With the target of van Hasselt et al., "Deep reinforcement learning with double Q-learning", 2016,
and always a dueling head.

An action with several parts has a branch of outputs for each, and its value is the mean of its
choices' values. So the outputs grow with the sum of the parts' sizes, and not with their product.
"""

import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState
from marl.learners.common.encoding import DiscreteLayout, tensor
from marl.learners.common.exploration import EpsilonGreedy
from marl.learners.common.learner import Learner
from marl.learners.common.losses import priority, priority_weights
from marl.learners.common.networks import NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.settings.base import progress
from marl.learners.settings.off_policy import DQNSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows


def best_choice(values: Tensor, legal: Tensor) -> Tensor:
    """Each part's argmax over legal choices: [rows, parts, choices] to [rows, parts]."""
    return values.where(legal, -torch.inf).argmax(dim=2)


def value_of(values: Tensor, choice: Tensor) -> Tensor:
    """The value of whole actions: [rows, parts, choices] and [rows, parts] to [rows]."""
    return values.gather(2, choice.unsqueeze(2)).mean(dim=(1, 2))


class DuelingHead(nn.Module):
    """The head of Wang et al. (2016): [rows, 1 + parts × choices] to [rows, parts, choices].

    The first input is the observation's value, and the rest are advantages. The value takes up the
    error that all actions share, which would otherwise drown the small differences between them.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantages = outputs[:, :1, None], outputs[:, 1:].reshape(-1, *self._shape)
        return value + advantages - advantages.mean(dim=2, keepdim=True)


class DQN(Learner[DQNSettings]):
    """Off-policy Q-learning from the team's replay buffer. It plays the best legal action.

    The buffer adds up the rewards of `n_step` moves, so the target here reads as a one-step target.
    """

    def __init__(self, setup: Setup, settings: DQNSettings | None = None) -> None:
        settings = settings or DQNSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._layout = DiscreteLayout(setup.seat.action_space)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._critic = nn.Sequential(
            factory.build([self.encode], 1 + self._layout.padded_width, gain=0.1),
            DuelingHead(self._layout.shape),
        )
        self.networks.update({"critic": self._critic})
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        settings = self.settings
        self.lessons = settings.lessons()
        self._exploration = EpsilonGreedy(
            settings.epsilon, settings.epsilon_min, settings.epsilon_decay, self.rng
        )
        self._target = TargetNetwork(self._critic)
        self._optimiser = Adam(self._critic, settings.lr)
        self.training_state = {
            "generator": GeneratorState(self.rng),
            "exploration": self._exploration,
            "target": self._target,
            "optimiser": self._optimiser,
        }

    @torch.no_grad()
    def act(self, rows: Rows) -> Array:
        values = self._critic(self.encode(rows.observation))
        if self.setup.training:
            values = self._exploration.explore(values)
        choice = best_choice(values, self._layout.legal(rows.mask, self.setup.device))
        return self._layout.to_env(choice.numpy(force=True))

    def learn(self, lesson: Lesson) -> Report:
        batch = lesson.transitions
        self.encode.fit(batch.observation)
        values = self._critic(self.encode(batch.observation))
        taken = tensor(self._layout.from_env(batch.action), self.setup.device, torch.int64)
        value = value_of(values, taken)
        td_error = self._td_target(batch) - value
        loss = (self._weights(lesson) * td_error.square()).mean()

        if self.settings.anneal:
            self._optimiser.lr = self.settings.lr * (1 - self._progress)
        self._optimiser.minimise(loss)
        self._target.polyak_update(self.settings.tau)
        self._exploration.advance()

        metrics = losses.finite_metrics({"critic_loss": loss, "value": value.detach().mean()})
        return Report(
            metrics | {"epsilon": self._exploration.epsilon},
            priorities=None if lesson.probabilities is None else priority(td_error),
        )

    @torch.no_grad()
    def _td_target(self, batch: Transitions) -> Tensor:
        settings, device = self.settings, self.setup.device
        features = self.encode.next(batch)
        values = self._target.network(features)
        ranking = self._critic(features) if settings.double else values
        legal = self._layout.legal(batch.next_mask, device)
        next_value = value_of(values, best_choice(ranking, legal))
        reward, discount = tensor(batch.reward, device), tensor(batch.discount, device)
        return losses.td_target(reward, discount, next_value, settings.gamma)

    def _weights(self, lesson: Lesson) -> Tensor | float:
        """Importance weights for prioritised replay. Their exponent rises to 1 by the end."""
        if lesson.probabilities is None:
            return 1.0
        first = self.settings.importance_exponent
        exponent = first + (1 - first) * self._progress
        return tensor(priority_weights(lesson.probabilities, exponent), self.setup.device)

    @property
    def _progress(self) -> float:
        return progress(self.step, self.setup.steps)
