"""Building an env, and telling whose fault it is when that or anything later fails."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from marl.errors import ArenaError, InputError
from marl.references import users_traceback
from marl_server.envs import arguments, registries
from marl_server.envs.copies import Recipe
from marl_server.envs.games import BrokenRule, Game, TupleGame, adapt


@dataclass(frozen=True)
class Builder:
    """An entry of the catalogue, with arguments that may be passed to it."""

    entry: registries.Entry
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(recipe: Recipe) -> "Builder":
        entry = registries.find(recipe.id, recipe.factories)
        return Builder(entry, arguments.admit(entry.id, recipe.kwargs, entry.facts.kwargs))

    def build(self) -> Game:
        env = self.make()
        return TupleGame(env) if TupleGame.fits(env) and self._pays_each_agent else adapt(env)

    def make(self) -> Any:
        factory = self.entry.make  # A local, where `unknown_argument` can find its parameters.
        return factory(**deepcopy(self.kwargs))

    @cached_property
    def _pays_each_agent(self) -> bool:
        """Only a step shows it, so an instance is spent on that."""
        with closing(self.make()) as env:
            return TupleGame.pays_each_agent(env)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Surrounds the env's first use, where a failure is most likely a wrong argument."""
        try:
            yield
        except (ArenaError, MemoryError):
            raise
        except BrokenRule as broken:
            given = f" with {self._shown()}" if self.kwargs else ""
            raise InputError(f"env {self.entry.id!r}{given}: {broken}") from None
        except Exception as error:
            unknown = arguments.unknown_argument(self.entry.id, self.kwargs, error)
            raise unknown or self._refusal(error) from None

    def _refusal(self, error: Exception) -> ArenaError:
        env = f"env {self.entry.id!r}"
        if self.entry.upstream and isinstance(error.__cause__ or error, ImportError):
            return InputError(f"{env} cannot be hosted here: {error.__cause__ or error}")
        if self.entry.upstream and self.kwargs.keys() - self.entry.facts.kwargs.keys():
            reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
            return InputError(f"{env} refuses {self._shown()}: {reason}")
        if self.kwargs and isinstance(error, ValueError | TypeError | AssertionError):
            return InputError(f"{env} refuses {self._shown()}:\n{users_traceback(error)}")
        return ArenaError(f"{env} raised while it was set up:\n{users_traceback(error)}")

    def _shown(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.kwargs.items())
