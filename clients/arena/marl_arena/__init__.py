"""The `marl` commands as functions: they start and watch agent processes, and own runs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl_arena.comparison import compare
    from marl_arena.evaluation import evaluate
    from marl_arena.policy import Policy, load
    from marl_arena.results import Comparison, Evaluation, Training
    from marl_arena.tournaments.following import Tournament
    from marl_arena.tournaments.running import tournament
    from marl_arena.training import train
    from marl_arena.watching import Film, watch

__all__ = [
    "Comparison",
    "Evaluation",
    "Film",
    "Policy",
    "Tournament",
    "Training",
    "compare",
    "evaluate",
    "load",
    "tournament",
    "train",
    "watch",
]

_HOMES = {
    "Comparison": "results",
    "Evaluation": "results",
    "Film": "watching",
    "Policy": "policy",
    "Tournament": "tournaments.following",
    "Training": "results",
    "compare": "comparison",
    "evaluate": "evaluation",
    "load": "policy",
    "tournament": "tournaments.running",
    "train": "training",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `marl --help` imports nothing heavy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
