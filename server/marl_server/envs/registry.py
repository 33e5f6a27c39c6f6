"""The ids that clients may name: PettingZoo's, Gymnasium's, other libraries' and the operator's."""

import difflib
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import pettingzoo

from marl.description import Api
from marl.envs.families import FAMILIES, family_of
from marl.errors import ArenaError, InputError, NotFoundError, suggestion
from marl.system import references
from marl_server.envs.facts import (
    LEFT_OUT,
    PACKAGES,
    EnvFacts,
    Package,
    facts_of,
    needs_of,
    unversioned,
)
from marl_server.envs.interface import Factories

_PETTINGZOO: dict[Api, Mapping[str, Any]] = {
    "aec": pettingzoo.aec_registry,
    "parallel": pettingzoo.parallel_registry,  # Last, so that it wins where an env has both.
}


@dataclass(frozen=True)
class EnvEntry:
    id: str
    make: Callable[..., Any]
    api: Api | None = None
    """None for the operator's own env, whose kind shows only once it is built."""
    needs: str = ""
    facts: EnvFacts = field(default_factory=EnvFacts)

    @property
    def upstream(self) -> bool:
        return self.api is not None


@cache
def upstream_entries() -> dict[str, EnvEntry]:
    """Cached, so that ids which an env registers when it is built never appear here."""
    import mpe2  # noqa: F401  (It registers mpe/. It also imports pygame, as the server must not.)

    entries = {}
    for id, spec in gymnasium.registry.items():
        # Gymnasium keeps its retired ids, with a function that raises as their entry point.
        retired = getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"
        if id not in LEFT_OUT and not retired:
            entries[id] = _gymnasium_entry(id)
    for api, registry in _PETTINGZOO.items():
        entries |= {id: _pettingzoo_entry(api, id) for id in registry}
    return entries


@cache
def package_entries(package: Package) -> dict[str, EnvEntry]:
    """Loaded on demand, since importing a package would slow the start of every worker."""
    upstream_entries()  # Before the import adds to the registry.
    if not package.installed:
        return {}
    importlib.import_module(package.module)
    return {
        id: _gymnasium_entry(id)
        for id, spec in gymnasium.registry.items()
        if str(spec.entry_point).startswith(f"{package.module}.")
    }


def all_entries() -> dict[str, EnvEntry]:
    added = {id: entry for package in PACKAGES for id, entry in package_entries(package).items()}
    return added | upstream_entries()


def family_ids() -> Iterator[tuple[str, Api, str]]:
    """Each with its api and needs. A library that is missing has one id, LIBRARY/*."""
    for family in FAMILIES:
        try:
            yield from ((id, api, family.needs) for id, api in family.ids().items())
        except ImportError:
            yield f"{family.name}/*", "parallel", family.needs


def _gymnasium_entry(id: str) -> EnvEntry:
    make = partial(gymnasium.make, id, disable_env_checker=True)
    return EnvEntry(
        id, make, "gymnasium", needs_of(gymnasium.registry[id].entry_point), facts_of(id)
    )


def _pettingzoo_entry(api: Api, id: str) -> EnvEntry:
    source = _PETTINGZOO[api][id].entry_point
    make = partial(pettingzoo.make, api, id)
    if str(source).startswith("pettingzoo.atari.") and (ale := find_spec("ale_py")):
        # PettingZoo has no ROMs. Bound here, their path is in no description and no record.
        make = partial(make, auto_rom_install_path=str(Path(str(ale.origin)).parent))
    return EnvEntry(id, make, api, needs_of(source), facts_of(id))


def find(id: str, factories: Factories) -> EnvEntry:
    """The entry of exactly this id. Gymnasium would import a module that a looser one names."""
    if callable(factory := factories.get(id)):
        return EnvEntry(id, factory)
    entries = upstream_entries()
    _go_headless()
    if factory:
        return EnvEntry(id, _load_factory(id, factory))
    if family := family_of(id):
        return EnvEntry(id, family.factory(id), family.ids()[id])
    entry = entries.get(id) or _find_in_packages(id)
    if entry is None:
        raise NotFoundError(f"no env {id!r}.{_advice(id, [*all_entries(), *factories])}")
    if entry.needs:
        raise _missing(id, entry.needs)
    return entry


def in_form(entry: EnvEntry, api: Api) -> EnvEntry:
    """The entry for PettingZoo's other form of the same env, if it has registered one."""
    registered = entry.api in _PETTINGZOO and entry.id in _PETTINGZOO.get(api, {})
    return _pettingzoo_entry(api, entry.id) if registered else entry


def _find_in_packages(id: str) -> EnvEntry | None:
    for package in sorted(PACKAGES, key=lambda package: not id.startswith(package.prefix)):
        if id.startswith(package.prefix) and not package.installed:
            raise _missing(id, package.install)
        if entry := package_entries(package).get(id):
            return entry
    return None


def _missing(id: str, needs: str) -> InputError:
    return InputError(f"env {id!r} needs {needs}. Install that where the server runs.")


def _load_factory(id: str, reference: str) -> Callable[..., Any]:
    try:
        factory = references.load(reference)
    except ArenaError:
        raise
    except Exception as error:
        trace = references.users_traceback(error)
        raise ArenaError(f"env {id!r} raised while it was imported:\n{trace}") from None
    if not callable(factory):
        raise InputError(
            f"env {id!r}: {reference} is a {type(factory).__name__}. "
            "Name a function or a class that returns a new env."
        )
    return factory  # type: ignore[no-any-return]


def _advice(id: str, known: list[str]) -> str:
    if ":" in id:
        return " A server loads only the envs that it was given with --env NAME=MODULE:FACTORY."
    # A name is matched without its namespace and version, which are often left out or stale. Of
    # namesakes the last wins: the newest, in the namespace that was asked for if it has one.
    namespace = id.rpartition("/")[0]
    ranked = sorted(known, key=lambda other: (other.rpartition("/")[0] == namespace, other))
    by_name = {_bare_name(other): other for other in ranked}
    near = difflib.get_close_matches(_bare_name(id), by_name, n=1, cutoff=0.7)
    if near:
        return f" Did you mean {by_name[near[0]]!r}?"
    return suggestion(id, known) or " `marl envs` lists them."


def _bare_name(id: str) -> str:
    return unversioned(id.rpartition("/")[2]).lower()


def _go_headless() -> None:
    """Keep envs away from the screen, the speakers, this process's signals and its log."""
    os.environ.update(
        SDL_VIDEODRIVER="dummy",
        SDL_AUDIODRIVER="dummy",
        SDL_NO_SIGNAL_HANDLERS="1",  # Or SDL turns SIGTERM into an event that nobody reads.
        PYGAME_HIDE_SUPPORT_PROMPT="1",
    )
    warnings.filterwarnings("ignore", module=r"(gymnasium|mpe2|pettingzoo|pygame|rlcard|shimmy)\b")
