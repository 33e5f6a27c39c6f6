"""The server: it hosts envs, matches and tables, and never runs an agent's code."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_server.server import Server, serve

__all__ = ["Server", "serve"]


def __getattr__(name: str) -> Any:
    # On first use, so that a worker process starts without gRPC.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from marl_server import server

    return getattr(server, name)
