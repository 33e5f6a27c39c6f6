"""Resolves `--device` to a torch device, or to a share of a GPU on Ray."""

import contextlib
import os
import re
import socket
import sys
from itertools import pairwise

from gymnasium.spaces import flatdim

from marl.agent import Setup
from marl.errors import InputError
from marl.learners.settings.base import Settings
from marl.learners.settings.on_policy import A2CSettings, PPOSettings
from marl.learners.settings.requirements import inputs
from marl.replay.preprocessing import is_image

_SHARE = re.compile(r"([0-9]*\.?[0-9]+)gpu")
_LEAST_PRODUCTS = 20_000_000
"""In a network's pass over a batch. An update with fewer takes a core under 3 ms, which is about
what launching its kernels would take."""
_PLACES = 16
"""On each GPU. A player on "auto" takes one, and a player that names the GPU takes them all."""


class GPUClaim:
    """Marks a GPU as in use to all of this machine's players, until `release` or the process ends.

    A place on a GPU is a name among Linux's abstract sockets: only one process can bind it, and it
    needs no file. Nothing listens on it.
    """

    def __init__(self) -> None:
        self._sockets = contextlib.ExitStack()

    def take(self, device: str) -> str:
        """Resolve a device, and claim it if it is a GPU. "auto" is the one that is least used."""
        self.release()
        if device != "auto":
            self.reserve(device := resolve(device))
            return device
        gpus = _count_gpus()
        for place in range(_PLACES):
            for gpu in range(gpus):
                if self._bind(gpu, place):
                    return f"cuda:{gpu}"
        return f"cuda:{os.getpid() % gpus}" if gpus else "cpu"

    def reserve(self, device: str) -> None:
        """Keep players on "auto" off a device that the user named, while there is another."""
        kind, _, gpu = device.partition(":")
        for place in range(_PLACES if kind == "cuda" else 0):
            self._bind(int(gpu or 0), place)

    def release(self) -> None:
        self._sockets.close()

    def __del__(self) -> None:
        self.release()

    def _bind(self, gpu: int, place: int) -> bool:
        if sys.platform != "linux":
            return False
        # Each process numbers the GPUs that it is shown from 0.
        shown = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            held = stack.enter_context(socket.socket(socket.AF_UNIX))
            held.bind(f"\0marl-gpu/{shown.get(gpu, '').strip() or gpu}/{place}")
            self._sockets.push(stack.pop_all())
            return True
        return False


def for_learner(setup: Setup, settings: Settings, claim: GPUClaim) -> tuple[str, str | None]:
    """A learner's device, and the reason if "auto" had a choice."""
    if setup.device != "auto" or not _count_gpus():
        return claim.take(setup.device), None
    is_large, reason = _weigh(setup, settings)
    return claim.take("auto" if is_large else "cpu"), reason


def _weigh(setup: Setup, settings: Settings) -> tuple[bool, str]:
    """Whether the networks and their batches are worth a GPU, and why."""
    view = settings.view()
    seen = [
        inputs((view.seat(seat) if view else seat).observation_space).values()
        for seat in setup.seats.values()
    ]
    if settings.network:
        return True, "its network is your own"
    if any(is_image(leaf) for leaves in seen for leaf in leaves):
        return True, "it has convolutions"
    widths = [max(sum(map(flatdim, leaves)) for leaves in seen), *settings.hidden]
    weights = sum(before * after for before, after in pairwise(widths))
    if getattr(settings, "recurrent", None):
        weights += 6 * widths[-1] ** 2  # A GRU's gates.
    rows = _batch_rows(setup, settings)
    is_large = weights * rows >= _LEAST_PRODUCTS
    verdict = "enough" if is_large else "too few"
    return is_large, f"about {weights:,} weights in batches of {rows:,} are {verdict} for a GPU"


def _batch_rows(setup: Setup, settings: Settings) -> int:
    if not setup.training:
        return setup.copies
    if lessons := settings.lessons():
        steps = max(1, lessons.burn_in + lessons.sequence_length)
        return lessons.batch_size * steps * (len(setup.seats) if lessons.joint else 1)
    assert isinstance(settings, PPOSettings | A2CSettings)
    rollout = settings.rollout_size(setup)
    return min(rollout, settings.batch_size) if isinstance(settings, PPOSettings) else rollout


def resolve(device: str) -> str:
    """A device's name as "cpu", "mps" or "cuda:N". Raises InputError if there is no such device.

    "auto" is left to a `GPUClaim`. It is never "mps", so on a Mac one seed still gives one result.
    """
    if device in ("auto", "cpu"):
        return device
    if device in ("mps", "mps:0"):
        if not _has_mps():
            raise InputError("device mps is missing: torch finds no Apple GPU. Use --device cpu.")
        return "mps"
    named = re.fullmatch(r"cuda(?::([0-9]+))?", device)
    if _SHARE.fullmatch(device):
        raise InputError(f"the device {device} is a share, which only `marl train --ray` gives out")
    if named is None:
        raise InputError(f"no device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")
    gpus = _count_gpus()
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
