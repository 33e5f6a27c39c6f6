"""MAgent2: Zheng et al., "A many-agent reinforcement learning platform", 2018."""

import importlib
from typing import Any

import magent2
import numpy as np
from pettingzoo.utils import BaseParallelWrapper

from marl.description import Api

_SIDES = {
    "adversarial_pursuit-v4": ("predator", "prey"),
    "battle-v4": ("red", "blue"),
    "battlefield-v5": ("red", "blue"),
    "combined_arms-v6": ("red", "blue"),
    "gather-v5": (),
    "tiger_deer-v4": ("deer", "tiger"),
}
"""How the names of each side's agents begin."""


def names() -> dict[str, Api]:
    return dict.fromkeys(_SIDES, "parallel")


class MAgentEnv(BaseParallelWrapper):  # type: ignore[misc]
    """Takes the arguments of upstream's `parallel_env`. It is one copy, with its sides declared."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        module = importlib.import_module(
            f".environments.{name.replace('-', '_')}", magent2.__name__
        )
        super().__init__(module.parallel_env(**kwargs))
        sides = [[a for a in self.possible_agents if a.startswith(side)] for side in _SIDES[name]]
        self.metadata = self.env.metadata | ({"sides": sides} if sides else {})

    def state(self) -> Any:
        """Upstream's fails once a kind of agent has died out. Then only the walls are shown."""
        if all(self.env.env.get_num(handle) for handle in self.env.env.get_handles()):
            return self.env.state()
        return np.copy(self.env.base_state)
