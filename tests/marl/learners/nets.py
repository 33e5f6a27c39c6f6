"""Networks that users might write, good and bad."""

import torch
from torch import nn


class Awkward(nn.Module):
    """Random, with buffers, with parameters that are frozen or unused, and rude to its input."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, outputs)
        )
        self.frozen = nn.Parameter(torch.randn(inputs), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, features):
        return self.layers(features.add_(self.frozen).maximum(self.floor))


class Transposed(nn.Linear):
    """A linear layer whose weights lie column by column."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter(self.weight.detach().T.contiguous().T)


class Constrained(nn.Linear):
    """A max-norm constraint, which gives its weights new memory in every pass."""

    def forward(self, features):
        self.weight.data = self.weight.data.renorm(2, 0, 10.0)
        return super().forward(features)


class Sizeless(nn.Module):
    def __init__(self):
        super().__init__()


class Wide(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs + 1)


class Squeezing(nn.Linear):
    def forward(self, features):
        return super().forward(features).squeeze(0)


class Doubling(nn.Linear):
    def forward(self, features):
        return super().forward(features).double()


class Recurrent(nn.LSTMCell):
    pass


class Listed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = [nn.Linear(inputs, outputs)]

    def forward(self, features):
        return self.layers[0](features)


class Stateless(nn.Linear):
    """It takes a state, and forgets to return the next."""

    state_size = 4

    def forward(self, features, state):
        return super().forward(features)
