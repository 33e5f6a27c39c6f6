"""Parses the notation that names an agent in every command."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Final

from marl.errors import InputError, NotFoundError, suggestion
from marl.learners import ALGORITHMS
from marl_arena.agents import submissions
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run
from marl_client.names import AgentName as AgentName
from marl_client.names import names_command, names_model, parse_bot

if TYPE_CHECKING:
    from marl_client.onnx_agent import Model

_WORDS: Final = ("random", "remote", "human")


def parse(agent: str | os.PathLike[str]) -> AgentName:
    """Raises InputError if the text names nothing, or a file or folder that is missing."""
    text = os.fspath(agent)
    for word in _WORDS:
        if text == word:
            return AgentName(word, text)
    if text in ALGORITHMS:
        return AgentName("learner", text)
    if not names_command(text) and Run.is_named_by(text):
        return frozen(Run.checkpoint_named_by(text))
    if submissions.needs_unpacking(text):
        return submissions.unpacked_agent(text)
    if bot := parse_bot(text):
        return bot
    if text and (folder := Path(text).expanduser().absolute()).is_dir():
        raise NotFoundError(
            f"the folder {folder} is not a run, and has no bot.py or executable `run` or `play`"
        )
    if os.sep in text:
        raise NotFoundError(f"no run, file or folder {text!r}")
    raise NotFoundError(f"no agent {text!r}.{suggestion(text, [*_WORDS, *ALGORITHMS])}")


def frozen(checkpoint: Checkpoint) -> AgentName:
    return AgentName("run", checkpoint.name)


def read_model(path: str, saved: Mapping[str, bytes] | None = None) -> "Model":
    """The ONNX model in a file or, given what its agent `saved` in a run, that run's copy."""
    from marl_client.onnx_agent import SAVED, Model  # Few commands need onnx.

    if saved is None:
        return Model.read(path)
    if SAVED not in saved:
        raise InputError(f"the checkpoint has no copy of {path}")
    return Model(saved[SAVED], path)


def files_of(agent: AgentName) -> list[Path]:
    """The files and folders that an agent is made of. A lone file brings nothing beside it."""
    if agent.kind == "run":
        run, checkpoint = Run.named_by(agent.text), Run.checkpoint_named_by(agent.text)
        files = [*run.path.absolute().glob("run.json"), checkpoint.path.absolute()]
        for code in {code for saved in checkpoint.agents for code in saved.code}:
            with suppress(InputError):  # It may be the code of a seat that is not played.
                files += files_of(parse(code))
        return files
    if words := agent.words:
        # The `.` of `jq .` is no folder of the bot's, and nor is /dev/stdin a file.
        named = words if os.sep in words[0] else words[1:]
        paths = [Path(word).absolute() for word in named if os.path.exists(word)]  # noqa: PTH110
        paths = [at for at in paths if not Path.cwd().is_relative_to(at.resolve())]
        return [at for at in paths if at.parts[1] not in ("dev", "proc")]
    if agent.kind == "code" and agent.text == agent.target:
        source = agent.target.rpartition(":")[0]
        return [Path(source)] if agent.folder else module_files(source)
    whole = agent.text if agent.kind == "model" else agent.folder
    return [Path(whole)] if whole else []


def module_files(module: str) -> list[Path]:
    """The file or the folders of a module's top-level package, which is not imported."""
    name = module.partition(".")[0]
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    spec = loaded or PathFinder.find_spec(name, [*sys.path, str(Path.cwd())])
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return [Path(place).absolute() for place in places if place]


def is_path(agent: str, folder: Path) -> bool:
    """Whether the text, read in `folder`, names an agent by its path."""
    if agent in (*_WORDS, *ALGORITHMS) or names_command(agent):
        return False
    source = agent.partition(":")[0]
    is_file = source.endswith((".py", ".zip")) or names_model(agent)
    return is_file or os.sep in source or (folder / agent.partition("@")[0]).is_dir()


def is_pinned_run(text: str) -> bool:
    """Whether an `AgentName.text` is RUN@STEP. The run need not exist any more."""
    path = Path(text)
    return path.is_absolute() and text.rpartition("@")[2].isdecimal() and not path.exists()
