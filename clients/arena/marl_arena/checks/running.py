"""Which checks an env, an agent, or both are put through."""

from collections.abc import Iterator, Mapping
from typing import Any

from marl.errors import InputError
from marl_arena import hosting, notation
from marl_arena.checks.client import check_client
from marl_arena.checks.env import check_env
from marl_arena.checks.findings import Finding, skipped
from marl_arena.checks.games import check_games
from marl_server.envs.copies import Recipe

_NEEDED_FOR_GAMES = ("builds", "steps", "endings")


def check(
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
    name = None if agent is None else notation.parse(agent)
    if name and name.kind == "human":
        raise InputError("only a program can be checked, and `human` is a person")
    if env is None:
        if name is None:
            raise InputError("say what to check: an ENV, an --agent, or both")
        if kw or only:
            raise InputError(f"{'--kw' if kw else '--only'} needs an ENV")
        yield from check_client(name, timeout)
        return
    recipe = Recipe(env, kw, hosting.own_env(env, None), fast=False)
    description, findings = check_env(recipe, max_steps, timeout)
    yield from findings
    if name is None:
        return
    if broken := [f.rule for f in findings if f.status == "fail" and f.rule in _NEEDED_FOR_GAMES]:
        yield skipped("games", broken[0])
    elif description:
        yield from check_games(
            env, kw, description, name, only=only, move_time=move_time, trust=trust
        )
