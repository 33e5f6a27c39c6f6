"""`--set init=RUN`: a new learner that starts from another run's weights."""

from collections.abc import Mapping, Set
from typing import Any

from marl.agent import Setup
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl_arena.notation import AgentName
from marl_arena.runs.run import Run

# The settings, of any learner, that its weights are bound to.
_ARCHITECTURE = ("hidden", "network", "resize", "greyscale", "frames")


def settings(
    agent: AgentName, given: Mapping[str, Any], setup: Setup, trust: bool, allowed: Set[str]
) -> dict[str, Any]:
    """The given settings over the run's architecture. Raises if the weights cannot be used."""
    checkpoint = Run.checkpoint_named_by(given["init"])
    saved, _ = checkpoint.find(next(iter(setup.seats.values())))
    if saved.agent != agent.text and (agent.kind == "learner" or saved.agent in ALGORITHMS):
        raise InputError(
            f"{agent.text} cannot start from {checkpoint.name}, which is {saved.agent}"
        )
    checkpoint.agent_for(setup, trust or allowed >= set(saved.code))
    if not checkpoint.state(saved):
        raise InputError(f"in {checkpoint.name}, {saved.agent} saved no weights to start from")
    if agent.kind != "learner":
        return dict(given)
    inherited = {key: saved.settings[key] for key in _ARCHITECTURE if key in saved.settings}
    merged = ALGORITHMS[agent.text].configure({**inherited, **given}).model_dump(mode="json")
    for key, value in inherited.items():
        # A network's file may have moved, so only its own shapes can say whether it fits.
        if merged[key] != value and not (key == "network" and value and merged[key]):
            raise InputError(
                f"the weights of {checkpoint.name} are for {key}={value}, not {merged[key]}. "
                f"Leave {key} unset."
            )
    return merged


def weights(setup: Setup) -> dict[str, bytes]:
    """Those that the setup's `init` names; none if it names none."""
    if (init := setup.settings.get("init")) is None:
        return {}
    checkpoint = Run.checkpoint_named_by(init)
    return checkpoint.state(checkpoint.find(next(iter(setup.seats.values())))[0])
