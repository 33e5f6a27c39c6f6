"""What a check finds, in the shape of `marl check --json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from marl_arena.launch.process import last_lines

_LOG_LINES, _LOG_BYTES = 30, 8_000


@dataclass(frozen=True)
class Finding:
    rule: str
    status: Literal["pass", "fail", "note", "skip"]
    detail: str
    """What the rule asks for, how it was broken, or why it was skipped."""
    log: str = ""
    """After a failure: the end of what the agent printed."""


def skipped(rule: str, needed: str) -> Finding:
    return Finding(rule, "skip", f"needs the rule {needed!r}")


def tail(log: Path) -> str:
    return "\n".join(last_lines(log, _LOG_LINES, within_bytes=_LOG_BYTES))
