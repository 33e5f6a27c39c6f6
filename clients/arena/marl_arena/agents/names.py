"""Parses the notation that names an agent in every command."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

from marl.errors import InputError, NotFoundError, suggestion
from marl.learners import ALGORITHMS
from marl.system import references
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run

_WORDS: Final = ("random", "remote", "human")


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


def parse(agent: str | os.PathLike[str]) -> AgentName:
    """Raises InputError if the text names nothing, or a file or folder that is missing."""
    text = os.fspath(agent)
    for word in _WORDS:
        if text == word:
            return AgentName(word, text)
    if text in ALGORITHMS:
        return AgentName("learner", text)
    if text.startswith("cmd:"):
        return _command(text)
    if Run.is_named_by(text):
        return frozen(Run.checkpoint_named_by(text))
    if text and (folder := Path(text).expanduser().absolute()).is_dir():
        return _folder(folder)
    if text.endswith(".py") or ":" in text:
        reference = references.absolute(f"{text}:act" if text.endswith(".py") else text)
        source = reference.rpartition(":")[0]
        home = str(Path(source).parent) if source.endswith(".py") else None
        return AgentName("code", reference, reference, home)
    if os.sep in text:
        raise NotFoundError(f"no run, file or folder {text!r}")
    raise NotFoundError(f"no agent {text!r}.{suggestion(text, [*_WORDS, *ALGORITHMS])}")


def frozen(checkpoint: Checkpoint) -> AgentName:
    return AgentName("run", checkpoint.name)


def is_path(agent: str, folder: Path) -> bool:
    """Whether the text, read in `folder`, names an agent by its path."""
    if agent in (*_WORDS, *ALGORITHMS) or agent.startswith("cmd:"):
        return False
    source = agent.partition(":")[0]
    return source.endswith(".py") or os.sep in source or (folder / agent.partition("@")[0]).is_dir()


def is_pinned_run(text: str) -> bool:
    """Whether an `AgentName.text` is RUN@STEP. The run need not exist any more."""
    path = Path(text)
    return path.is_absolute() and text.rpartition("@")[2].isdecimal() and not path.exists()


def _command(text: str) -> AgentName:
    line = text.removeprefix("cmd:")
    try:
        program, *_ = shlex.split(line)
    except ValueError:
        raise InputError(f"{text!r} has no command, or a quote that is not closed") from None
    if not shutil.which(program):
        raise NotFoundError(f"no program {program!r} is on PATH, or it is not executable")
    return AgentName("command", text, line)


def _folder(folder: Path) -> AgentName:
    if (bot := folder / "bot.py").is_file():
        return AgentName("code", str(folder), f"{bot}:act", str(folder))
    if shutil.which(program := str(folder / "run")):
        return AgentName("command", str(folder), shlex.quote(program), str(folder))
    raise NotFoundError(f"the folder {folder} is not a run, and has no bot.py or executable `run`")
