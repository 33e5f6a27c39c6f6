"""The errors that users see. Each message names the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Iterable


class ArenaError(Exception):
    """Something failed while running."""


class InputError(ArenaError):
    """What was asked for is wrong, and asking again will not help."""


class NotFoundError(InputError):
    """There is no env, match, seat, table or run of that name."""


class TakenError(InputError):
    """The name, seat or folder is already in use."""


class AccessError(InputError):
    """The secret is missing or unknown."""


class ForbiddenError(AccessError):
    """The secret is known, and does not allow this."""


class OutOfOrderError(InputError):
    """The request is not possible at this moment."""


class UnsupportedError(InputError):
    """The protocol can say it, but this server cannot do it."""


class LimitError(InputError):
    """The request is larger than the server allows."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to follow "no such name": the near miss, or else the choices if they are few."""
    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f" Did you mean {by_lower[near[0]]!r}?"
    return f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= 24 else ""
