"""Networks of your own, for the built-in learners.

marl train CartPole-v1 --algo ppo --set network=examples/my_network.py:Residual
"""

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """The learner builds one for each of its networks, such as an actor and a critic."""

    def __init__(self, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.last = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs], with no activation at the end."""
        hidden = self.first(features)
        return self.last(hidden + self.block(hidden))


class MinGRU(nn.Module):
    """A recurrent network (Feng et al., 2024), for `--set recurrent=custom`."""

    def __init__(self, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.state_size = width
        self.first = nn.Linear(inputs, 2 * width)
        self.last = nn.Sequential(
            nn.Linear(inputs + width, width), nn.ReLU(), nn.Linear(width, outputs)
        )

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[sequences, steps, inputs] and [sequences, state_size] to outputs and the last state."""
        gates, candidates = self.first(features).chunk(2, dim=2)
        states = []
        for gate, candidate in zip(gates.sigmoid().unbind(1), candidates.unbind(1), strict=True):
            states.append(state := state.lerp(candidate, gate))
        return self.last(torch.cat([features, torch.stack(states, dim=1)], dim=2)), state
