"""`BatchedEnv`: PettingZoo's parallel API, with a leading axis for the copies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.batch import Array, Batch
from marl.spaces import Space


@dataclass(slots=True)
class TimeStep:
    """What a `BatchedEnv` shows after a reset or a step, by agent.

    Every array has a row for each copy that was reset or stepped. An agent that waits needs its
    observation too, since its episode may be cut off there.
    """

    observations: Mapping[str, Batch]
    rewards: Mapping[str, Array] | None = None
    """Needed after a step. An agent that is terminated or truncated can earn no more."""
    terminated: Array | Mapping[str, Array] | None = None
    """bool. One array for all agents or, if they can die one by one, one for each."""
    truncated: Array | Mapping[str, Array] | None = None
    """The same for a time limit. An episode is over when it has ended for every agent."""
    masks: Mapping[str, Array] | None = None
    """bool [rows, actions]: the legal actions, for any of the agents."""
    acting: Mapping[str, Array] | None = None
    """bool. Where each agent must act next. Without it, all act until their episodes end."""
    state: Batch = None
    """The global state, if the env has a `state_space`."""
    infos: Mapping[str, Mapping[str, Array]] | None = None
    """Named arrays, for any of the agents. An episode's last numbers are logged."""


class BatchedEnv:
    """Many copies of an env that are stepped at once, with arrays. It never resets by itself.

    A subclass sets the first four attributes, and defines `reset` and `step`.
    """

    num_envs: int
    possible_agents: Sequence[str]
    observation_spaces: Mapping[str, Space]
    """Of one copy, by agent."""
    action_spaces: Mapping[str, Space]
    state_space: Space | None = None
    metadata: Mapping[str, Any] = {}
    """As in PettingZoo. "sides", "action_names", "advisory_mask" and "render_fps" are read."""
    turn_based: bool = False
    """Whether one agent moves at a time, as `TimeStep.acting` says."""
    hides_information: bool = True
    """False if every agent sees all that there is."""
    has_time_limit: bool = False
    """Whether every episode is sure to end."""
    weak_seeds: bool = False
    """Set this if it cannot seed one episode. It must seed itself whenever all copies are reset."""
    with_state: bool = True
    """The server clears this if nobody will read `TimeStep.state`, which may then be left out."""

    def reset(self, copies: Array, seeds: Array) -> TimeStep | None:
        """Begin an episode in each of these copies, which ascend. Each has a seed below 2³¹.

        Episodes may be in progress. If only some are reset, None says that their first
        observations follow in the next step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reset(self, copies, seeds)")

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        """Step all copies. Every agent has an action for each: ignore those that were not due."""
        if not self.partial_steps:
            raise NotImplementedError(f"{type(self).__name__} must define step(self, actions)")
        return self.step_copies(np.arange(self.num_envs), actions)

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        """Step only these copies. Define it instead of `step` if the others can wait."""
        raise NotImplementedError

    @property
    def partial_steps(self) -> bool:
        """Whether it has `step_copies`."""
        return type(self).step_copies is not BatchedEnv.step_copies

    def render(self, copy: int) -> Array | None:
        """A picture of one copy, as uint8 [height, width, 3], if the env can draw."""
        return None

    def close(self) -> None:
        """Release whatever it holds."""
