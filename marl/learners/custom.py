"""The user's own `torch.nn.Module`, made to keep the promises that the built-in networks keep."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from marl import references
from marl.errors import InputError


def is_learning(network: nn.Module, features: Tensor) -> bool:
    """Whether this is a batch that the network is to learn from: not acting, and not a target."""
    return (
        torch.is_grad_enabled()
        and len(features) > 1
        and any(parameter.requires_grad for parameter in network.parameters())
    )


class UsersNetwork(nn.Module):
    """[rows, inputs] to [rows, outputs], by the class that `reference` names.

    It is in training mode only while it learns, so no action depends on the other rows of its
    batch. Whatever it draws from torch's generator is decided by the learner's.
    """

    def __init__(self, reference: str, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        # A function, so that a deep copy shares the generator, which is in checkpoints.
        self._seed: Callable[[], int] = lambda: int(rng.integers(2**63))
        kind = _load(reference)
        with _seeded(self._seed(), torch.device("cpu")), torch.no_grad():
            self.network = kind(inputs, outputs).eval()
            for rows in (2, 1):  # This also gives lazy layers their weights.
                _check(reference, self.network(torch.zeros(rows, inputs)), rows, inputs, outputs)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(
                f"network={reference} has no parameters to learn. Keep its layers as attributes, "
                "or in a torch.nn.ModuleList."
            )
        for parameter in self.parameters():  # Adam's kernel reads raw memory.
            parameter.data = parameter.data.contiguous()

    def forward(self, features: Tensor) -> Tensor:
        if self.network.training != (learning := is_learning(self, features)):
            self.network.train(learning)
        with _seeded(self._seed(), features.device):
            # A copy, since the learner's other networks read the same features.
            output: Tensor = self.network(features.clone())
        return output.contiguous()


def _load(reference: str) -> type[nn.Module]:
    kind = references.load(reference)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"network={reference} is not a subclass of torch.nn.Module")
    try:
        inspect.signature(kind).bind(1, 1)
    except TypeError:
        raise InputError(f"network={reference} needs __init__(self, inputs, outputs)") from None
    return kind


def _check(reference: str, output: object, rows: int, inputs: int, outputs: int) -> None:
    if not isinstance(output, Tensor):
        gave = f"a {type(output).__name__}"
    elif (output.shape, output.dtype) != ((rows, outputs), torch.float32):
        gave = f"{str(output.dtype).removeprefix('torch.')} {list(output.shape)}"
    else:
        return
    raise InputError(
        f"network={reference}, built with ({inputs}, {outputs}), must turn [{rows}, {inputs}] "
        f"into float32 [{rows}, {outputs}], not {gave}"
    )


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generator for the device, and put it back afterwards."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
