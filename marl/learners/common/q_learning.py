"""Q-functions for discrete actions, with or without a memory, and their update (DQN, VDN, QMIX).

A lesson is read as [sequences, steps], in which single transitions are sequences of one step.

An action with several parts has a branch of outputs for each, and its value is the mean of its
choices' values. So the outputs grow with the sum of the parts' sizes, and not with their product.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array, Batch
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState, Stateful
from marl.learners.common.encoding import DiscreteLayout, Encoder
from marl.learners.common.exploration import EpsilonGreedy
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.common.recurrent import RecurrentNetwork, RecurrentState
from marl.learners.common.transfers import padded, send, tensor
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


def valid_steps(lesson: Lesson) -> Array:
    """bool [sequences, steps]: the rows that are not padding."""
    return np.ones((len(lesson.transitions), 1), bool) if lesson.valid is None else lesson.valid


def after_burn_in(valid: Array, burn_in: int) -> Array:
    """The positions, among a lesson's flat rows, of those that are learnt from."""
    return np.arange(valid.size).reshape(valid.shape)[:, burn_in:].ravel()


def read(
    encode: Encoder, steps: Transitions, present: Array, device: str, others: Batch = None
) -> tuple[Tensor, Tensor, Batch]:
    """Fit the encoder, and return the features and next features, zeros where not `present`.

    The zeros of padding and of absent seats may lie outside a space, so they are never encoded.
    `others` are more arrays, which go to the device in the same copy.
    """
    if not present.any():
        zeros = torch.zeros(len(steps), encode.width, device=device)
        return zeros, zeros, send(others, device)
    found = None if present.all() else np.flatnonzero(present)
    own = steps if found is None else steps[found]
    encode.fit(own.observation)
    observed = encode.columns(own.observation, own.seat), encode.next_columns(own)
    both, places, others = send((observed, found, others), device)
    features, next_features = (padded(encode.features(each), places, len(steps)) for each in both)
    return features, next_features, others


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


class Estimates(NamedTuple):
    """A Q-function's view of a lesson's steps after the burn-in. Zeros where there is no step."""

    value: Tensor
    """[sequences, steps]. Of the action that was taken."""
    next_value: Tensor
    """[sequences, steps]. The target network's, of the best legal action at the next step."""
    reward: Tensor
    discount: Tensor
    features: Tensor
    """[sequences, steps, width]."""
    next_features: Tensor
    present: Array
    """bool [sequences, steps]."""


class QFunction:
    """The action values of seats that are alike: a dueling network, its target and its memory."""

    def __init__(
        self, setup: Setup, settings: DQNSettings, encode: Encoder, rng: np.random.Generator
    ) -> None:
        self._setup, self._settings, self._encode = setup, settings, encode
        self._burn_in = settings.lessons().burn_in
        self._layout = DiscreteLayout(setup.seat.action_space)
        factory = NetworkFactory(setup, settings, torch.relu_, rng)
        build = factory.recurrent if settings.recurrent else factory.build
        body = build([encode], 1 + self._layout.padded_width, gain=0.1)
        self._head = DuelingHead(self._layout.shape)
        self.network = nn.Sequential(body, self._head)
        self._memory = RecurrentState(setup, body) if isinstance(body, RecurrentNetwork) else None
        self.training_state: dict[str, Stateful] = {}
        if setup.training:
            self.target = TargetNetwork(self.network)
            self.training_state = {"generator": GeneratorState(rng), "target": self.target}
            self.training_state |= {"memory": self._memory} if self._memory else {}

    @torch.no_grad()
    def act(self, rows: Rows, exploration: EpsilonGreedy | None) -> Array:
        """The legal actions of most value, or some random ones."""
        features = self._encode(rows.observation, self._setup.seats[rows.seat].index)
        values = (
            self._head(self._memory.step(features, rows))
            if self._memory
            else self.network(features)
        )
        return self._best(exploration.explore(values) if exploration else values, rows)

    @torch.no_grad()
    def probabilities(self, rows: Rows) -> Array:
        """1 for the legal choices of most value, and 0 for the rest. The memory stays as it is."""
        features = self._encode(rows.observation, self._setup.seats[rows.seat].index)
        if memory := self._memory:
            values = self._head(memory.network.step(features, memory.before(rows))[0])
        else:
            values = self.network(features)
        return self._layout.one_hot(self._best(values, rows), "cpu").numpy()

    def greedy(self) -> GreedyActor:
        return GreedyActor(self._encode, self.network[0], self._head)

    def _best(self, values: Tensor, rows: Rows) -> Array:
        choice = best_choice(values, self._layout.legal(rows.mask, self._setup.device))
        return self._layout.to_env(choice.numpy(force=True))

    def estimate(self, steps: Transitions, present: Array) -> Estimates:
        """`steps` are flat, and `present`, bool [sequences, steps], says which of them are real."""
        device, burn_in = self._setup.device, self._burn_in
        learnt = after_burn_in(present, burn_in) if self._memory else None
        kept, is_step = steps if learnt is None else steps[learnt], present[:, burn_in:]
        taken = self._layout.from_env(kept.action) * is_step.reshape(-1, 1)
        legal = self._layout.padded_mask(kept.next_mask)
        others = learnt, taken, legal, ~is_step.ravel(), kept.reward, kept.discount
        features, next_features, sent = read(self._encode, steps, present, device, others)
        index, choice, next_legal, absent, reward, discount = sent
        if self._memory:
            values, ranking, next_values = self._unroll(features, next_features, present)
            features, next_features = features[index], next_features[index]
        else:
            values = self.network(features)
            with torch.no_grad():
                next_values = self.target.network(next_features)
                ranking = self.network(next_features) if self._settings.double else next_values

        shape, best = is_step.shape, best_choice(ranking, next_legal)
        return Estimates(
            value=value_of(values, choice).masked_fill(absent, 0.0).view(shape),
            next_value=value_of(next_values, best).masked_fill(absent, 0.0).view(shape),
            reward=reward.view(shape),
            discount=discount.view(shape),
            features=features.view(*shape, -1),
            next_features=next_features.view(*shape, -1),
            present=is_step,
        )

    def _unroll(
        self, features: Tensor, next_features: Tensor, present: Array
    ) -> tuple[Tensor, Tensor, Tensor]:
        """After the burn-in: the values, and those that pick and that value the next action.

        A step's next observation is the following step's own, so one pass serves for both.
        """
        burn_in, device = self._burn_in, features.device
        now, following = (each.view(*present.shape, -1) for each in (features, next_features))
        is_step = tensor(present[:, 1:, None], device, torch.bool)
        inputs = torch.cat(
            [now[:, :1], now[:, 1:].where(is_step, following[:, :-1]), following[:, -1:]], dim=1
        )
        # A seat can also appear late in its team's sequence.
        begins = np.diff(present.astype(np.int8), axis=1, prepend=0, append=0) > 0

        def outputs(network: nn.Sequential) -> Tensor:
            body = network[0]
            assert isinstance(body, RecurrentNetwork)
            state = body.burn_in(inputs[:, :burn_in], present[:, :burn_in])
            result: Tensor = body(inputs[:, burn_in:], state, begins[:, burn_in:])[0]
            return result

        online, target = outputs(self.network), outputs(self.target.network)
        ranking = online.detach() if self._settings.double else target
        parts = online[:, :-1], ranking[:, 1:], target[:, 1:]
        values, ranking, next_values = (self._head(part.flatten(0, 1)) for part in parts)
        return values, ranking, next_values


class QTrainer:
    """Descends the squared TD error of some networks, and keeps the schedules."""

    def __init__(
        self, setup: Setup, settings: DQNSettings, network: nn.Module, rng: np.random.Generator
    ) -> None:
        self._setup, self._settings = setup, settings
        self.exploration = EpsilonGreedy(
            settings.epsilon, settings.epsilon_min, settings.epsilon_decay, rng
        )
        self._optimiser = Adam(network, settings.lr, max_grad_norm=settings.max_grad_norm)
        self.training_state: dict[str, Stateful] = {
            "exploration": self.exploration,
            "optimiser": self._optimiser,
        }

    def update(
        self, lesson: Lesson, value: Tensor, target: Tensor, valid: Array, step: int
    ) -> Report:
        """One gradient step. `value`, `target` and `valid` are [sequences, steps]."""
        settings, done = self._settings, progress(step, self._setup.steps)
        if not valid.all():
            padding = tensor(~valid, value.device, torch.bool)
            value, target = value.masked_fill(padding, 0.0), target.masked_fill(padding, 0.0)
        td_error = target - value
        rows_per_step = valid.size / max(1, int(valid.sum()))
        loss = (self._weights(lesson, done) * td_error.square()).mean() * rows_per_step

        if settings.anneal:
            self._optimiser.lr = settings.lr * (1 - done)
        self._optimiser.minimise(loss)
        self.exploration.advance()

        measured = {"critic_loss": loss, "value": value.detach().mean() * rows_per_step}
        metrics = losses.finite_metrics(measured, epsilon=self.exploration.epsilon)
        if lesson.probabilities is None:
            return Report(metrics)
        # The priorities are read back now, and a divergence is to be named before they are refused.
        return Report(dict(metrics), priorities=losses.priority(td_error, valid))

    def _weights(self, lesson: Lesson, done: float) -> Tensor | float:
        """Importance weights for prioritised replay. Their exponent rises to 1 by the end."""
        if lesson.probabilities is None:
            return 1.0
        first = self._settings.importance_exponent
        weights = losses.priority_weights(lesson.probabilities, first + (1 - first) * done)
        return tensor(weights[:, None], self._setup.device)
