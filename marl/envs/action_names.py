"""The names that an env gives its actions, in `metadata["action_names"]`."""

from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Discrete

from marl.description import Names
from marl.errors import InputError, suggestion
from marl.spaces import Space, brief

_WHERE = 'metadata["action_names"]'


def action_names(metadata: Mapping[str, Any], spaces: Mapping[str, Space]) -> dict[str, Names]:
    """The names of each seat that has some. `spaces` is every seat's action space."""
    declared = metadata.get("action_names")
    if declared is None:
        return {}
    by_agent = declared if isinstance(declared, Mapping) else dict.fromkeys(spaces, declared)
    for seat in map(str, by_agent):
        if seat not in spaces:
            near = suggestion(seat, list(spaces))
            raise InputError(f"{_WHERE} has the key {seat!r}, which is no agent.{near}")
    return {str(a): _checked(names, str(a), spaces[str(a)]) for a, names in by_agent.items()}


def _checked(names: Any, seat: str, space: Space) -> Names:
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(
            f'{_WHERE} must be a list of strings, such as ["left", "right"], '
            "or a dict of such lists by agent"
        )
    if not isinstance(space, Discrete):
        raise InputError(f"{_WHERE} is for Discrete actions, and {seat} has {brief(space)}")
    if len(names) != space.n:
        raise InputError(f"{_WHERE} names {len(names)} actions, and {seat} has {space.n}")
    seen = set[str]()
    for name in names:
        if not (name.strip() and name.isprintable()):
            raise InputError(f"{_WHERE} has the name {name!r}, which is blank or not printable")
        if name in seen:
            raise InputError(f"{_WHERE} gives two of {seat}'s actions the name {name!r}")
        seen.add(name)
    return tuple(map(str, names))
