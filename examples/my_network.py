"""A network of your own, for any built-in learner.

marl train CartPole-v1 --algo ppo --set network=examples/my_network.py:Residual
"""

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
