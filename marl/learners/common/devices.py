"""Resolves `--device` to a torch device, or to a share of a GPU on Ray."""

import re

from marl.errors import InputError

_SHARE = re.compile(r"([0-9]*\.?[0-9]+)gpu")


def resolve(device: str, rank: int = 0) -> str:
    """The device as "cpu", "mps" or "cuda:N". With "auto", learners take the CUDA GPUs by `rank`.

    "auto" is never "mps", so that on a Mac one seed still gives one result.
    """
    if device == "cpu":
        return device
    if device in ("mps", "mps:0"):
        if not _has_mps():
            raise InputError("device mps is missing: torch finds no Apple GPU. Use --device cpu.")
        return "mps"
    named = re.fullmatch(r"auto|cuda(?::([0-9]+))?", device)
    if _SHARE.fullmatch(device):
        raise InputError(f"the device {device} is a share, which only `marl train --ray` gives out")
    if named is None:
        raise InputError(f"no device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")
    gpus = _count_gpus()
    if device == "auto":
        return f"cuda:{rank % gpus}" if gpus else "cpu"
    index = int(named[1] or 0)
    if index >= gpus:
        present = ", ".join(f"cuda:{i}" for i in range(gpus))
        found = f"only {present}. Use --device auto" if gpus else "no GPU. Use --device cpu"
        raise InputError(f"device {device} is missing: torch finds {found}.")
    return f"cuda:{index}"


def share(device: str) -> float | None:
    """The share of a GPU that a device asks for on a Ray cluster. None for "auto"."""
    if device in (plain := {"auto": None, "cpu": 0.0, "cuda": 1.0}):
        return plain[device]
    if (asked := _SHARE.fullmatch(device)) and 0.0001 <= float(asked[1]) <= 1:
        return float(asked[1])
    raise InputError(
        f"with --ray there is no device {device!r}, since Ray chooses the GPU. "
        "Use auto, cpu, or a share of one GPU, such as 0.25gpu or 1gpu."
    )


def _count_gpus() -> int:
    import torch  # Takes seconds, which "cpu" and a misspelt name need not wait for.

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _has_mps() -> bool:
    import torch

    return torch.backends.mps.is_available()
