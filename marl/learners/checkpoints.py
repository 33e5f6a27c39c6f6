"""A learner's state as two safetensors files: its weights, and the rest of its training."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

from marl import spaces
from marl.batch import Array
from marl.description import Seat
from marl.errors import ArenaError, InputError

WEIGHTS = "weights.safetensors"
TRAINING = "training.safetensors"
VERSION = 1

# The header is one JSON text under one key, since safetensors writes several in no fixed order.
_KEY = "marl"


class Part(Protocol):
    """Something that training changes, other than the weights."""

    def state(self) -> Mapping[str, Array]: ...

    def restore(self, state: Mapping[str, Array]) -> None: ...


@dataclass(frozen=True)
class GeneratorState:
    """A random generator as a `Part`."""

    rng: np.random.Generator

    def state(self) -> Mapping[str, Array]:
        return {"json": np.frombuffer(json.dumps(self.rng.bit_generator.state).encode(), np.uint8)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.rng.bit_generator.state = json.loads(state["json"].tobytes())


class Checkpointer:
    """Saves and loads one learner: its networks, and the `parts` that it has if it trains."""

    def __init__(self, algorithm: str, seat: Seat, networks: Mapping[str, nn.Module]) -> None:
        self.parts: dict[str, Part] = {}
        self._networks = nn.ModuleDict(networks)
        self._purpose = (
            f"{algorithm} with observations {spaces.brief(seat.observation_space)} "
            f"and actions {spaces.brief(seat.action_space)}"
        )

    def save(self) -> dict[str, bytes]:
        weights = to_arrays(self._networks.state_dict())
        # Only what is learnt: a buffer may well hold an infinity, as an attention mask does.
        if not all(
            np.isfinite(weights[name]).all() for name, _ in self._networks.named_parameters()
        ):
            raise ArenaError("learning diverged: the weights are not finite. Lower lr.")
        files = {WEIGHTS: pack(weights, self._purpose)}
        if self.parts:
            training = {
                f"{owner}/{name}": array
                for owner, part in self.parts.items()
                for name, array in part.state().items()
            }
            files[TRAINING] = pack(training, _checksum(weights))
        return files

    def load(self, files: Mapping[str, bytes]) -> bool:
        """Whether training was restored as well as the weights. A refusal changes nothing."""
        weights = self._read_weights(files)
        resumes = bool(self.parts) and TRAINING in files
        if resumes:
            training, belongs_to = unpack(TRAINING, files[TRAINING])
            if belongs_to != _checksum(weights):
                raise InputError(f"{TRAINING} was not saved with these weights. Load them alone.")
            for owner, part in self.parts.items():
                own = (name for name in training if name.startswith(f"{owner}/"))
                part.restore({name.partition("/")[2]: training[name] for name in own})
        fill(self._networks.state_dict(), weights)
        return resumes

    def _read_weights(self, files: Mapping[str, bytes]) -> dict[str, Array]:
        if WEIGHTS not in files:
            raise InputError(f"the checkpoint has no {WEIGHTS}. Use another.")
        weights, purpose = unpack(WEIGHTS, files[WEIGHTS])
        if purpose != self._purpose:
            raise InputError(
                f"the weights are for {purpose}, not for {self._purpose}. "
                "Use the algorithm, env and arguments that they were trained with."
            )
        shapes = {name: tuple(own.shape) for name, own in self._networks.state_dict().items()}
        if shapes != {name: array.shape for name, array in weights.items()}:
            raise InputError(
                "the weights are for networks of other sizes. Set hidden, network, resize, "
                "greyscale and frames as they were in their run."
            )
        return weights


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def fill(tensors: Mapping[str, Tensor], arrays: Mapping[str, Array]) -> None:
    """Overwrite each tensor in place, on whichever device it is."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.tensor(arrays[name]))


def pack(arrays: Mapping[str, Array], belongs_to: str) -> bytes:
    """A file of these arrays, with a version, a checksum and a note of what it goes with."""
    header = {"version": VERSION, "for": belongs_to, "sha256": _checksum(arrays)}
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {_KEY: json.dumps(header)})


def unpack(name: str, data: bytes) -> tuple[dict[str, Array], str]:
    """The inverse of `pack`, for the file of this name."""
    damaged = InputError(f"{name} is damaged, or is not a learner's. Use another checkpoint.")
    try:
        arrays = safetensors.numpy.load(data)
        # The library reads metadata only from a path. It follows the header's 8-byte length.
        size = int.from_bytes(data[:8], "little")
        header = json.loads(json.loads(data[8 : 8 + size])["__metadata__"][_KEY])
        if header["version"] != VERSION:
            raise InputError(
                f"{name} has format version {header['version']}, and this marl-arena reads "
                f"version {VERSION}. Use the release that wrote it."
            )
        if header["sha256"] != _checksum(arrays):
            raise damaged
        return arrays, header["for"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged from error


def _checksum(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
