"""Builds an env from a client's arguments, and explains the error when that fails."""

import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType, FrameType
from typing import Any

from marl.errors import ArenaError, InputError, NotFoundError, suggestion
from marl.system.references import users_traceback
from marl_server.envs import registry
from marl_server.envs.adapters import ApiViolation, EnvAdapter, TupleAdapter, adapt
from marl_server.envs.interface import EnvConfig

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
_PLUMBING = {"self", "id", "disable_env_checker"}


@dataclass(frozen=True)
class EnvBuilder:
    """A registered env and its checked keyword arguments."""

    entry: registry.EnvEntry
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(config: EnvConfig) -> "EnvBuilder":
        entry = registry.find(config.id, config.factories)
        return EnvBuilder(entry, admit(entry.id, config.kwargs, entry.facts.kwargs))

    def build(self) -> EnvAdapter:
        env = self.make()
        return TupleAdapter(env) if TupleAdapter.fits(env) and self._pays_each_agent else adapt(env)

    def make(self) -> Any:
        factory = self.entry.make  # A local, where `unknown_argument` can find its parameters.
        return factory(**deepcopy(self.kwargs))

    @cached_property
    def _pays_each_agent(self) -> bool:
        """Only a step can tell, so this builds a spare instance."""
        with closing(self.make()) as env:
            return TupleAdapter.pays_each_agent(env)

    @contextmanager
    def first_use(self) -> Iterator[None]:
        """Wraps the env's first use, where a failure most likely means a wrong argument."""
        try:
            yield
        except (ArenaError, MemoryError):
            raise
        except ApiViolation as broken:
            given = f" with {self._arguments()}" if self.kwargs else ""
            raise InputError(f"env {self.entry.id!r}{given}: {broken}") from None
        except Exception as error:
            unknown = unknown_argument(self.entry.id, self.kwargs, error)
            raise unknown or self._explain(error) from None

    def _explain(self, error: Exception) -> ArenaError:
        env = f"env {self.entry.id!r}"
        if self.entry.upstream and isinstance(error.__cause__ or error, ImportError):
            return InputError(f"{env} cannot be hosted here: {error.__cause__ or error}")
        if self.entry.upstream and self.kwargs.keys() - self.entry.facts.kwargs.keys():
            reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
            return InputError(f"{env} refuses {self._arguments()}: {reason}")
        if self.kwargs and isinstance(error, ValueError | TypeError | AssertionError):
            return InputError(f"{env} refuses {self._arguments()}:\n{users_traceback(error)}")
        return ArenaError(f"{env} raised while it was set up:\n{users_traceback(error)}")

    def _arguments(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.kwargs.items())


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
