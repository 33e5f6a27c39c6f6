"""A client's arguments to an env: which are refused, and which one an env did not know."""

import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FrameType
from typing import Any

from marl.errors import InputError, NotFoundError, suggestion

_NAMES_A_SOURCE = re.compile(
    r"(^|_)((file)?path|file(name)?|dir(ectory)?|folder|url|module|entry_point|env_id)s?(_|$)",
    re.IGNORECASE,
)
_IS_A_SOURCE = re.compile(
    r"""
      ^(~|\.{1,2}|[a-z]:)?[/\\]\w      # /maps, ~/maps, ./maps, C:\maps
    | (^|[/\\])\.\.[/\\] | ://         # ../maps, a URL
    | \w[/\\].*\.[a-z]\w{0,10}$        # maps/small.txt
    | ^[a-z_][\w.]*:[a-z_][\w./-]*$    # package.module:Name
    """,
    re.IGNORECASE | re.VERBOSE,
)
_UNEXPECTED = re.compile(r"(\S+)\(\) got an unexpected keyword argument '(.*?)'")
_PLUMBING = {"self", "id", "disable_env_checker", "num_envs"}


def admit(id: str, given: Mapping[str, Any], required: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments plus those that the env requires. Refuses paths and modules."""
    for name, value in given.items():
        if any(_NAMES_A_SOURCE.search(name) or _IS_A_SOURCE.search(t) for t in _texts(value)):
            raise InputError(
                f"env {id!r}: the argument {name!r} names a path or a module, which only the "
                "operator may do. Set it in a factory of your own, and host that."
            )
        if name in required and value != required[name]:
            raise InputError(f"env {id!r} works only with {name}={required[name]!r}. Leave it out.")
    if given.get("render_mode") == "human":
        raise InputError(f"env {id!r}: a hosted env has no screen. Leave render_mode out.")
    return {**given, **required}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def unknown_argument(id: str, given: Mapping[str, Any], error: BaseException) -> InputError | None:
    """The error to show, if `error` is Python's refusal of one of the given keywords.

    Most factories take **kwargs, so their signatures say nothing. But the refusal names the
    function that the keywords reached, and its traceback holds the wrappers on the way there.
    """
    while isinstance(error.__cause__, TypeError):  # Gymnasium raises it anew.
        error = error.__cause__
    refusal = _UNEXPECTED.match(str(error)) if isinstance(error, TypeError) else None
    if refusal is None or refusal[2] not in given:
        return None
    function, name = refusal.groups()
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    wrappers = [frame.f_code for frame in frames if _is_wrapper(frame)]
    refusers = [code for code in _reachable(frames[-1]) if code.co_qualname == function]
    accepted = {
        parameter
        for code in [*wrappers, *refusers[:1]]
        for parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    }
    known = sorted(accepted - _PLUMBING - {name})
    return NotFoundError(f"env {id!r} has no argument {name!r}.{suggestion(name, known)}")


def _is_wrapper(frame: FrameType) -> bool:
    # pettingzoo.make takes max_cycles only to pass it on, whether or not the env has it.
    in_registry = frame.f_globals.get("__package__") == "pettingzoo.env_registry"
    return bool(frame.f_code.co_flags & inspect.CO_VARKEYWORDS) and not in_registry


def _reachable(frame: FrameType) -> Iterator[CodeType]:
    """The functions and constructors that a frame can call by name, the nearest first."""
    for value in [*frame.f_locals.values(), *frame.f_globals.values()]:
        target = value.func if isinstance(value, partial) else value
        if inspect.isclass(target):
            functions = [vars(base).get("__init__") for base in target.__mro__]
        else:
            functions = [target]
        yield from (function.__code__ for function in functions if inspect.isfunction(function))
