"""The names of the agents that need only the client: `random`, a file, a folder or a program."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from marl.system import references
from marl.system.processes import split_command


@dataclass(frozen=True)
class AgentName:
    kind: Literal["random", "learner", "run", "code", "command", "remote", "human"]
    text: str
    """A spelling that names the same agent from any folder."""
    target: str = ""
    """For code, a reference that `marl.system.references` loads; for a command, its line."""
    folder: str | None = None
    """Where it runs, if that is not here."""

    @property
    def joins_by_itself(self) -> bool:
        """Whether the user is given its ticket, and no process is started for it."""
        return self.kind in ("remote", "human")


def parse_bot(text: str) -> AgentName | None:
    """None if the text names no bot. Raises InputError if it names a missing file or program."""
    if text == "random":
        return AgentName("random", text)
    if text.startswith("cmd:"):
        split_command(text)
        return AgentName("command", text, text.removeprefix("cmd:"))
    if text and (folder := Path(text).expanduser().absolute()).is_dir():
        return _folder(folder)
    if text.endswith(".py") or ":" in os.path.splitdrive(text)[1]:
        reference = references.absolute(f"{text}:act" if text.endswith(".py") else text)
        source = reference.rpartition(":")[0]
        home = str(Path(source).parent) if source.endswith(".py") else None
        return AgentName("code", reference, reference, home)
    return None


def _folder(folder: Path) -> AgentName | None:
    if (bot := folder / "bot.py").is_file():
        return AgentName("code", str(folder), f"{bot}:act", str(folder))
    if program := shutil.which(str(folder / "run")):
        return AgentName("command", str(folder), shlex.quote(program), str(folder))
    return None
