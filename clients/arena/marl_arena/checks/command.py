"""`marl check`: chooses the checks. A bot with an env plays a short tournament against random."""

import csv
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from marl.agent import RandomAgent
from marl.description import EnvDescription
from marl.errors import InputError
from marl_arena.agents import names
from marl_arena.agents.names import AgentName
from marl_arena.checks.client import check_client
from marl_arena.checks.env import check_env
from marl_arena.checks.findings import Finding, skipped, tail
from marl_arena.launch.process import log_of
from marl_arena.launch.server import ServerOptions
from marl_arena.tournaments.command import tournament
from marl_server.envs.interface import EnvConfig

_NEEDED_FOR_GAMES = ("builds", "steps", "endings")
_NAME = "agent"
_RULES = {
    "runs": (("crashed", "absent"), "it starts, and stays for every game"),
    "legal": (("illegal",), "all its moves are legal"),
    "clock": (("late",), "all its moves are in time"),
}


def run_checks(
    env: str | None,
    agent: str | None,
    *,
    kw: Mapping[str, Any],
    only: str | None,
    move_time: float,
    max_steps: int,
    timeout: float,
    trust: bool,
) -> Iterator[Finding]:
    """The keywords are the flags of `marl check`."""
    name = None if agent is None else names.parse(agent)
    if name and name.kind == "human":
        raise InputError("only a program can be checked, and `human` is a person")
    if env is None:
        if name is None:
            raise InputError("say what to check: an ENV, an --agent, or both")
        if kw or only:
            raise InputError(f"{'--kw' if kw else '--only'} needs an ENV")
        yield from check_client(name, timeout)
        return
    config = EnvConfig(env, kw, ServerOptions().factories(env), fast=False, diagnoses=True)
    description, findings = check_env(config, max_steps, timeout)
    yield from findings
    if name is None:
        return
    if broken := [f.rule for f in findings if f.status == "fail" and f.rule in _NEEDED_FOR_GAMES]:
        yield skipped("games", broken[0])
    elif description:
        yield from check_games(
            env, kw, description, name, only=only, move_time=move_time, trust=trust
        )


def check_games(
    env: str,
    kw: Mapping[str, Any],
    description: EnvDescription,
    agent: AgentName,
    *,
    only: str | None,
    move_time: float,
    trust: bool,
) -> Iterator[Finding]:
    guess = "roles" if only else "coop"  # Which tries every seat in the fewest games.
    with tempfile.TemporaryDirectory(prefix="marl-") as folder:
        try:
            result = tournament(
                env,
                {_NAME: agent.text, "random": RandomAgent},
                kw=kw,
                blocks=2 if len(description.seats) <= 2 else 1,
                format=None if description.sides_known else guess,
                only={_NAME: only} if only else None,
                move_time=move_time,
                seed=0,
                out=folder,
                trust=trust,
                progress=False,
            )
        except InputError as error:
            raise type(error)(str(error).replace(f"--only {_NAME}=", "--only ")) from None
        with Path(folder, "games.csv").open(encoding="utf-8", newline="") as file:
            games = list(csv.DictReader(file))
        log = tail(log_of(Path(folder, "logs"), _NAME))

    forfeits = [
        (game[f"{seat}.fault"], f"as {seat}: {game[f'{seat}.detail']}")
        for game in games
        for seat in description.seats
        if game[f"{seat}.entrant"] == _NAME
    ]
    ran = True
    for rule, (faults, promise) in _RULES.items():
        if broken := [detail for fault, detail in forfeits if fault in faults]:
            ran &= rule != "runs"
            yield Finding(rule, "fail", broken[0], log)
        else:
            yield Finding(rule, "pass", promise) if ran else skipped(rule, "runs")
    if result.voided:
        yield Finding("games", "fail", result.warnings[-1])
    else:
        yield Finding("games", "pass", f"the env spoilt none of {result.games} games")
