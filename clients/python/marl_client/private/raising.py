"""An env's exception on the client: an `ArenaError` that its own `except` clause also catches."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import gymnasium.error

from marl.errors import ArenaError

_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        AssertionError,
        AttributeError,
        IndexError,
        KeyError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
        gymnasium.error.InvalidAction,
        gymnasium.error.ResetNeeded,
    )
}


class EnvError(ArenaError):
    """The env raised. It is still open."""

    def __str__(self) -> str:
        return str(self.args[0])  # Even as a KeyError, which would quote it.

    def __reduce__(self) -> tuple[Any, ...]:
        return env_error, ([kind.__name__ for kind in type(self).__mro__], str(self))


def env_error(types: Sequence[str], message: str) -> EnvError:
    """`types` names the class of what the env raised, and its bases."""
    known = [name for name in types if name in _KINDS]
    return _also(known[0])(message) if known else EnvError(message)


@cache
def _also(name: str) -> type[EnvError]:
    return type("EnvError", (EnvError, _KINDS[name]), {"__module__": __name__})
