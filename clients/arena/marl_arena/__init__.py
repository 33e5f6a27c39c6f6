"""The `marl` commands as functions: train, evaluate, compare, watch and hold tournaments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_arena.agents.export import export
    from marl_arena.agents.policy import Policy, load
    from marl_arena.evaluation import evaluate
    from marl_arena.gif import Film, watch
    from marl_arena.results import Comparison, Evaluation, Training, Trainings
    from marl_arena.runs.comparison import compare
    from marl_arena.tournaments.command import tournament
    from marl_arena.tournaments.summary import Tournament
    from marl_arena.training.train import train

__all__ = [
    "Comparison",
    "Evaluation",
    "Film",
    "Policy",
    "Tournament",
    "Training",
    "Trainings",
    "compare",
    "evaluate",
    "export",
    "load",
    "tournament",
    "train",
    "watch",
]

_MODULES = {
    "Comparison": "results",
    "Evaluation": "results",
    "Film": "gif",
    "Policy": "agents.policy",
    "Tournament": "tournaments.summary",
    "Training": "results",
    "Trainings": "results",
    "compare": "runs.comparison",
    "evaluate": "evaluation",
    "export": "agents.export",
    "load": "agents.policy",
    "tournament": "tournaments.command",
    "train": "training.train",
    "watch": "gif",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `marl --help` imports nothing heavy.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
