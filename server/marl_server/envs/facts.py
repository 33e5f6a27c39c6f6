"""What upstream envs do not say about themselves, such as their sides, read from facts.toml."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, Literal

_KNOWN = tomllib.loads(files("marl_server.envs").joinpath("facts.toml").read_text("utf-8"))

LEFT_OUT = frozenset(_KNOWN["left_out"])


@dataclass(frozen=True)
class EnvFacts:
    """One env's entry. The defaults are assumed of an env that has none."""

    sides: Literal["together", "apart"] | list[list[str]] | None = None
    """All seats on one side, each on its own, or each side's globs. A glob may match no seat."""
    hides_information: bool = True
    """If so, a person is not shown its picture, and a block's games do not share a seed."""
    separate_roles: bool = False
    """Its seats look alike but are not interchangeable, so each is a role of its own."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments without which it does not work."""
    advisory_mask: bool = False
    """Its mask marks the actions that do something. The others are legal too."""
    rebuild: bool = False
    """A used instance plays a seed differently from a new one, so each episode gets a new one."""


@dataclass(frozen=True)
class Package:
    """A package that registers Gymnasium envs when it is imported."""

    module: str
    prefix: str
    install: str

    @property
    def installed(self) -> bool:
        return find_spec(self.module) is not None


PACKAGES = tuple(Package(**package) for package in _KNOWN["packages"])
_GLOBS = [key for key in _KNOWN["envs"] if "*" in key]


def facts_of(id: str) -> EnvFacts:
    name = unversioned(id)
    key = next((glob for glob in _GLOBS if fnmatchcase(name, glob)), name)
    return EnvFacts(**_KNOWN["envs"].get(key, {}))


def unversioned(id: str) -> str:
    return re.sub(r"[-_]v\d+$", "", id)


def modules_of(entry_point: str) -> list[str]:
    """The optional libraries that a registry's entry point imports."""
    needs = (need for need in _KNOWN["needs"] if entry_point.startswith(need["source"]))
    return [module for need in needs for module in need["modules"]]


def needs_of(entry_point: object) -> str:
    """What must be installed before a registry's entry point works, or "". Imports nothing."""
    for need in _KNOWN["needs"]:
        if str(entry_point).startswith(need["source"]) and not all(map(find_spec, need["modules"])):
            return str(need["install"])
    return ""
