"""Builds an env from a client's arguments, and explains the error when that fails."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from marl.envs.adapters import ApiViolation, EnvAdapter, TupleAdapter, adapt
from marl.envs.batched import BatchedEnv
from marl.envs.vector import as_batched, copies_parameter
from marl.errors import ArenaError, InputError
from marl.system.references import users_traceback
from marl_server.envs import registry
from marl_server.envs.arguments import admit, unknown_argument
from marl_server.envs.interface import EnvConfig
from marl_server.envs.single_copy import single_copy
from marl_server.envs.time_steps import check_declaration


@dataclass
class EnvBuilder:
    """A registered env and its checked keyword arguments."""

    entry: registry.EnvEntry
    kwargs: Mapping[str, Any]
    _is_plain: bool = False
    """Whether it has been seen to give one instance, although it takes `num_envs`."""

    @staticmethod
    def of(config: EnvConfig) -> "EnvBuilder":
        entry = registry.find(config.id, config.factories)
        return EnvBuilder(entry, admit(entry.id, config.kwargs, entry.facts.kwargs))

    def build(self) -> EnvAdapter:
        env = self.make()
        return TupleAdapter(env) if TupleAdapter.fits(env) and self._pays_each_agent else adapt(env)

    def make(self) -> Any:
        """One instance. Of a batched env, that is a PettingZoo env that holds one copy."""
        if not self._is_plain and (env := self.make_batched(1)):
            return single_copy(self.entry.id, env, self.kwargs.get("render_mode"))
        parameter = copies_parameter(self.entry.make)
        return self._call(
            {"num_envs": 1} if parameter and parameter.default is parameter.empty else {}
        )

    def make_batched(self, copies: int) -> BatchedEnv | None:
        """None if the env is not batched."""
        if self._is_plain or not copies_parameter(self.entry.make):
            return None
        if (env := as_batched(made := self._call({"num_envs": copies}))) is None:
            adapt(made).env.close()
            self._is_plain = True
            return None
        if "num_envs" in self.kwargs:
            raise InputError(f"env {self.entry.id!r}: the match sets num_envs. Give --copies.")
        check_declaration(env, copies)
        return env

    def _call(self, defaults: Mapping[str, Any]) -> Any:
        factory = self.entry.make  # A local, where `unknown_argument` can find its parameters.
        return factory(**{**defaults, **deepcopy(self.kwargs)})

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
