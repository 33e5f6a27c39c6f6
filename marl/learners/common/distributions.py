"""Stochastic policies: categorical and Gaussian distributions over a network's outputs.

They are written out because `torch.distributions` costs more per call than a small network does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from marl.agent import Decision
from marl.batch import Array, Batch
from marl.errors import InputError
from marl.learners.common.encoding import ILLEGAL_LOGIT, ActionScale, DiscreteLayout
from marl.learners.common.transfers import send, tensor
from marl.replay.transitions import Transitions
from marl.spaces import Space

LOG_PROB = "log_prob"
UNCLIPPED = "unclipped_action"
CONTINUOUS = "a policy of continuous actions has no probabilities to list"

_LOG_SQRT_TAU = math.log(math.tau) / 2
_FEW_CHOICES, _MANY_ROWS = 16, 512
"""A softmax along a last axis that is shorter than a vector register is five times as slow."""


class StochasticPolicy(nn.Module, ABC):
    """A distribution over actions, given features of shape [rows, width]."""

    body: nn.Module

    @abstractmethod
    def likeliest(self, features: Tensor, mask: Array | None) -> Array:
        """Each row's most probable action."""

    @abstractmethod
    def sample(self, features: Tensor, mask: Array | None, rng: np.random.Generator) -> Decision:
        """Random actions, with `LOG_PROB` and whatever `score` needs as their extras."""

    @abstractmethod
    def columns(self, taken: Transitions) -> Batch:
        """What `score` needs of actions from `sample`, as nested arrays."""

    @abstractmethod
    def score(self, features: Tensor, taken: Batch) -> tuple[Tensor, Tensor]:
        """The actions' current log-probability, [rows], and the mean entropy.

        `taken` is their `columns`, on the device.
        """

    def probabilities(self, features: Tensor, mask: Array | None) -> Array:
        """Of each choice, laid out as a mask is."""
        raise InputError(CONTINUOUS)


def policy_for(space: Space, body: Callable[[int], nn.Module]) -> StochasticPolicy:
    """The policy for an action space. `body` builds a network with a given number of outputs."""
    return GaussianPolicy(space, body) if isinstance(space, Box) else CategoricalPolicy(space, body)


class CategoricalPolicy(StochasticPolicy):
    """An independent categorical distribution for each part of a discrete action."""

    def __init__(self, space: Space, body: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self._layout = DiscreteLayout(space)
        self.body = body(self._layout.padded_width)

    def likeliest(self, features: Tensor, mask: Array | None) -> Array:
        # Of the logits, since their log-softmax can round a near tie to a true one.
        logits = self._logits(features, send(self._legal(mask, len(features)), features.device))
        return self._layout.to_env(logits.numpy(force=True).argmax(axis=2))

    def sample(self, features: Tensor, mask: Array | None, rng: np.random.Generator) -> Decision:
        log_probs = self._read(features, mask)
        # The Gumbel-max trick.
        choice = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(axis=2)
        rows, parts = np.indices(choice.shape, sparse=True)
        log_prob = log_probs[rows, parts, choice].sum(axis=1)
        return Decision(self._layout.to_env(choice), {LOG_PROB: log_prob})

    def columns(self, taken: Transitions) -> Batch:
        return self._layout.from_env(taken.action)[..., None], self._legal(taken.mask, len(taken))

    def score(self, features: Tensor, taken: Batch) -> tuple[Tensor, Tensor]:
        choice, legal = taken
        log_probs = self._log_probs(features, legal)
        entropy = (log_probs.exp() * log_probs).sum() / -len(choice)
        return log_probs.gather(2, choice).sum(dim=(1, 2)), entropy

    def probabilities(self, features: Tensor, mask: Array | None) -> Array:
        return self._layout.flat(np.exp(self._read(features, mask)))

    def _legal(self, mask: Array | None, rows: int) -> Array | None:
        """bool [rows, parts, choices], or None if all are."""
        if mask is None and self._layout.padded_width == self._layout.width:
            return None
        return np.broadcast_to(self._layout.padded_mask(mask), (rows, *self._layout.shape))

    def _read(self, features: Tensor, mask: Array | None) -> Array:
        legal = send(self._legal(mask, len(features)), features.device)
        return self._log_probs(features, legal).numpy(force=True)

    def _logits(self, features: Tensor, legal: Tensor | None) -> Tensor:
        logits: Tensor = self.body(features).view(-1, *self._layout.shape)
        return logits if legal is None else logits.where(legal, ILLEGAL_LOGIT)

    def _log_probs(self, features: Tensor, legal: Tensor | None) -> Tensor:
        logits = self._logits(features, legal)
        if self._layout.shape[1] < _FEW_CHOICES and logits.shape[0] >= _MANY_ROWS:
            return logits.transpose(0, 2).log_softmax(dim=0).transpose(0, 2)
        return logits.log_softmax(dim=2)


class GaussianPolicy(StochasticPolicy):
    """A diagonal Gaussian with a learnt standard deviation that does not depend on the input.

    The env is given a clipped action, whose probability is not the draw's. So the draw is kept, on
    the network's scale, as the extra `UNCLIPPED`.
    """

    def __init__(self, space: Space, body: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self._scale = ActionScale(space)
        self.body = body(self._scale.width)
        self.log_std = nn.Parameter(torch.full((self._scale.width,), -0.5))

    def likeliest(self, features: Tensor, mask: Array | None) -> Array:
        return self._scale.to_env(self.body(features).numpy(force=True))

    def sample(self, features: Tensor, mask: Array | None, rng: np.random.Generator) -> Decision:
        mean = self.body(features)
        deviation = tensor(rng.standard_normal(mean.shape), features.device)
        drawn = (mean + self.log_std.exp() * deviation).numpy(force=True)
        log_prob = self._log_prob(deviation).numpy(force=True)
        return Decision(self._scale.to_env(drawn), {LOG_PROB: log_prob, UNCLIPPED: drawn})

    def columns(self, taken: Transitions) -> Batch:
        return taken.extras[UNCLIPPED]

    def score(self, features: Tensor, taken: Batch) -> tuple[Tensor, Tensor]:
        deviation = (taken - self.body(features)) / self.log_std.exp()
        return self._log_prob(deviation), (self.log_std + (_LOG_SQRT_TAU + 0.5)).sum()

    def _log_prob(self, deviation: Tensor) -> Tensor:
        """Of draws this many deviations from the mean; [rows, width] to [rows]."""
        return -0.5 * deviation.square().sum(dim=1) - (self.log_std + _LOG_SQRT_TAU).sum()
