"""The network that a learner's settings and spaces call for."""

from collections.abc import Callable, Sequence
from types import MethodType

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from torch import Tensor, nn

from marl.agent import Setup
from marl.description import Seat
from marl.experience.views import is_image
from marl.learners.custom import UsersNetwork, is_learning
from marl.learners.encoding import Encoder
from marl.learners.networks import MLP, Convolutions, Seeing
from marl.learners.settings.base import Settings


class Bodies:
    """Builds one learner's networks, on its device and from its generator."""

    def __init__(
        self,
        setup: Setup,
        settings: Settings,
        activation: Callable[[Tensor], Tensor],
        rng: np.random.Generator,
    ) -> None:
        self._setup, self._settings, self._activation, self._rng = setup, settings, activation, rng

    def encoder(self, seat: Seat) -> Encoder:
        """For the seat's observations, as they come through the learner's view."""
        view = self._settings.view()
        return Encoder((view.seat(seat) if view else seat).observation_space, self._setup.device)

    def build(self, inputs: Sequence[Encoder | int], outputs: int, gain: float = 1.0) -> nn.Module:
        """A network from its inputs side by side, [rows, their widths], to [rows, outputs].

        An input is an encoder's features, or that many plain numbers. `gain` scales the first
        outputs of the built-in layers.
        """
        leaves = [
            leaf
            for each in inputs
            for leaf in (each.leaves if isinstance(each, Encoder) else [Box(-1, 1, (each,))])
        ]
        widths = [flatdim(leaf) for leaf in leaves]
        body: nn.Module
        if self._settings.network:
            body = UsersNetwork(self._settings.network, sum(widths), outputs, self._rng)
        else:
            readers = [
                Convolutions(leaf.shape or (), self._rng) if is_image(leaf) else nn.Identity()
                for leaf in leaves
            ]
            read = sum(getattr(r, "width", w) for r, w in zip(readers, widths, strict=True))
            layers = [read, *self._settings.hidden, outputs]
            body = MLP(layers, self._activation, self._rng, output_gain=gain)
            if any(map(is_image, leaves)):
                body = Seeing(widths, readers, body)
        if self._settings.compile and self._setup.training:
            _compile(body.network if isinstance(body, UsersNetwork) else body)
        return body.to(self._setup.device)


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
