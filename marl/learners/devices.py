"""From the device that a user names to the one that a learner runs on."""

import re

from marl.errors import InputError


def resolve(device: str, rank: int = 0) -> str:
    """The device as "cpu" or "cuda:N". With "auto", learners take the GPUs in turn, by `rank`."""
    if device == "cpu":
        return device
    named = re.fullmatch(r"auto|cuda(?::([0-9]+))?", device)
    if named is None:
        raise InputError(f"no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    gpus = _count_gpus()
    if device == "auto":
        return f"cuda:{rank % gpus}" if gpus else "cpu"
    index = int(named[1] or 0)
    if index >= gpus:
        present = ", ".join(f"cuda:{i}" for i in range(gpus))
        found = f"only {present}. Use --device auto" if gpus else "no GPU. Use --device cpu"
        raise InputError(f"device {device} is missing: torch finds {found}.")
    return f"cuda:{index}"


def _count_gpus() -> int:
    import torch  # Takes seconds, which "cpu" and a misspelt name need not wait for.

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
