"""Adam, and Polyak-averaged target networks."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from marl.batch import Array
from marl.learners.common import checkpoints

Network = TypeVar("Network", bound=nn.Module)
Tensors: TypeAlias = tuple[Tensor, ...]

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
        self._steps = torch.zeros((), device=self._parameters[0].device)
        by_dtype = defaultdict(list)
        for tensors in zip(self._parameters, self._means, self._squares, strict=True):
            by_dtype[tensors[0].dtype].append(tensors)
        self._groups = [_Group.of(*zip(*each, strict=True)) for each in by_dtype.values()]

    def minimise(self, loss: Tensor) -> None:
        """Take one gradient step. Other networks in the loss's graph get no gradients."""
        for group in self._groups:
            group.flat.zero_()
        torch.autograd.backward(loss, inputs=self._parameters)
        self.step()

    def step(self) -> None:
        """Move down the gradients that the parameters hold."""
        if self._max_grad_norm is not None:
            flats = [group.flat for group in self._groups]
            whole = flats[0] if len(flats) == 1 else torch.cat(flats)
            excess = torch.linalg.vector_norm(whole).div_(self._max_grad_norm).clamp_(min=1.0)
            for flat in flats:
                flat.div_(excess)
        self._steps += 1
        with torch.no_grad():
            for group in self._groups:
                torch._fused_adam_(
                    group.parameters,
                    group.gradients,
                    group.means,
                    group.squares,
                    [],
                    [self._steps] * len(group.parameters),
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


class _Group(NamedTuple):
    """The parameters of one dtype. On a GPU, Adam's kernel refuses a mixture."""

    parameters: Tensors
    gradients: Tensors
    means: Tensors
    squares: Tensors
    flat: Tensor
    """The buffer of which the gradients are views."""

    @classmethod
    def of(cls, parameters: Tensors, means: Tensors, squares: Tensors) -> Self:
        """This sets each parameter's `grad`."""
        sizes = [parameter.numel() for parameter in parameters]
        flat, gradients = parameters[0].new_zeros(sum(sizes)), []
        for parameter, part in zip(parameters, torch.split(flat, sizes), strict=True):
            parameter.grad = gradient = part.view(parameter.shape)
            gradients.append(gradient)
        return cls(parameters, tuple(gradients), means, squares, flat)


class TargetNetwork(Generic[Network]):
    """A copy of an online network that takes no gradients, and is updated by Polyak averaging."""

    network: Network
    """The copy."""

    def __init__(self, online: Network) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False)
        self._own: list[Tensor] = list(self.network.parameters())
        # Not detached: those would keep the old memory if a network gave its weights new.
        self._online: list[Tensor] = list(online.parameters())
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
