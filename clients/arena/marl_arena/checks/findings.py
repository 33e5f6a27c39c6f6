"""What a check finds, in the shape of `marl check --json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_LINES:])
