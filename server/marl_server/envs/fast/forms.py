"""Which envs have a fast form, and the versions and arguments that it was tested against."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marl_server.envs.builder import EnvBuilder
from marl_server.envs.fast import boards, cartpole
from marl_server.envs.fast.mpe import Reference, SpeakerListener, Spread, Tag
from marl_server.envs.fast.rules import Rules

_TESTED_VERSIONS = {"gymnasium": {"1.4.0"}, "pettingzoo": {"1.28.0"}, "mpe2": {"1.2.0"}}


@dataclass(frozen=True)
class Between:
    """Numbers from `low` to `high`, inclusive. Only ints, unless the bounds are floats."""

    low: float
    high: float

    def __contains__(self, value: Any) -> bool:
        return type(value) in (int, type(self.low)) and bool(self.low <= value <= self.high)


class OneOf:
    """Exactly these values and types, although Python takes 1 for True."""

    def __init__(self, *values: object) -> None:
        self.values = values

    def __contains__(self, value: object) -> bool:
        return any(type(value) is type(known) and value == known for known in self.values)


@dataclass(frozen=True)
class Form:
    """A fast implementation, with the upstream versions and arguments that it reproduces."""

    make: Callable[..., Rules]
    arguments: Mapping[str, Between | OneOf]
    """What `make` takes."""
    inert: Mapping[str, Between | OneOf]
    """Arguments that, with these values, change no row."""


_FLAG = OneOf(False, True)
_RATIO = Between(0.0, 1.0)
_PARTICLES: dict[str, Between | OneOf] = {
    "max_cycles": Between(1, 2**31 - 1),
    "continuous_actions": _FLAG,
}
_DRAWING = {"render_mode": OneOf(None, "rgb_array")}
_PARTICLES_INERT = _DRAWING | {"dynamic_rescaling": _FLAG, "benchmark_data": OneOf(False)}
_NO_VARIANT = {
    "curriculum": OneOf(False),
    "num_agent_neighbors": OneOf(None),
    "num_landmark_neighbors": OneOf(None),
    "radius": OneOf(None),
    "knn_mode": OneOf("compact"),
}

FORMS = {
    "CartPole-v1": Form(cartpole.CartPole, {"max_episode_steps": Between(1, 2**31 - 1)}, _DRAWING),
    "classic/connect_four-v3": Form(boards.connect_four, {}, _DRAWING),
    "classic/tictactoe-v3": Form(boards.tictactoe, {}, _DRAWING),
    "mpe/simple_reference-v3": Form(
        Reference, _PARTICLES | {"local_ratio": _RATIO}, _PARTICLES_INERT
    ),
    "mpe/simple_speaker_listener-v4": Form(SpeakerListener, _PARTICLES, _PARTICLES_INERT),
    "mpe/simple_spread-v4": Form(
        Spread,
        _PARTICLES | {"N": Between(1, 12), "local_ratio": _RATIO, "terminate_on_success": _FLAG},
        _PARTICLES_INERT | _NO_VARIANT,
    ),
    "mpe/simple_tag-v4": Form(
        Tag,
        _PARTICLES
        | {
            "num_good": Between(1, 4),
            "num_adversaries": Between(1, 8),
            "num_obstacles": Between(0, 4),
            "terminate_on_success": _FLAG,
        },
        _PARTICLES_INERT | _NO_VARIANT,
    ),
}


def fast_rules(builder: EnvBuilder) -> Rules | None:
    """The env's fast form, if it was tested with these arguments. See also `untested_versions`."""
    form = FORMS.get(builder.entry.id)
    if form is None or not builder.entry.upstream:
        return None
    domains = {**form.arguments, **form.inert}
    given = builder.kwargs
    if not all(name in domains and value in domains[name] for name, value in given.items()):
        return None
    return form.make(**{name: given[name] for name in given.keys() & form.arguments.keys()})


def untested_versions() -> str:
    """The installed versions that the fast forms were not tested against, or ""."""
    installed = {name: importlib.import_module(name).__version__ for name in _TESTED_VERSIONS}
    return " and ".join(
        f"{name} {version}"
        for name, version in installed.items()
        if version not in _TESTED_VERSIONS[name]
    )
