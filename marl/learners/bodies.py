"""The network that a learner's settings and spaces call for."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from torch import Tensor, nn

from marl import references
from marl.agent import Setup
from marl.description import Seat
from marl.errors import InputError
from marl.experience.views import is_image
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
        if self._settings.network:
            body = self._users(self._settings.network, sum(widths), outputs)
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
        body.to(self._setup.device).train(self._setup.training)
        if self._settings.compile and self._setup.training:
            body.compile()  # In place, so the weights keep their names.
        return body

    def _users(self, reference: str, inputs: int, outputs: int) -> nn.Module:
        kind = references.load(reference)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise InputError(f"network={reference} is not a subclass of torch.nn.Module")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            body = kind(inputs, outputs).eval()
            shape = tuple(body(torch.zeros(2, inputs)).shape)
        if shape != (2, outputs):
            raise InputError(
                f"network={reference}, built with ({inputs}, {outputs}), must turn "
                f"[2, {inputs}] into [2, {outputs}], not {list(shape)}"
            )
        return body
