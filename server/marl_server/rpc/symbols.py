"""What reflection looks names up in."""

from typing import Any

from google.protobuf import descriptor_pool


class Symbols:
    """Protobuf's pool, which by itself cannot find a method, as `grpcurl describe` asks it to."""

    def __init__(self) -> None:
        self._pool: Any = descriptor_pool.Default()

    def FindFileContainingSymbol(self, name: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(name)
        except KeyError:
            return self._pool.FindMethodByName(name).containing_service.file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)
