"""Adam, and Polyak-averaged target networks."""

import copy
from collections.abc import Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from marl.batch import Array
from marl.learners.common import checkpoints

Network = TypeVar("Network", bound=nn.Module)


class Adam:
    """Adam (Kingma and Ba, 2015) on torch's fused kernel, with L2 decay and gradient clipping.

    `torch.optim.Adam` gives the same weights, but imports the compiler, which takes over a second,
    and spends longer around the kernel than small networks spend in it.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        *,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        self._parameters: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        self.lr = lr
        self._weight_decay = weight_decay
        self._max_grad_norm = max_grad_norm
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._steps = torch.zeros((), device=self._parameters[0].device)

    def minimise(self, loss: Tensor) -> None:
        """Take one gradient step. Other networks in the loss's graph get no gradients."""
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)  # 0 if unused.
        # The kernel reads raw memory, and autograd may give a broadcast view.
        gradients = [each.contiguous() for each in found]
        with torch.no_grad():
            if self._max_grad_norm is not None:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
                excess = (norm / self._max_grad_norm).clamp_(min=1.0)
                gradients = list(torch._foreach_div(gradients, excess))
            self._steps += 1
            torch._fused_adam_(
                self._parameters,
                gradients,
                self._means,
                self._squares,
                [],
                [self._steps] * len(gradients),
                lr=self.lr,
                beta1=0.9,
                beta2=0.999,
                weight_decay=self._weight_decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self._tensors())

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self._tensors(), state)

    def _tensors(self) -> dict[str, Tensor]:
        means = {f"mean.{i}": mean for i, mean in enumerate(self._means)}
        squares = {f"square.{i}": square for i, square in enumerate(self._squares)}
        return {"steps": self._steps, **means, **squares}


class TargetNetwork(Generic[Network]):
    """A copy of an online network that takes no gradients, and is updated by Polyak averaging."""

    network: Network
    """The copy."""

    def __init__(self, online: Network) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False)
        self._own: list[Tensor] = list(self.network.parameters())
        self._online = [parameter.detach() for parameter in online.parameters()]
        self._buffered = online if list(online.buffers()) else None

    def polyak_update(self, tau: float) -> None:
        """The target-network update: target += tau × (online − target). Buffers are copied."""
        torch._foreach_lerp_(self._own, self._online, tau)
        if self._buffered is not None:
            for own, source in zip(self.network.buffers(), self._buffered.buffers(), strict=True):
                own.copy_(source.detach())

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self.network.state_dict())

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self.network.state_dict(), state)
