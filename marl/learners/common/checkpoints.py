"""A learner's checkpoint files: safetensors, with a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from marl.batch import Array
from marl.errors import InputError

WEIGHTS = "weights.safetensors"
TRAINING = "training.safetensors"
VERSION = 1

# The header is one JSON text under one key, since safetensors writes several in no fixed order.
_KEY = "marl"


class Stateful(Protocol):
    """Training state other than the weights, such as an optimiser."""

    def state(self) -> Mapping[str, Array]: ...

    def restore(self, state: Mapping[str, Array]) -> None: ...


@dataclass(frozen=True)
class GeneratorState:
    """Saves and restores a random generator."""

    rng: np.random.Generator

    def state(self) -> Mapping[str, Array]:
        return {"json": np.frombuffer(json.dumps(self.rng.bit_generator.state).encode(), np.uint8)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.rng.bit_generator.state = json.loads(state["json"].tobytes())


def gather(parts: Mapping[str, Stateful]) -> dict[str, Array]:
    """All the parts' arrays, each named PART/ARRAY."""
    return {
        f"{owner}/{name}": array
        for owner, part in parts.items()
        for name, array in part.state().items()
    }


def scatter(parts: Mapping[str, Stateful], arrays: Mapping[str, Array]) -> None:
    """Restore the parts, in order, from what `gather` returned."""
    for owner, part in parts.items():
        own = (name for name in arrays if name.startswith(f"{owner}/"))
        try:
            part.restore({name.partition("/")[2]: arrays[name] for name in own})
        except KeyError:
            raise InputError(
                f"the checkpoint has no {owner} like this learner's. Load the weights alone."
            ) from None


def resume(parts: Mapping[str, Stateful], data: bytes, weights: Mapping[str, Array]) -> None:
    """Restore the parts from a training file, which must have been saved with these weights."""
    training, belongs_to = unpack(TRAINING, data)
    if belongs_to != checksum(weights):
        raise InputError(f"{TRAINING} was not saved with these weights. Load them alone.")
    scatter(parts, training)


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """NumPy has no bfloat16. A float32 holds one exactly, and `fill` casts it back."""
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in tensors.items()
    }


def fill(tensors: Mapping[str, Tensor], arrays: Mapping[str, Array]) -> None:
    """Overwrite each tensor in place, on whichever device it is."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.tensor(arrays[name]))


def pack(arrays: Mapping[str, Array], belongs_to: str) -> bytes:
    """A file of these arrays, with a version, a checksum and a note of what it goes with."""
    header = {"version": VERSION, "for": belongs_to, "sha256": checksum(arrays)}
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
        if header["sha256"] != checksum(arrays):
            raise damaged
        return arrays, header["for"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged from error


def checksum(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
