"""Actors that learn by climbing a critic, and so give actions that a gradient can pass through."""

from typing import Protocol

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from marl.agent import Setup
from marl.batch import Array
from marl.learners.bodies import Bodies
from marl.learners.encoding import ActionScale, choices, tensor
from marl.learners.noise import Noise
from marl.learners.settings.deterministic import DDPGSettings
from marl.rows import Rows
from marl.spaces import Space

# Finite, so that a probability of 0 times its logarithm is not a NaN.
_ILLEGAL = -1e30


def gumbel_softmax(logits: Tensor, gumbel: Tensor) -> Tensor:
    """A one-hot draw that has the gradient of its softmax (Jang et al., 2017); [rows, choices]."""
    perturbed = logits + gumbel
    soft = perturbed.softmax(dim=1)
    hard = torch.zeros_like(soft).scatter_(1, perturbed.argmax(dim=1, keepdim=True), 1.0)
    return hard + (soft - soft.detach())


class Head(Protocol):
    """What a network's outputs stand for. They, and a critic's actions, are [rows, width]."""

    width: int

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        """For a critic, with a gradient."""

    def read(self, taken: Array) -> Tensor:
        """The env's actions, for a critic."""

    def error(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        """How badly the outputs predict these actions; [rows]."""

    def best(self, output: Tensor, rows: Rows) -> Array:
        """For the env."""

    def explore(self, output: Tensor, rows: Rows, noise: Noise) -> Array:
        """For the env, at random."""


class Squashed(Head):
    """Real numbers, which tanh keeps between the Box's bounds."""

    def __init__(self, space: Space, device: str) -> None:
        self._scale, self._device = ActionScale(space), device
        self.width = self._scale.width

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        return output.tanh()

    def read(self, taken: Array) -> Tensor:
        return tensor(self._scale.from_env(taken), self._device)

    def error(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        return (output.tanh() - action).square().sum(dim=1)

    def best(self, output: Tensor, rows: Rows) -> Array:
        return self._scale.to_env(output.tanh().numpy(force=True))

    def explore(self, output: Tensor, rows: Rows, noise: Noise) -> Array:
        return self._scale.to_env(output.tanh().numpy(force=True) + noise.draw(rows))


class Gumbel(Head):
    """Logits for each part of a discrete action, side by side as in a mask. Actions are one-hot."""

    def __init__(self, space: Space, device: str, rng: np.random.Generator) -> None:
        self._space, self._device, self._rng = space, device, rng
        self._start, count = choices(space)
        self._offset, self._counts = count.cumsum() - count, count.tolist()
        self.width = int(count.sum())

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        gumbel = tensor(self._rng.gumbel(size=output.shape), self._device)
        parts = map(gumbel_softmax, self._logits(output, mask), self._logits(gumbel, None))
        return torch.cat(list(parts), dim=1)

    def read(self, taken: Array) -> Tensor:
        columns = taken.reshape(len(taken), -1) - self._start + self._offset
        one_hot = torch.zeros(len(taken), self.width, device=self._device)
        return one_hot.scatter_(1, tensor(columns, self._device, torch.int64), 1.0)

    def error(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        log_probs = [part.log_softmax(dim=1) for part in self._logits(output, mask)]
        return -(action * torch.cat(log_probs, dim=1)).sum(dim=1)

    def best(self, output: Tensor, rows: Rows) -> Array:
        chosen = torch.stack([part.argmax(dim=1) for part in self._logits(output, rows.mask)], 1)
        actions = np.asarray(chosen.numpy(force=True) + self._start, self._space.dtype)
        return actions.reshape(-1, *self._space.shape or ())

    def explore(self, output: Tensor, rows: Rows, noise: Noise) -> Array:
        """A draw from the logits, which needs no other noise."""
        return self.best(self.action(output, rows.mask), rows)

    def _logits(self, output: Tensor, mask: Array | None) -> tuple[Tensor, ...]:
        """Each part's. A mask that allows nothing, as at a time limit, is no mask."""
        if mask is not None:
            illegal = ~mask & mask.any(axis=1, keepdims=True)
            output = output.masked_fill(tensor(illegal, self._device, torch.bool), _ILLEGAL)
        return torch.split(output, self._counts, dim=1)


class Actor:
    """Plays the seats of a setup: `encode`, then `network`, then `head`."""

    def __init__(
        self, setup: Setup, settings: DDPGSettings, bodies: Bodies, rng: np.random.Generator
    ) -> None:
        space, device = setup.seat.action_space, setup.device
        self.encode = bodies.encoder(setup.seat)
        self.head = (
            Squashed(space, device) if isinstance(space, Box) else Gumbel(space, device, rng)
        )
        self.network = bodies.build([self.encode], self.head.width, gain=0.01)
        theta = settings.theta if settings.noise == "ou" else 1.0
        self.noise = Noise(setup.seats, (setup.copies, self.head.width), theta, settings.sigma, rng)
        self._explores = setup.training or not settings.greedy

    def act(self, rows: Rows) -> Array:
        with torch.no_grad():
            output = self.network(self.encode(rows.observation))
        if self._explores:
            return self.head.explore(output, rows, self.noise)
        return self.head.best(output, rows)
