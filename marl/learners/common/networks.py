"""MLPs and CNNs, and the factory that chooses among them, recurrent networks and a user's own.

Weights are drawn from a learner's own generator, and never from torch's global one.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import MethodType
from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from torch import Tensor, nn

from marl.agent import Setup
from marl.learners.common.custom import CustomNetwork, CustomRecurrentNetwork, is_learning, seeded
from marl.learners.common.encoding import Encoder
from marl.learners.common.recurrent import GatedNetwork, RecurrentNetwork
from marl.learners.settings.base import MemorySettings, Settings
from marl.replay.preprocessing import has_channels_first, image_shape, is_image
from marl.spaces import Space

_SIGMOID_ROWS = 512
"""From this many rows on, a CPU computes a tanh network sooner by way of sigmoids."""
_TWO = torch.tensor(2.0)
"""A Python number would be converted for each product, and again for its gradient."""


class Dense(nn.Module):
    """A linear layer, initialised so that it scales its input's standard deviation by `gain`."""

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
        is_tanh = self._activation is torch.tanh_ and features.is_cpu
        if is_tanh and not torch.compiler.is_compiling() and features.shape[0] >= _SIGMOID_ROWS:
            return self._by_sigmoids(features)
        # Not by calling the layers: at these sizes a module's hooks cost as much as its product.
        for layer in self.hidden:
            features = self._activation(layer.forward(features))
        return self.output.forward(features)

    def _by_sigmoids(self, features: Tensor) -> Tensor:
        """tanh(x) is 2 sigmoid(2x) − 1, and torch's tanh takes three times as long on some CPUs.

        The scales and the shift are applied to the weights, which are far fewer than activations.
        """
        first, *later = cast(list[Dense], [*self.hidden, self.output])
        weight: Tensor = first.weight
        bias: Tensor = first.bias
        for layer in later:
            features = nn.functional.linear(features, _TWO * weight, _TWO * bias).sigmoid_()
            weight, bias = _TWO * layer.weight, layer.bias - layer.weight.sum(dim=1)
        return nn.functional.linear(features, weight, bias)


class Convolutions(nn.Module):
    """A flattened image to features, by the layers of Mnih et al. (2015).

    They have half the channels, and an image that is too small for a layer goes without it.
    Where a layer's strides would stop short of the edge, it pads, so that every pixel is seen.
    """

    _LAYERS = ((16, 8, 4), (32, 4, 2), (32, 3, 1))  # Channels, kernel, stride.

    def __init__(self, shape: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__()
        height, width, channels = image_shape(shape)
        self._shape = (*shape, 1)[:3]
        self._axes = (0, 1, 2, 3) if has_channels_first(shape) else (0, 3, 1, 2)
        self.layers, self._strides = nn.ModuleList(), list[tuple[int, int, list[int]]]()
        for outputs, kernel, stride in self._LAYERS:
            if min(height, width) >= kernel:
                self.layers.append(Dense(channels * kernel**2, outputs, math.sqrt(2), rng))
                padding = [((kernel - side) % stride + 1) // 2 for side in (height, width)]
                self._strides.append((kernel, stride, padding))
                height, width = height + 2 * padding[0], width + 2 * padding[1]
                height, width = ((side - kernel) // stride + 1 for side in (height, width))
                channels = outputs
        self.width = height * width * channels

    def forward(self, flat: Tensor) -> Tensor:
        image = flat.reshape(-1, *self._shape).permute(self._axes)
        for layer, (kernel, stride, padding) in zip(self.layers, self._strides, strict=True):
            assert isinstance(layer, Dense)
            weight = layer.weight.view(len(layer.bias), -1, kernel, kernel)
            image = nn.functional.conv2d(image, weight, layer.bias, stride, padding).relu_()
        return image.flatten(1)


class CNN(nn.Module):
    """Encodes each part of its input with its own module, and concatenates them for `head`."""

    def __init__(self, widths: list[int], readers: Sequence[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self._widths, self.readers, self.head = widths, nn.ModuleList(readers), head

    def forward(self, features: Tensor) -> Tensor:
        parts = zip(self.readers, torch.split(features, self._widths, dim=1), strict=True)
        output: Tensor = self.head(torch.cat([read(part) for read, part in parts], dim=1))
        return output


class Critic(nn.Module):
    """Q(features, action) or V(features), of its inputs concatenated. Returns [rows].

    Never [rows, 1], which would broadcast against a column of rewards.
    """

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, *inputs: Tensor) -> Tensor:
        value: Tensor = self.body(inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1))
        return value.squeeze(1)


class GreedyActor(NamedTuple):
    """The parts of a learner that choose its greedy action, for an export to trace."""

    encode: Encoder
    network: nn.Module
    """Reads the features. It may be a `RecurrentNetwork`."""
    head: Callable[[Tensor], Tensor] = nn.Identity()
    """Turns its outputs into the padded choices' scores, or an action on `ActionScale`'s range."""


class NetworkFactory:
    """Builds one learner's networks, on its device and from its generator."""

    def __init__(
        self,
        setup: Setup,
        settings: Settings,
        activation: Callable[[Tensor], Tensor],
        rng: np.random.Generator,
    ) -> None:
        self._setup, self._settings, self._activation, self._rng = setup, settings, activation, rng

    def build(self, inputs: Sequence[Encoder | int], outputs: int, gain: float = 1.0) -> nn.Module:
        """A network from its inputs side by side, [rows, their widths], to [rows, outputs].

        An input is an encoder's features, or that many plain numbers. `gain` scales the first
        outputs of the built-in layers.
        """
        return self._feedforward(leaves_of(inputs), [*self._settings.hidden, outputs], gain)

    def recurrent(
        self, inputs: Sequence[Encoder | int], outputs: int, gain: float = 1.0
    ) -> RecurrentNetwork:
        """Like `build`, but the last hidden layer is the memory that `recurrent` names."""
        settings, leaves, rng = self._settings, leaves_of(inputs), self._rng
        assert isinstance(settings, MemorySettings)
        network: RecurrentNetwork
        if settings.network and settings.recurrent == "custom":
            width = sum(map(flatdim, leaves))
            network = CustomRecurrentNetwork(settings.network, width, outputs, rng)
        else:
            *before, width = settings.hidden
            layers = before or [width]
            body = self._feedforward(leaves, layers, gain=1.0)
            with seeded(int(rng.integers(2**63)), torch.device("cpu")):
                kind = nn.LSTM if settings.recurrent == "lstm" else nn.GRU
                cell = kind(layers[-1], width, batch_first=True)
            network = GatedNetwork(body, self._activation, cell, Dense(width, outputs, gain, rng))
        return network.to(self._setup.device)

    def _feedforward(self, leaves: list[Space], layers: list[int], gain: float) -> nn.Module:
        """`layers` are the widths after the input. A user's network has only the last."""
        settings = self._settings
        body: nn.Module
        if settings.network and getattr(settings, "recurrent", None) != "custom":
            body = CustomNetwork(settings.network, sum(map(flatdim, leaves)), layers[-1], self._rng)
        else:
            body = feedforward(leaves, layers, self._activation, self._rng, gain)
        if settings.compile and self._setup.training:
            _compile(body.network if isinstance(body, CustomNetwork) else body)
        return body.to(self._setup.device)


def feedforward(
    leaves: Sequence[Space],
    layers: Sequence[int],
    activation: Callable[[Tensor], Tensor],
    rng: np.random.Generator,
    gain: float = 1.0,
) -> nn.Module:
    """An MLP with these widths after its input, which has convolutions for any image."""
    widths = [flatdim(leaf) for leaf in leaves]
    readers = [
        Convolutions(leaf.shape or (), rng) if is_image(leaf) else nn.Identity() for leaf in leaves
    ]
    read = sum(getattr(r, "width", w) for r, w in zip(readers, widths, strict=True))
    head = MLP([read, *layers], activation, rng, output_gain=gain)
    return CNN(widths, readers, head) if any(map(is_image, leaves)) else head


def leaves_of(inputs: Sequence[Encoder | int]) -> list[Space]:
    """The spaces whose features lie side by side. An integer is that many plain numbers."""
    return [
        leaf
        for each in inputs
        for leaf in (each.leaves if isinstance(each, Encoder) else [Box(-1, 1, (each,))])
    ]


def _compile(network: nn.Module) -> None:
    """Compile the passes that learn, for any number of rows. The weights keep their names.

    Acting and targets stay as they are: each kind of pass would be compiled anew, for seconds.
    """
    plain = type(network).forward
    compiled = torch.compile(plain, dynamic=True)

    def forward(self: nn.Module, features: Tensor) -> Tensor:
        output: Tensor = (compiled if is_learning(self, features) else plain)(self, features)
        return output

    # As a method, since a deep copy then runs on its own weights and not on these.
    network.forward = MethodType(forward, network)
