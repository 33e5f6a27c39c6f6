"""Tunes the allocator and the garbage collector, and limits a process's memory.

Clients import this too, and have neither psutil nor, on Windows, `resource`.
"""

import gc
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable

OUT_OF_MEMORY = 112
"""The exit status of a process that has reached its cap."""
_POLL_SECONDS = 0.05


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, and faulting it in again.

    It keeps blocks as large as the largest that it has seen freed, so one is freed here. Its pages
    are never touched. With another allocator this does nothing.
    """
    bytes(16 << 20)


def import_frozen(module: str) -> None:
    """Import a large library, and keep the garbage collector off all that exists by then.

    Walking torch's objects, while they are made and again at exit, takes half a second.
    """
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def taken() -> int:
    """The bytes of this process that count towards `cap`."""
    import psutil

    memory = psutil.Process().memory_info()
    return int(getattr(memory, "data", memory.rss))


def cap(size: int) -> Callable[[], None]:
    """Limit writable memory to `size` bytes. Returns what lifts the limit after a MemoryError.

    Address space is not limited, since CUDA and JAX reserve it by the terabyte. macOS refuses the
    limit, so there the process exits with `OUT_OF_MEMORY` once that much is resident.
    """
    import resource

    before = _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if size < (2**63 if ceiling == resource.RLIM_INFINITY else ceiling):
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (size, ceiling))
        except (OSError, ValueError):
            threading.Thread(target=_exit_beyond, args=(size,), daemon=True).start()
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, before)


def _exit_beyond(size: int) -> None:
    import psutil

    process = psutil.Process()
    while process.memory_info().rss <= size:
        time.sleep(_POLL_SECONDS)
    os._exit(OUT_OF_MEMORY)
