"""Stochastic policies: a network, and the distribution over actions that its output stands for.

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
from marl.batch import Array
from marl.experience.transitions import Transitions
from marl.learners.encoding import ActionScale, choices, tensor
from marl.spaces import Space

LOG_PROB = "log_prob"
UNCLIPPED = "unclipped_action"

# Gives a probability of exactly 0, where -inf would make the entropy's 0 × log 0 a NaN.
_ILLEGAL = -1e30
_LOG_SQRT_TAU = math.log(math.tau) / 2


class Policy(nn.Module, ABC):
    """Features are [rows, width] throughout."""

    @abstractmethod
    def likeliest(self, features: Tensor, mask: Array | None) -> Array:
        """Each row's most probable action."""

    @abstractmethod
    def sample(self, features: Tensor, mask: Array | None, rng: np.random.Generator) -> Decision:
        """Random actions, with `LOG_PROB` and whatever `score` needs as their extras."""

    @abstractmethod
    def score(self, features: Tensor, taken: Transitions) -> tuple[Tensor, Tensor]:
        """The log-probability now of actions that `sample` gave, [rows], and the mean entropy."""


def policy_for(space: Space, body: Callable[[int], nn.Module]) -> Policy:
    """The policy for an action space. `body` builds a network with a given number of outputs."""
    return Gaussian(space, body) if isinstance(space, Box) else Categorical(space, body)


class Categorical(Policy):
    """An independent choice for each part of a discrete action.

    Parts with fewer choices are padded with illegal ones, so all are [rows, parts, most choices].
    """

    def __init__(self, space: Space, body: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self._space = space
        self._start, count = choices(space)
        self._exists = np.arange(count.max()) < count[:, None]
        self.body = body(self._exists.size)

    def likeliest(self, features: Tensor, mask: Array | None) -> Array:
        return self._to_env(self._log_probs(features, mask).numpy(force=True).argmax(axis=2))

    def sample(self, features: Tensor, mask: Array | None, rng: np.random.Generator) -> Decision:
        log_probs = self._log_probs(features, mask).numpy(force=True)
        # The Gumbel-max trick.
        choice = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(axis=2)
        log_prob = np.take_along_axis(log_probs, choice[..., None], axis=2).sum(axis=(1, 2))
        return Decision(self._to_env(choice), {LOG_PROB: log_prob})

    def score(self, features: Tensor, taken: Transitions) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(features, taken.mask)
        choice = taken.action.reshape(len(taken), -1) - self._start
        index = tensor(choice[..., None], features.device, torch.int64)
        entropy = (log_probs.exp() * log_probs).sum() / -len(taken)
        return log_probs.gather(2, index).sum(dim=(1, 2)), entropy

    def _log_probs(self, features: Tensor, mask: Array | None) -> Tensor:
        logits: Tensor = self.body(features).view(-1, *self._exists.shape)
        if mask is not None or not self._exists.all():
            illegal = np.ones(logits.shape, bool)
            illegal[:, self._exists] = False if mask is None else ~mask
            logits = logits.masked_fill(tensor(illegal, features.device, torch.bool), _ILLEGAL)
        return logits.log_softmax(dim=2)

    def _to_env(self, choice: Array) -> Array:
        actions = np.asarray(choice + self._start, self._space.dtype)
        return actions.reshape(-1, *self._space.shape or ())


class Gaussian(Policy):
    """A normal distribution for each number of an action, whose deviation ignores the features.

    The env is given a clipped action, whose probability is not the draw's. So the draw is kept,
    on the network's scale, as the extra `UNCLIPPED`.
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

    def score(self, features: Tensor, taken: Transitions) -> tuple[Tensor, Tensor]:
        drawn = tensor(taken.extras[UNCLIPPED], features.device)
        deviation = (drawn - self.body(features)) / self.log_std.exp()
        return self._log_prob(deviation), (self.log_std + (_LOG_SQRT_TAU + 0.5)).sum()

    def _log_prob(self, deviation: Tensor) -> Tensor:
        """Of draws this many deviations from the mean; [rows, width] to [rows]."""
        return -0.5 * deviation.square().sum(dim=1) - (self.log_std + _LOG_SQRT_TAU).sum()
