"""Parses the notation that names an agent in every command."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

from marl.errors import InputError, NotFoundError, suggestion
from marl.learners import ALGORITHMS
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run
from marl_client.names import AgentName as AgentName
from marl_client.names import names_model, parse_bot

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
    if not text.startswith("cmd:") and Run.is_named_by(text):
        return frozen(Run.checkpoint_named_by(text))
    if bot := parse_bot(text):
        return bot
    if text and (folder := Path(text).expanduser().absolute()).is_dir():
        raise NotFoundError(
            f"the folder {folder} is not a run, and has no bot.py or executable `run`"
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


def is_path(agent: str, folder: Path) -> bool:
    """Whether the text, read in `folder`, names an agent by its path."""
    if agent in (*_WORDS, *ALGORITHMS) or agent.startswith("cmd:"):
        return False
    source = agent.partition(":")[0]
    is_file = source.endswith(".py") or names_model(agent)
    return is_file or os.sep in source or (folder / agent.partition("@")[0]).is_dir()


def is_pinned_run(text: str) -> bool:
    """Whether an `AgentName.text` is RUN@STEP. The run need not exist any more."""
    path = Path(text)
    return path.is_absolute() and text.rpartition("@")[2].isdecimal() and not path.exists()
