"""Adam, and Polyak-averaged target networks."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from marl.batch import Array
from marl.learners.common import checkpoints

Network = TypeVar("Network", bound=nn.Module)

_averager = lru_cache(get_ema_multi_avg_fn)


class Adam:
    """Adam (Kingma and Ba, 2015) on torch's fused kernel, with L2 decay and gradient clipping.

    `torch.optim.Adam` gives the same weights, but imports the compiler, which takes over a second,
    and spends longer around the kernel than small networks spend in it. So does its functional
    form, which leaves the kernel's private name.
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
        self._flat, self._gradients = _attach_gradients(self._parameters)
        self._steps = torch.zeros((), device=self._parameters[0].device)

    def minimise(self, loss: Tensor) -> None:
        """Take one gradient step. Other networks in the loss's graph get no gradients."""
        for flat in self._flat:
            flat.zero_()
        torch.autograd.backward(loss, inputs=self._parameters)
        self.step()

    def step(self) -> None:
        """Move down the gradients that the parameters hold."""
        if self._max_grad_norm is not None:
            whole = self._flat[0] if len(self._flat) == 1 else torch.cat(self._flat)
            excess = torch.linalg.vector_norm(whole).div_(self._max_grad_norm).clamp_(min=1.0)
            for flat in self._flat:
                flat.div_(excess)
        self._steps += 1
        with torch.no_grad():
            torch._fused_adam_(
                self._parameters,
                self._gradients,
                self._means,
                self._squares,
                [],
                [self._steps] * len(self._parameters),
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


def _attach_gradients(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Make the parameters' gradients views of a flat buffer for each dtype. Returns both kinds."""
    buffers, views = [], {}
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        own = [parameter for parameter in parameters if parameter.dtype == dtype]
        sizes = [parameter.numel() for parameter in own]
        buffers.append(own[0].new_zeros(sum(sizes)))
        for parameter, part in zip(own, torch.split(buffers[-1], sizes), strict=True):
            parameter.grad = views[parameter] = part.view(parameter.shape)
    return buffers, [views[parameter] for parameter in parameters]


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
        _averager(1 - tau)(self._own, self._online, None)
        if self._buffered is not None:
            for own, source in zip(self.network.buffers(), self._buffered.buffers(), strict=True):
                own.copy_(source.detach())

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self.network.state_dict())

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self.network.state_dict(), state)
