"""The libraries whose envs are named LIBRARY/NAME. Each has an extra, and a module beside this.

That module has `names()`, and a class that takes one of them. Only a worker or a simulator
imports it.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from marl.description import Api
from marl.errors import InputError, NotFoundError, suggestion


@dataclass(frozen=True)
class Family:
    name: str
    library: str
    """The module that its extra installs."""
    env_class: str

    @property
    def installed(self) -> bool:
        return find_spec(self.library) is not None

    @property
    def own_python(self) -> Path | None:
        """If it is not installed here, that of its own environment, as `.venv-NAME` to `.venv`."""
        python = Path(f"{sys.prefix}-{self.name}", "bin", "python")
        return python if python.exists() and not self.installed else None

    @property
    def needs(self) -> str:
        """What must be installed before its envs can be hosted, or ""."""
        return "" if self.installed or self.own_python else f"the {self.name} extra"

    def ids(self) -> dict[str, Api]:
        return {f"{self.name}/{name}": api for name, api in self._module().names().items()}

    def factory(self, id: str) -> Callable[..., Any]:
        if not self.installed:
            raise InputError(
                f"env {id!r} needs the {self.name} extra. Install that where the server runs."
            )
        if id not in (known := self.ids()):
            advice = suggestion(id, known) or f" `marl envs '{self.name}/*'` lists them."
            raise NotFoundError(f"no env {id!r}.{advice}")
        return partial(getattr(self._module(), self.env_class), id.partition("/")[2])

    def _module(self) -> Any:
        return importlib.import_module(f"marl.envs.{self.name}")


FAMILIES = (
    Family("envpool", "envpool", "PoolEnv"),
    Family("jaxmarl", "jaxmarl", "JaxEnv"),
    Family("magent2", "magent2", "MAgentEnv"),
    Family("openspiel", "pyspiel", "SpielEnv"),
    Family("vmas", "vmas", "VmasEnv"),
)


def family_of(id: str) -> Family | None:
    return next((family for family in FAMILIES if id.startswith(f"{family.name}/")), None)
