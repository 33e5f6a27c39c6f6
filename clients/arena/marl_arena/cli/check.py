"""`marl check`."""

import os
import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from marl_arena.cli import options, output

if TYPE_CHECKING:
    from marl_arena.checks.findings import Finding

_RULE_WIDTH = 12


def check(
    env: Annotated[str | None, Argument(metavar="[ENV]", help="An id, or FILE.py:FACTORY.")] = None,
    agent: Annotated[
        str | None,
        Option("--agent", metavar="AGENT", help="Alone: a client for any env. With ENV: a bot."),
    ] = None,
    kw: options.Kw = None,
    only: Annotated[
        str | None, Option(metavar="GLOB", help="The bot plays only the side with these seats.")
    ] = None,
    move_time: Annotated[float, Option(metavar="S", min=0, help="For the bot's move.")] = 10.0,
    max_steps: Annotated[
        int, Option(metavar="N", min=1, help="A longer episode counts as endless.")
    ] = 10_000,
    timeout: Annotated[
        float, Option(metavar="S", min=0.001, help="For a client's answer, or an env's step.")
    ] = 20.0,
    trust: options.Trust = False,
    json: options.Json = False,
) -> None:
    """Find out whether an env, a client, or a bot on an env keeps the rules."""
    from marl.errors import ArenaError
    from marl_arena.checks.command import run_checks

    os.environ.pop("MARL_SERVER", None)  # A check always runs here.
    findings = []
    for finding in run_checks(
        env,
        agent,
        kw=options.values("--kw", kw),
        only=only,
        move_time=move_time,
        max_steps=max_steps,
        timeout=timeout,
        trust=trust,
    ):
        findings.append(finding)
        if not json:
            _show(finding)
    failures = [finding for finding in findings if finding.status == "fail"]
    if json:
        output.as_json({"passed": not failures, "rules": findings})
    elif logged := next((failure for failure in failures if failure.log), None):
        print(f"\nthe agent's log when {logged.rule!r} failed:\n{logged.log}")
    if failures:
        raise ArenaError(f"the check failed: {', '.join(failure.rule for failure in failures)}")


def _show(finding: "Finding") -> None:
    status = finding.status.upper() if finding.status == "fail" else finding.status
    first, *rest = finding.detail.split("\n", 1)
    print(f"{status}  {finding.rule:{_RULE_WIDTH}}  {first}", flush=True)
    for lines in rest:
        print(textwrap.indent(lines, " " * (_RULE_WIDTH + 8)))
