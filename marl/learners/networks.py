"""Networks, with weights drawn from a learner's own generator and never from torch's global one."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from marl.experience.views import has_channels_first, image_shape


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
        # Not by calling the layers: at these sizes a module's hooks cost as much as its product.
        for layer in self.hidden:
            features = self._activation(layer.forward(features))
        return self.output.forward(features)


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


class Seeing(nn.Module):
    """Cuts its input into parts of these widths. The head gets what the readers make of them."""

    def __init__(self, widths: list[int], readers: Sequence[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self._widths, self.readers, self.head = widths, nn.ModuleList(readers), head

    def forward(self, features: Tensor) -> Tensor:
        parts = zip(self.readers, torch.split(features, self._widths, dim=1), strict=True)
        output: Tensor = self.head(torch.cat([read(part) for read, part in parts], dim=1))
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
