"""Parses a tournament's entrants, and checks them against the env."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from marl.agent import Agent, Setup
from marl.description import EnvDescription
from marl.errors import InputError, NotFoundError
from marl.v1 import tournament_pb2 as pb
from marl_arena.agents import lineup, names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.agents.names import AgentName
from marl_arena.runs.run import Run
from marl_arena.tournaments.folder import SUBMISSIONS
from marl_client.agents import as_builder
from marl_client.names import parse_bot
from marl_server.tournaments.formats import TournamentFormat
from marl_server.tournaments.plan import check_name

EntrantArgument: TypeAlias = str | os.PathLike[str] | Callable[..., Any]
"""An agent in the usual notation; or a function or `marl.Agent` class, to run on a thread."""
Program: TypeAlias = AgentSpec | Callable[[Setup], Agent]
"""What is started for an entrant: a process, or a function on a thread."""
IN_PYTHON = "a function or class of the host's"


@dataclass(frozen=True)
class EntrantSpec:
    name: str
    agent: AgentName | Callable[[Setup], Agent]
    only: Sequence[str] = ()
    sha256: str = ""
    """Only for one that was handed in, and plays from its copy in the tournament's folder."""

    def message(self) -> pb.Entrant:
        text = self.agent.text if isinstance(self.agent, AgentName) else IN_PYTHON
        if self.sha256:  # Relative, so that the folder can be moved.
            text = f"{SUBMISSIONS}/{self.sha256}"
        invited = isinstance(self.agent, AgentName) and self.agent.joins_by_itself
        return pb.Entrant(name=self.name, agent=text, only=self.only, supervised=not invited)


def parse_entrants(
    given: Mapping[str, EntrantArgument], only: Mapping[str, str]
) -> list[EntrantSpec]:
    """RUN@all becomes an entrant for each checkpoint, named NAME@STEP."""
    entrants = []
    for name, agent in given.items():
        check_name(name)
        sides = [only[name]] if name in only else []
        if callable(agent):
            entrants.append(EntrantSpec(name, as_builder(agent), sides))
        elif not isinstance(agent, str | os.PathLike):
            raise InputError(f"entrant {name!r}: give a name, a function or a class, not {agent!r}")
        elif (text := os.fspath(agent)).endswith("@all") and Run.is_named_by(text):
            run = Run.named_by(text)
            Run.checkpoint_named_by(str(run.path))  # Refuses a run that has none.
            entrants += [
                EntrantSpec(f"{name}@{step}", names.frozen(run.checkpoint(step)), sides)
                for step in run.steps()
            ]
        else:
            entrants.append(EntrantSpec(name, _named(name, text), sides))
    return entrants


def handed_in(name: str, sha256: str, folder: Path, only: Sequence[str]) -> EntrantSpec:
    """It is a program, even if it also has the files of a run."""
    copy = folder / SUBMISSIONS / sha256
    if not (copy.is_dir() and (agent := parse_bot(str(copy)))):
        raise NotFoundError(f"entrant {name!r}: its copy {copy} is missing, or may not run there")
    return EntrantSpec(name, agent, only, sha256)


def stored(entrant: pb.Entrant, folder: Path) -> EntrantSpec:
    if entrant.agent.startswith(f"{SUBMISSIONS}/"):
        return handed_in(entrant.name, Path(entrant.agent).name, folder, list(entrant.only))
    if entrant.agent == IN_PYTHON:
        raise InputError(
            f"{entrant.name!r} was {IN_PYTHON}. Resume from Python, and give it again."
        )
    return EntrantSpec(entrant.name, _named(entrant.name, entrant.agent), list(entrant.only))


def programs(
    entrants: Iterable[EntrantSpec], env: EnvDescription, format: str, trust: bool, device: str
) -> dict[str, Program]:
    """What to start for each local entrant. Raises if an entrant does not fit its seats."""
    rules, found = TournamentFormat.of(env, format), dict[str, Program]()
    for entrant in entrants:
        name, agent = entrant.name, entrant.agent
        seats = [seat for side in rules.entered(entrant.only) for seat in side]
        if not isinstance(agent, AgentName):
            found[name] = agent
            continue
        specs = [AgentSpec((seat,), agent) for seat in seats]
        try:
            lineup.prepare(specs, env.seats, {}, trust)
        except InputError as error:
            hint = f" To enter one side, add --only {name}=SEAT."
            remedy = hint if rules.format == "roles" and not entrant.only else ""
            raise InputError(f"entrant {name!r}: {str(error).rstrip('.')}.{remedy}") from None
        if not agent.joins_by_itself:
            found[name] = replace(specs[0], device=device)
    return found


def _named(name: str, text: str) -> AgentName:
    try:
        agent = names.parse(text)
    except InputError as error:
        raise type(error)(f"entrant {name!r}: {error}") from None
    if agent.kind == "learner":
        raise InputError(f"entrant {name!r}: a new {text} has learnt nothing. Enter a run instead.")
    return agent
