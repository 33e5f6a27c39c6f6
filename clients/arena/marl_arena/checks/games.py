"""`marl check ENV --agent`: a short tournament against the random agent."""

import csv
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from marl.agent import RandomAgent
from marl.description import EnvDescription
from marl.errors import InputError
from marl_arena.checks.findings import Finding, skipped, tail
from marl_arena.notation import AgentName
from marl_arena.processes import log_of
from marl_arena.tournaments.running import tournament

_NAME = "agent"
_RULES = {
    "runs": (("crashed", "absent"), "it starts, and stays for every game"),
    "legal": (("illegal",), "all its moves are legal"),
    "clock": (("late",), "all its moves are in time"),
}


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
