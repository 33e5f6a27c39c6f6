"""Where an env keeps its action masks: in the observation, in the info, or behind a method."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from marl.batch import Array
from marl.envs.adapters import Agent, EnvAdapter, GymnasiumAdapter, layers
from marl.spaces import Space

MASK = "action_mask"


def observes_mask(observation_space: Space) -> bool:
    return isinstance(observation_space, Dict) and MASK in observation_space.spaces


def mask_method(adapter: EnvAdapter) -> Callable[[Agent], Any] | None:
    """An agent's mask by the env's `action_masks()`, the method that sb3-contrib asks for.

    With several agents, it may take the agent or return a mask for each. Otherwise its one mask is
    for whoever must act.
    """
    found = (getattr(layer, "action_masks", None) for layer in layers(adapter.env))
    if (method := next(filter(callable, found), None)) is None:
        return None
    if adapter.api != "gymnasium" and inspect.signature(method).parameters:
        return method
    agents, is_one_agents = list(adapter.spaces()), isinstance(adapter, GymnasiumAdapter)

    def mask_of(agent: Agent) -> Any:
        if adapter.api == "aec" and agent != adapter.env.agent_selection:
            return None
        masks: Any = method()
        if isinstance(masks, Mapping):
            return masks.get(agent)
        has_one_each = not is_one_agents and len(masks) == len(agents) and np.ndim(masks[0])
        return masks[agents.index(agent)] if has_one_each else masks

    return mask_of


def flat_mask(mask: Any) -> Array:
    """Gymnasium spells a MultiDiscrete's mask as nested tuples, with an array for each part."""
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([flat_mask(part) for part in mask])
    return np.array(mask, np.bool_).ravel()
