"""Playing a record's episode again, on a private env."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from marl import spaces
from marl.description import Api, EnvDescription
from marl.errors import InputError
from marl.spaces import Space

VERSION = 1


@dataclass(frozen=True)
class Record:
    """One line of `--record`."""

    env: str
    kwargs: dict[str, Any]
    api: Api
    episode: int
    seed: int
    actions: list[dict[str, Any]]
    returns: dict[str, float]

    @classmethod
    def parse(cls, line: str | bytes, where: str) -> Self:
        try:
            fields = json.loads(line)
            if (found := fields["version"]) != VERSION:
                raise InputError(f"{where} has format {found!r}, and this version reads {VERSION}")
            if fields["api"] not in _STEPS:
                raise ValueError(f"its api is {fields['api']!r}")
            return cls(
                env=str(fields["env"]),
                kwargs=dict(fields["kwargs"]),
                api=fields["api"],
                episode=int(fields["episode"]),
                seed=int(fields["seed"]),
                actions=list(map(dict, fields["actions"])),
                returns={seat: float(total) for seat, total in dict(fields["returns"]).items()},
            )
        except KeyError as error:
            raise InputError(f"{where} is not a record: it lacks {error}") from None
        except (TypeError, ValueError) as error:
            raise InputError(f"{where} is not a record: {error}") from None


def replay(record: Record, description: EnvDescription, env: Any) -> Iterator[dict[str, float]]:
    """Pauses after the reset and after each step, with each seat's return so far."""
    returns = dict.fromkeys(description.seats, 0.0)
    env.reset(seed=record.seed)
    yield returns
    for number, step in enumerate(record.actions):
        try:
            actions = {
                seat: _typed(description.seats[seat].action_space, action)
                for seat, action in step.items()
            }
            rewards = _STEPS[record.api](env, description, actions)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"step {number} of the record does not fit its env: {cause}") from None
        for agent, reward in rewards.items():
            returns[str(agent)] += np.asarray(reward).item()
        yield returns


def _typed(space: Space, action: Any) -> Any:
    """An action from JSON, as the env first received it."""
    parts = zip(spaces.leaves(space), spaces.flatten(space, action), strict=True)
    batch = spaces.nest(space, [np.array([part], leaf.dtype) for leaf, part in parts])
    return spaces.unstack(space, batch)[0]


def _step_parallel(env: Any, _: EnvDescription, actions: Mapping[str, Any]) -> Any:
    agents = {str(agent): agent for agent in env.possible_agents}
    return env.step({agents[seat]: action for seat, action in actions.items()})[1]


def _step_aec(env: Any, _: EnvDescription, actions: Mapping[str, Any]) -> Any:
    while env.terminations[env.agent_selection] or env.truncations[env.agent_selection]:
        env.step(None)  # A record leaves the dead steps out.
    env.step(actions[str(env.agent_selection)])
    return env.rewards


def _step_gymnasium(env: Any, description: EnvDescription, actions: Mapping[str, Any]) -> Any:
    seats = description.seats
    if env.action_space == seats["agent_0"].action_space:
        return {"agent_0": env.step(actions["agent_0"])[1]}
    return dict(zip(seats, env.step(tuple(actions[seat] for seat in seats))[1], strict=True))


_STEPS = {"parallel": _step_parallel, "aec": _step_aec, "gymnasium": _step_gymnasium}
