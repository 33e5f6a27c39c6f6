"""What the server needs of a worker, wherever that runs."""

from typing import Any, Protocol

from marl.errors import ArenaError


class WorkerLostError(ArenaError):
    """The worker is gone, and its copies with it."""


class Worker(Protocol):
    """Runs one call of `host.Host` at a time: `send` it, then `receive` its result."""

    @property
    def idle(self) -> bool:
        """Whether it is alive, and owes no result."""

    def send(self, method: str, *arguments: object) -> None: ...

    async def receive(self, seconds: float) -> Any:
        """The result, if the call takes no longer than this. A worker's own start does not count.

        An `ArenaError` of the call is raised here. These three mean that the worker has been ended:
        `TimeoutError`, with the env's traceback if there is one; `MemoryError`; `WorkerLostError`.
        """

    def kill(self) -> None: ...
