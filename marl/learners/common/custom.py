"""A user's own `torch.nn.Module`, feedforward or recurrent: loaded, checked and seeded."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.errors import InputError
from marl.learners.common.recurrent import RecurrentNetwork
from marl.system import references

_GENERATOR_LOCK = threading.RLock()
"""A pipelined learner acts and updates in two threads, and torch has one generator for both."""


def is_learning(network: nn.Module, features: Tensor) -> bool:
    """Whether this forward pass is for a gradient, and not for acting or for a target."""
    return (
        torch.is_grad_enabled()
        and features.shape[:-1].numel() > 1
        and any(parameter.requires_grad for parameter in network.parameters())
    )


class _Wrapper(nn.Module):
    """Holds the module that `reference` names.

    It is in training mode only while it learns, so no action depends on the other rows of its
    batch. Torch's generator is seeded from the learner's for each pass, which keeps runs
    repeatable.
    """

    def __init__(self, reference: str, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        # A function, so that a deep copy shares the generator, which is in checkpoints.
        self._seed: Callable[[], int] = lambda: int(rng.integers(2**63))
        kind = _load(reference)
        with seeded(self._seed(), torch.device("cpu")), torch.no_grad():
            self.network = kind(inputs, outputs).eval()
            for rows in (2, 1):  # This also gives lazy layers their weights.
                self._check(reference, rows, inputs, outputs)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(
                f"network={reference} has no parameters to learn. Keep its layers as attributes, "
                "or in a torch.nn.ModuleList."
            )
        for parameter in self.parameters():  # Adam's kernel reads raw memory.
            parameter.data = parameter.data.contiguous()

    def _check(self, reference: str, rows: int, inputs: int, outputs: int) -> None:
        raise NotImplementedError

    def _run(self, features: Tensor, *state: Tensor) -> Any:
        if self.network.training != (learning := is_learning(self, features)):
            self.network.train(learning)
        with seeded(self._seed(), features.device):
            # Copies, since the learner's other networks read the same features.
            return self.network(*(each.clone() for each in (features, *state)))


class CustomNetwork(_Wrapper):
    """The user's feedforward network: [rows, inputs] to [rows, outputs]."""

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self._run(features)
        return output.contiguous()

    def _check(self, reference: str, rows: int, inputs: int, outputs: int) -> None:
        if hasattr(self.network, "state_size") and not _takes(self.network.forward, 1):
            raise InputError(
                f"network={reference} is recurrent. Set recurrent=custom, with an algorithm that "
                "has that setting."
            )
        gave, wanted = _kind(self.network(torch.zeros(rows, inputs))), f"float32 {[rows, outputs]}"
        if gave != wanted:
            raise InputError(
                f"network={reference}, built with ({inputs}, {outputs}), must turn "
                f"{[rows, inputs]} into {wanted}, not {gave}"
            )


class CustomRecurrentNetwork(_Wrapper, RecurrentNetwork):
    """The user's recurrent network, which takes features and a state, and has a `state_size`."""

    def _unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self._run(features, state)
        return outputs.contiguous(), state

    def _check(self, reference: str, rows: int, inputs: int, outputs: int) -> None:
        size = getattr(self.network, "state_size", None)
        if not (isinstance(size, int) and size > 0 and _takes(self.network.forward, 2)):
            raise InputError(
                f"with recurrent=custom, network={reference} needs a positive integer `state_size` "
                "and forward(self, features, state). If it has no memory, set recurrent=gru."
            )
        self.state_size = size
        features, state = [rows, 3, inputs], [rows, size]
        result = self.network(torch.zeros(features), torch.zeros(state))
        gave = " and ".join(map(_kind, result)) if isinstance(result, tuple) else _kind(result)
        if gave != (wanted := f"float32 {[rows, 3, outputs]} and float32 {state}"):
            raise InputError(
                f"network={reference}, built with ({inputs}, {outputs}), must turn {features} and "
                f"{state} into {wanted}, not {gave}"
            )


def _load(reference: str) -> type[nn.Module]:
    kind = references.load(reference)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"network={reference} is not a subclass of torch.nn.Module")
    if not _takes(kind, 2):
        raise InputError(f"network={reference} needs __init__(self, inputs, outputs)")
    return kind


def _takes(function: Callable[..., object], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _kind(output: object) -> str:
    """A tensor's dtype and shape, or else the type."""
    if isinstance(output, Tensor):
        return f"{str(output.dtype).removeprefix('torch.')} {list(output.shape)}"
    return f"a {type(output).__name__}"


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generator for the device, and put it back afterwards."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    with _GENERATOR_LOCK:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)
