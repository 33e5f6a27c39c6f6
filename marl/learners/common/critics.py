"""State-value functions, normalised so that the size of an env's rewards does not matter."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from marl.batch import Array, Batch
from marl.learners.common.encoding import Encoder
from marl.learners.common.networks import Critic
from marl.learners.common.normaliser import updated_moments
from marl.learners.common.recurrent import RecurrentNetwork

_LEAST_DEVIATION = 0.01


class ValueNormaliser(nn.Module):
    """The running mean and standard deviation of a critic's targets.

    It is a module so that it is saved with the critic, whose outputs mean nothing without it.
    """

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The count, the mean and the variance.
        self.register_buffer("moments", torch.tensor([0.0, 0.0, 1.0], dtype=torch.float64))

    def _apply(self, fn: object, recurse: bool = True) -> Self:
        """Stays on the CPU when its critic is moved: Apple's GPU has no float64."""
        return self

    def fit(self, targets: Array) -> Array:
        """Update the statistics with new targets, and return those normalised; [batch]."""
        self.moments = torch.tensor(updated_moments(self.moments.numpy(force=True), targets))
        return np.asarray((targets - self.mean) / self.deviation)

    def to_env(self, outputs: Tensor) -> Array:
        """Undo the normalisation, giving values in the units of the rewards; [batch]."""
        return np.asarray(self.mean + self.deviation * outputs.numpy(force=True).astype(float))

    @property
    def mean(self) -> float:
        return float(self.moments[1])

    @property
    def deviation(self) -> float:
        return max(math.sqrt(self.moments[2]), _LEAST_DEVIATION)


class ValueFunction(nn.Module):
    """V(observation), or V(observation, state) if given an encoder for the global state."""

    def __init__(self, body: nn.Module, encode_state: Encoder | None = None) -> None:
        super().__init__()
        self.network, self.scale = Critic(body), ValueNormaliser()
        self.encode_state = encode_state

    @property
    def memory(self) -> RecurrentNetwork | None:
        """The body, if it is recurrent. It is then unrolled, and `forward` is not used."""
        return self.network.body if isinstance(self.network.body, RecurrentNetwork) else None

    def columns(self, state: Batch) -> Batch:
        return self.encode_state.columns(state) if self.encode_state else None

    def inputs(self, features: Tensor, state: Batch) -> Tensor:
        """`state` is its `columns`, on the device."""
        if self.encode_state is None:
            return features
        return torch.cat([features, self.encode_state.features(state)], dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalised values, [rows]."""
        output: Tensor = self.network(inputs)
        return output
