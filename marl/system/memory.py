"""Tunes the allocator, and limits a process's memory."""

import resource


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, and faulting it in again.

    It keeps blocks as large as the largest that it has seen freed, so one is freed here. Its pages
    are never touched. With another allocator this does nothing.
    """
    bytes(16 << 20)


def cap(size: int) -> tuple[int, int]:
    """Limit writable memory to `size` bytes, and return the previous limits.

    Address space is not limited, since CUDA and JAX reserve it by the terabyte.
    """
    before = _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if size < (2**63 if ceiling == resource.RLIM_INFINITY else ceiling):
        resource.setrlimit(resource.RLIMIT_DATA, (size, ceiling))
    return before
