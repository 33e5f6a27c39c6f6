"""Keeping freed memory at hand, for processes that make and drop large arrays all the time."""


def keep_freed_memory() -> None:
    """Stop glibc from returning each large buffer to the system, and faulting it in again.

    It keeps blocks as large as the largest that it has seen freed, so one is freed here. Its pages
    are never touched. With another allocator this does nothing.
    """
    bytes(16 << 20)
