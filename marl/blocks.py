"""Building blocks for a learner of your own. Unlike `marl` itself, this imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from marl.batch import Array, Batch
from marl.errors import InputError
from marl.learners.common import checkpoints, encoding, exploration, networks
from marl.learners.common.checkpoints import TRAINING, WEIGHTS, GeneratorState, Stateful
from marl.learners.common.optimisers import TargetNetwork
from marl.spaces import Space

__all__ = ["Checkpointer", "EpsilonGreedyPolicy", "ObservationEncoder", "TargetNetwork", "network"]


class ObservationEncoder:
    """Call it on a batch of observations for float32 features, [rows, width], on the device.

    It reads any space as the built-in learners do.
    """

    width: int
    """How many features a row has."""

    def __init__(self, space: Space, device: str = "cpu") -> None:
        self._encode = encoding.Encoder(space, device, normalise=True)
        self.width = self._encode.width

    def __call__(self, observation: Batch) -> Tensor:
        return self._encode(observation)

    def fit(self, observation: Batch) -> None:
        """Add a batch to the statistics by which numbers are normalised.

        Until the first call they are only clipped, to ±10.
        """
        self._encode.fit(observation)


def network(
    inputs: ObservationEncoder | int | Sequence[ObservationEncoder | int],
    outputs: int,
    rng: np.random.Generator,
    *,
    hidden: Sequence[int] = (64, 64),
    activation: Callable[[Tensor], Tensor] = torch.relu,
) -> nn.Module:
    """An MLP from its inputs side by side to [rows, outputs], with convolutions for any image.

    An input is an encoder's features, or that many plain numbers. The first weights are drawn from
    `rng`. Move it to a device with `to`.
    """
    parts = inputs if isinstance(inputs, Sequence) else [inputs]
    leaves = networks.leaves_of(
        [p._encode if isinstance(p, ObservationEncoder) else int(p) for p in parts]
    )
    return networks.feedforward(leaves, [*hidden, int(outputs)], activation, rng)


class EpsilonGreedyPolicy:
    """Epsilon falls linearly from `first` to `least`, by `decay` at each `advance`."""

    def __init__(self, first: float, least: float, decay: float, rng: np.random.Generator) -> None:
        self._schedule = exploration.EpsilonGreedy(first, least, decay, rng)

    @property
    def epsilon(self) -> float:
        """The chance of a random action."""
        return self._schedule.epsilon

    def advance(self) -> None:
        """Lower epsilon by `decay`."""
        self._schedule.advance()

    def choose(self, values: Tensor, mask: Array | None = None, explore: bool = True) -> Array:
        """Each row's best legal action in [rows, actions] or, by chance, any legal one."""
        if explore:
            values = self._schedule.explore(values.unsqueeze(1)).squeeze(1)
        scores = values.numpy(force=True)
        best: Array = (scores if mask is None else np.where(mask, scores, -np.inf)).argmax(axis=1)
        return best


class Checkpointer:
    """Saves and loads a learner's parts by name, as safetensors with a checksum.

    `weights` are the parts that playing needs, and `training` the rest. A part is a block, a
    `torch.nn.Module`, a `torch.optim.Optimizer` or a NumPy `Generator`.
    """

    def __init__(
        self, weights: Mapping[str, object], training: Mapping[str, object] | None = None
    ) -> None:
        self._weights, self._training = (
            {name: _stateful(name, part) for name, part in parts.items()}
            for parts in (weights, training or {})
        )

    def save(self) -> dict[str, bytes]:
        """What `Agent.save` returns."""
        weights = checkpoints.gather(self._weights)
        training = checkpoints.gather(self._training)
        return {
            WEIGHTS: checkpoints.pack(weights, "a user's learner"),
            TRAINING: checkpoints.pack(training, checkpoints.checksum(weights)),
        }

    def load(self, state: Mapping[str, bytes]) -> None:
        """For `Agent.load`. Given only weights, target networks start as their copies."""
        weights, _ = checkpoints.unpack(WEIGHTS, state.get(WEIGHTS, b""))
        own = checkpoints.gather(self._weights)
        for name in sorted(own.keys() | weights.keys()):
            has, saved = (list(w[name].shape) if name in w else "none" for w in (own, weights))
            if has != saved:
                raise InputError(
                    f"the weights do not fit: {name} was saved as {saved}, and is now {has}. "
                    "Use the env, code and settings that they were trained with."
                )
        if TRAINING in state:
            checkpoints.resume(self._training, state[TRAINING], weights)
        checkpoints.scatter(self._weights, weights)
        for part in self._training.values():
            if isinstance(part, TargetNetwork) and TRAINING not in state:
                part.polyak_update(tau=1.0)


def _stateful(name: str, part: object) -> Stateful:
    if "/" in name:
        raise InputError(f"a checkpoint's part cannot have a / in its name, as {name!r} has")
    match part:
        case ObservationEncoder():
            return part._encode
        case EpsilonGreedyPolicy():
            return part._schedule
        case TargetNetwork():
            return part
        case nn.Module():
            return _ModuleState(part)
        case torch.optim.Optimizer():
            return _OptimiserState(part)
        case np.random.Generator():
            return GeneratorState(part)
    raise InputError(
        f"a checkpoint cannot hold {name}, which is a {type(part).__name__}. Keep it in a "
        "torch.nn.Module, as a parameter or a buffer."
    )


@dataclass(frozen=True)
class _ModuleState:
    module: nn.Module

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self.module.state_dict())

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self.module.state_dict(), state)


@dataclass(frozen=True)
class _OptimiserState:
    """Each parameter's moments. Settings, such as the learning rate, stay as they were built."""

    optimiser: torch.optim.Optimizer

    def state(self) -> Mapping[str, Array]:
        moments = self.optimiser.state_dict()["state"]
        return checkpoints.to_arrays(
            {
                f"{number}.{name}": torch.as_tensor(value)
                for number, own in moments.items()
                for name, value in own.items()
                if value is not None
            }
        )

    def restore(self, state: Mapping[str, Array]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key, array in state.items():
            number, _, name = key.partition(".")
            moments.setdefault(int(number), {})[name] = torch.tensor(array)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
