"""Recurrent networks, and the state that a learner keeps for each of its seats and copies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Setup
from marl.batch import Array
from marl.learners.common import checkpoints
from marl.learners.common.transfers import tensor
from marl.replay.transitions import Transitions
from marl.rows import Rows


class RecurrentNetwork(nn.Module, ABC):
    """A network with a memory. Its state is [sequences, state_size], and zeros at first."""

    state_size: int

    def forward(
        self, features: Tensor, state: Tensor | None = None, resets: Array | None = None
    ) -> tuple[Tensor, Tensor]:
        """[sequences, steps, inputs] to [sequences, steps, outputs], and the state after them.

        `resets` is bool [sequences, steps]: the steps before which the state is zeroed.
        """
        if state is None:
            state = features.new_zeros(len(features), self.state_size)
        if resets is None:
            return self._unroll(features, state)
        # A fused kernel cannot reset, so it is run from one reset to the next.
        cuts = sorted({0, *np.flatnonzero(resets.any(axis=0)).tolist(), features.shape[1]})
        outputs = []
        for start, end in pairwise(cuts):
            state = state.masked_fill(tensor(resets[:, start, None], state.device, torch.bool), 0.0)
            output, state = self._unroll(features[:, start:end], state)
            outputs.append(output)
        return torch.cat(outputs, dim=1), state

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each sequence: [rows, inputs] to [rows, outputs], and the next state."""
        outputs, state = self._unroll(features.unsqueeze(1), state)
        return outputs.squeeze(1), state

    def burn_in(self, features: Tensor, valid: Array) -> Tensor:
        """The state after these steps, with no gradient.

        `valid` is bool [sequences, steps], and false for the padding, which comes first.
        """
        state = features.new_zeros(len(features), self.state_size)
        if not valid.any():
            return state
        begins = np.diff(valid, axis=1, prepend=False)
        with torch.no_grad():
            _, state = self.forward(features, state, begins)
        return state.masked_fill(tensor(~valid[:, -1:], state.device, torch.bool), 0.0)

    @abstractmethod
    def _unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, with no resets."""


class GatedNetwork(RecurrentNetwork):
    """A GRU or an LSTM between two feedforward networks. An LSTM's two states lie side by side."""

    def __init__(
        self,
        body: nn.Module,
        activation: Callable[[Tensor], Tensor],
        cell: nn.GRU | nn.LSTM,
        head: nn.Module,
    ) -> None:
        super().__init__()
        self.body, self._activation, self.cell, self.head = body, activation, cell, head
        self.state_size = cell.hidden_size * (2 if isinstance(cell, nn.LSTM) else 1)

    def _unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # A copy, since activations work in place, and a user's network may need its own output.
        read = self._activation(self.body(features.flatten(0, 1)).clone())
        read = read.view(*features.shape[:2], -1)
        if isinstance(self.cell, nn.LSTM):
            first = tuple(half.contiguous() for half in state[None].chunk(2, dim=2))
            hidden, halves = self.cell(read, first)
            last = torch.cat(halves, dim=2)
        else:
            hidden, last = self.cell(read, state[None])
        return self.head(hidden), last[0]


class RecurrentState:
    """A network's latest state for each of an agent's seats and copies.

    A state goes only to a later move of the episode that it came from. Any other row begins from
    zeros: an episode's first, or the first that an agent sees after it has rejoined.
    """

    def __init__(self, setup: Setup, network: RecurrentNetwork) -> None:
        self.network = network
        self._index = {name: seat.index for name, seat in setup.seats.items()}
        self._seats, self._copies = np.sort(list(self._index.values())), setup.copies
        slots = len(self._seats) * setup.copies
        self._states = torch.zeros(slots, network.state_size, device=setup.device)
        self._episode, self._move = np.full(slots, -1), np.zeros(slots, np.int64)

    def step(self, features: Tensor, rows: Rows) -> Tensor:
        """The network's outputs for the rows' features, [rows, outputs]. The states move on."""
        outputs, state = self.network.step(features, self.before(rows))
        self.keep(rows, state)
        return outputs

    def follow(
        self, trajectories: Transitions, goes_on: Array, read: Callable[[Array], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Step through a rollout. Returns each row's outputs, and the states before and after it.

        Each seat and copy's rows lie together, in order. `goes_on` says that the next row
        continues a row's trajectory, and `read` gives some rows' features.
        """
        index = partial(tensor, device=self._states.device, dtype=torch.int64)
        rows = np.flatnonzero(~np.roll(goes_on, 1))
        state, visited, steps = self.before(trajectories[rows]), [], []
        while len(rows):
            outputs, after = self.network.step(read(rows), state)
            visited.append(rows)
            steps.append((outputs, state, after))
            going = np.flatnonzero(goes_on[rows])
            rows, state = rows[going] + 1, after[index(going)]
        order = index(np.concatenate(visited).argsort())
        outputs, before, after = (torch.cat(column)[order] for column in zip(*steps, strict=True))
        latest = np.flatnonzero(np.diff(self._slots(trajectories), append=-1))
        self.keep(trajectories[latest], after[index(latest)])
        return outputs, before, after

    def before(self, rows: Rows | Transitions) -> Tensor:
        """The state in which each row is read; [rows, state_size]."""
        slots, device = self._slots(rows), self._states.device
        follows = (self._episode[slots] == rows.episode) & (self._move[slots] < rows.move)
        states = self._states[tensor(slots, device, torch.int64)]
        return states.masked_fill_(tensor(~follows[:, None], device, torch.bool), 0.0)

    def keep(self, rows: Rows | Transitions, state: Tensor) -> None:
        """Store the state after each row. No two rows may be of the same seat and copy."""
        slots = self._slots(rows)
        self._episode[slots], self._move[slots] = rows.episode, rows.move
        self._states[tensor(slots, self._states.device, torch.int64)] = state.detach()

    def state(self) -> Mapping[str, Array]:
        places = {"episode": self._episode, "move": self._move}
        return checkpoints.to_arrays({"states": self._states}) | places

    def restore(self, state: Mapping[str, Array]) -> None:
        """States that were saved for another number of seats or copies are dropped."""
        self._episode[:] = -1
        if state["states"].shape == self._states.shape:
            checkpoints.fill({"states": self._states}, state)
            self._episode[:], self._move[:] = state["episode"], state["move"]

    def _slots(self, rows: Rows | Transitions) -> Array:
        seat = self._index[rows.seat] if isinstance(rows, Rows) else rows.seat
        return np.asarray(np.searchsorted(self._seats, seat) * self._copies + rows.copy)
