"""Agents that users bring: a function that is called per row, a class, or an ONNX model."""

import copy
import functools
import inspect
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from marl import spaces
from marl.actions import ActionError
from marl.agent import Agent, Setup
from marl.batch import Batch
from marl.description import Seat
from marl.errors import InputError, suggestion
from marl.rows import Rows
from marl.system import references
from marl_client.names import AgentName


class FunctionAgent(Agent):
    """Calls `function(observation, mask)` for each row, with the env's own observation."""

    def __init__(self, function: Callable[[Any, Any], Any], setup: Setup) -> None:
        super().__init__(setup)
        self._function = function

    def act(self, rows: Rows) -> Batch:
        seat = self.setup.seats[rows.seat]
        observations = spaces.unstack(seat.observation_space, rows.observation)
        masks = [None] * len(rows) if rows.mask is None else rows.mask
        actions = list(map(self._function, observations, masks))
        if any(action is None for action in actions):
            raise no_action(seat)
        return stack_actions(seat, actions)


def no_action(seat: Seat) -> ActionError:
    return ActionError(
        f"seat {seat.name}: act returned None, not an action of "
        f"{spaces.brief(seat.action_space)}. Does it lack a `return`?"
    )


def stack_actions(seat: Seat, actions: Sequence[Any]) -> Batch:
    try:
        return spaces.stack(seat.action_space, actions)
    except (LookupError, TypeError, ValueError):
        raise ActionError(
            f"seat {seat.name}: not all of {actions[:4]} are actions of "
            f"{spaces.brief(seat.action_space)}"
        ) from None


def as_builder(agent: Callable[..., Any]) -> Callable[[Setup], Agent]:
    """An agent factory, from a class or from a function `act(observation, mask)`."""
    name = getattr(agent, "__name__", type(agent).__name__)
    if isinstance(agent, type):
        if not issubclass(agent, Agent):
            raise InputError(f"the class {name} is not a subclass of marl.Agent")
        return agent if agent.declared_settings is None else functools.partial(_configured, agent)
    if callable(agent) and _accepts(agent, 2):
        return functools.partial(FunctionAgent, agent)
    raise InputError(f"{name} must be a marl.Agent class, or a function of (observation, mask)")


def load(reference: str) -> Callable[[Setup], Agent]:
    """The agent factory for `file.py:NAME` or `package.module:NAME`."""
    return as_builder(references.load(reference))


def load_model(path: str) -> Callable[[Setup], Agent]:
    """The agent factory for `policy.onnx`."""
    from marl_client.onnx_agent import Model, OnnxAgent  # The light install may lack onnx.

    return functools.partial(OnnxAgent, model=Model.read(path))


def prepare_process(name: AgentName, seed: int) -> None:
    """For a bot that has this process to itself: enter its folder, and seed global generators."""
    if name.folder:
        os.chdir(name.folder)
    random.seed(seed)
    np.random.seed(seed)


def _configured(kind: type[Agent], setup: Setup) -> Agent:
    """Build a class that declares its settings. Any agent may be given `init`."""
    declared = kind.declared_settings
    if not isinstance(declared, Mapping):
        raise InputError(f"{kind.__name__}.declared_settings must be a dict of names and defaults")
    for name in setup.settings:
        if name not in declared and name != "init":
            has_company = sum(map(len, setup.sides)) > len(setup.seats)
            scope = f" If it is another agent's, name its seats: --set 'GLOB.{name}=...'."
            hint = suggestion(name, declared) + scope * has_company
            raise InputError(f"{kind.__name__} has no setting {name!r}.{hint}")
    return kind(replace(setup, settings={**copy.deepcopy(dict(declared)), **setup.settings}))


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True
