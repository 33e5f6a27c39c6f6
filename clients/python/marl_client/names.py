"""The names of the agents that need only the client: `random`, a file, a folder or a program."""

import os
import shlex
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from marl.errors import InputError, NotFoundError
from marl.system import references
from marl.system.processes import split_command


@dataclass(frozen=True)
class AgentName:
    kind: Literal[
        "random", "learner", "run", "code", "model", "command", "stdio", "remote", "human"
    ]
    text: str
    """A spelling that names the same agent from any folder."""
    target: str = ""
    """For code, a reference that `marl.system.references` loads; for a program, its line."""
    folder: str | None = None
    """Where it runs, if that is not here."""

    @property
    def joins_by_itself(self) -> bool:
        """Whether the user is given its ticket, and no process is started for it."""
        return self.kind in ("remote", "human")

    @property
    def is_program(self) -> bool:
        return self.kind in ("command", "stdio")

    @property
    def words(self) -> list[str]:
        """Those of `cmd:COMMAND` or `stdio:COMMAND`. A folder has none."""
        return shlex.split(self.target) if names_command(self.text) else []


def parse_bot(text: str) -> AgentName | None:
    """None if the text names no bot. Raises InputError if it is missing, or a damaged model."""
    if text == "random":
        return AgentName("random", text)
    if names_command(text):
        split_command(text)
        prefix, _, line = text.partition(":")
        return AgentName("stdio" if prefix == "stdio" else "command", text, line)
    if names_model(text):
        return _model(Path(text).expanduser().absolute())
    if text and (folder := Path(text).expanduser().absolute()).is_dir():
        return _folder(folder)
    if text.endswith(".py") or ":" in os.path.splitdrive(text)[1]:
        reference = references.absolute(f"{text}:act" if text.endswith(".py") else text)
        source = reference.rpartition(":")[0]
        home = str(Path(source).parent) if source.endswith(".py") else None
        return AgentName("code", reference, reference, home)
    return None


def names_command(text: str) -> bool:
    return text.startswith(("cmd:", "stdio:"))


def names_model(text: str) -> bool:
    """Whether it names an ONNX model, which is data: `parse_bot` never takes it for code."""
    return text.endswith(".onnx") and not names_command(text)


def _model(path: Path) -> AgentName:
    if not path.is_file():
        raise NotFoundError(f"no file {path}")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError(
            f"playing {path.name} needs the extra `onnx`: pip install './clients/python[onnx]' in "
            "a clone, or pip install onnx onnxruntime"
        )
    from marl_client.onnx_agent import Model

    Model.read(str(path))  # A damaged one is refused before it takes a seat.
    return AgentName("model", str(path))


def _folder(folder: Path) -> AgentName | None:
    if (bot := folder / "bot.py").is_file():
        return AgentName("code", str(folder), f"{bot}:act", str(folder))
    if program := shutil.which(str(folder / "run")):
        return AgentName("command", str(folder), shlex.quote(program), str(folder))
    if program := shutil.which(str(folder / "play")):
        return AgentName("stdio", str(folder), shlex.quote(program), str(folder))
    return None
