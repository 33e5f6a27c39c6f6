"""A critic of a whole team's steps, and a joint lesson in the form that it reads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl import batch, spaces
from marl.agent import Setup
from marl.batch import Array, Batch
from marl.errors import InputError
from marl.experience.transitions import Transitions
from marl.learners import checkpoints
from marl.learners.actors import Actor
from marl.learners.bodies import Bodies
from marl.learners.encoding import tensor


class Move(NamedTuple):
    """One seat's part of a critic's input. All of it is zeros in a row where the seat is absent."""

    features: Tensor
    """[rows, width]."""
    action: Tensor
    """[rows, width]."""
    present: Tensor
    """[rows, 1]."""


@dataclass(frozen=True)
class Steps:
    """One seat's part of a joint lesson."""

    move: Move
    mask: Array | None
    reward: Tensor
    discount: Tensor
    """[rows]. 1 if the seat goes on to the next step, or would but for a time limit; else 0."""
    next_features: Tensor
    next_mask: Array | None

    @classmethod
    def read(cls, actor: Actor, steps: Transitions, present: Array, device: str) -> Self:
        def encoded(encode: Callable[[Batch], Tensor], values: Batch, width: int) -> Tensor:
            """An absent seat's zeros may lie outside its spaces, so they are never encoded."""
            if present.all():
                return encode(values)
            result = torch.zeros(len(present), width, device=device)
            if present.any():
                result[tensor(present, device, torch.bool)] = encode(batch.take(values, present))
            return result

        move = Move(
            encoded(actor.encode, steps.observation, actor.encode.width),
            encoded(actor.head.read, steps.action, actor.head.width),
            tensor(present[:, None], device),
        )
        reward, discount = tensor(steps.reward, device), tensor(steps.discount, device)
        next_features = encoded(actor.encode, steps.next_observation, actor.encode.width)
        return cls(move, steps.mask, reward, discount, next_features, steps.next_mask)

    def next_move(self, action: Tensor) -> Move:
        """With this action; or absent, where the seat's episode has terminated."""
        stays = self.discount[:, None]
        return Move(self.next_features * stays, action * stays, stays)


class CentralCritic(nn.Module):
    """Values a team's moves for each of the learner's own seats: [rows, own seats].

    It fits one team alone, so it is saved as a part of training, and not among the weights.
    """

    def __init__(self, setup: Setup, actors: Mapping[str, Actor], bodies: Bodies) -> None:
        """`actors` has every seat of the team, in the order in which their moves will come."""
        super().__init__()
        inputs = [x for each in actors.values() for x in (each.encode, each.head.width, 1)]
        self.body = bodies.build(inputs, len(setup.seats), gain=0.1)
        seats = {**setup.seats, **setup.teammates}
        team = ", ".join(
            f"{name} ({spaces.brief(seats[name].observation_space)} -> "
            f"{spaces.brief(seats[name].action_space)})"
            for name in actors
        )
        self._purpose = f"{', '.join(setup.seats)} in the team {team}"

    def forward(self, moves: Iterable[Move]) -> Tensor:
        value: Tensor = self.body(torch.cat([part for move in moves for part in move], dim=1))
        return value

    def state(self) -> Mapping[str, Array]:
        purpose = np.frombuffer(self._purpose.encode(), np.uint8)
        return checkpoints.to_arrays(self.state_dict()) | {"for": purpose}

    def restore(self, state: Mapping[str, Array]) -> None:
        if (purpose := state["for"].tobytes().decode()) != self._purpose:
            raise InputError(
                f"the saved critic is for {purpose}, not for {self._purpose}. "
                "Keep the team as it was, or start a new run from the weights with init."
            )
        checkpoints.fill(self.state_dict(), state)
