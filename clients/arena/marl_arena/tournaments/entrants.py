"""From the entrants that a user names to those that can be started."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from marl.agent import Agent, Setup
from marl.description import EnvDescription
from marl.errors import InputError, NotFoundError, suggestion
from marl.v1 import tournament_pb2 as pb
from marl_arena import lineup, notation
from marl_arena.lineup import Entry
from marl_arena.notation import AgentName
from marl_arena.runs.run import Run
from marl_client.agents import as_builder
from marl_server.tournaments.formats import Arrangement
from marl_server.tournaments.registry import check_name

Given: TypeAlias = str | os.PathLike[str] | Callable[..., Any]
"""An agent in the usual notation; or a function or `marl.Agent` class, to run on a thread."""
IN_PYTHON = "a function or class of the host's"


@dataclass(frozen=True)
class Entrant:
    name: str
    agent: AgentName | Callable[[Setup], Agent]
    only: Sequence[str] = ()

    def message(self) -> pb.Entrant:
        text = self.agent.text if isinstance(self.agent, AgentName) else IN_PYTHON
        invited = isinstance(self.agent, AgentName) and self.agent.is_invited
        return pb.Entrant(name=self.name, agent=text, only=self.only, supervised=not invited)


def parse(given: Mapping[str, Given], only: Mapping[str, str]) -> list[Entrant]:
    """RUN@all becomes an entrant for each checkpoint, named NAME@STEP."""
    for name in only:
        if name not in given:
            raise NotFoundError(f"--only names no entrant {name!r}.{suggestion(name, given)}")
    entrants = []
    for name, agent in given.items():
        check_name(name)
        sides = [only[name]] if name in only else []
        if callable(agent):
            entrants.append(Entrant(name, as_builder(agent), sides))
        elif not isinstance(agent, str | os.PathLike):
            raise InputError(f"entrant {name!r}: give a name, a function or a class, not {agent!r}")
        elif (text := os.fspath(agent)).endswith("@all") and Run.is_named_by(text):
            run = Run.named_by(text)
            Run.checkpoint_named_by(str(run.path))  # Refuses a run that has none.
            entrants += [
                Entrant(f"{name}@{step}", notation.frozen(run.checkpoint(step)), sides)
                for step in run.steps()
            ]
        else:
            entrants.append(Entrant(name, _named(name, text), sides))
    return entrants


def stored(entrant: pb.Entrant) -> Entrant:
    if entrant.agent == IN_PYTHON:
        raise InputError(
            f"{entrant.name!r} was {IN_PYTHON}. Resume from Python, and give it again."
        )
    return Entrant(entrant.name, _named(entrant.name, entrant.agent), list(entrant.only))


def vet(
    entrant: Entrant, env: EnvDescription, arrangement: Arrangement, trust: bool
) -> Entry | None:
    """What to start it from, unless it runs on a thread. Refuses a run that misfits a seat."""
    seats = [seat for side in arrangement.entered(entrant.only) for seat in side]
    if not isinstance(entrant.agent, AgentName):
        return None
    entries = [Entry((seat,), entrant.agent) for seat in seats]
    try:
        lineup.prepare(entries, env.seats, {}, trust)
    except InputError as error:
        hint = f" To enter one side, add --only {entrant.name}=SEAT."
        remedy = hint if arrangement.format == "roles" and not entrant.only else ""
        raise InputError(f"entrant {entrant.name!r}: {str(error).rstrip('.')}.{remedy}") from None
    return entries[0]


def _named(name: str, text: str) -> AgentName:
    try:
        agent = notation.parse(text)
    except InputError as error:
        raise type(error)(f"entrant {name!r}: {error}") from None
    if agent.kind == "learner":
        raise InputError(f"entrant {name!r}: a new {text} has learnt nothing. Enter a run instead.")
    return agent
