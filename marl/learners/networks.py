"""Networks, with weights drawn from a learner's own generator and never from torch's global one."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn


class Dense(nn.Module):
    """An affine layer that starts by multiplying its input's deviation by `gain`."""

    def __init__(self, inputs: int, outputs: int, gain: float, rng: np.random.Generator) -> None:
        super().__init__()
        bound = gain * math.sqrt(3 / inputs)
        weight = rng.uniform(-bound, bound, (outputs, inputs))
        self.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)


class MLP(nn.Module):
    """[rows, widths[0]] to [rows, widths[-1]], with no activation after the last layer."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: Callable[[Tensor], Tensor],
        rng: np.random.Generator,
        *,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        *hidden, output = pairwise(widths)
        self.hidden = nn.ModuleList(Dense(*shape, 1.0, rng) for shape in hidden)
        self.output = Dense(*output, output_gain, rng)
        self._activation = activation

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.hidden:
            features = self._activation(layer(features))
        output: Tensor = self.output(features)
        return output


class Critic(nn.Module):
    """Values its inputs, side by side: features, or features and actions. Gives [rows].

    Never [rows, 1], which would broadcast against a column of rewards.
    """

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, *inputs: Tensor) -> Tensor:
        value: Tensor = self.body(inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1))
        return value.squeeze(1)
