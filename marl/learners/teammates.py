"""How a member of a team knows what another would do next."""

from collections.abc import Iterable, Mapping

import numpy as np

from marl.batch import Array
from marl.description import Seat
from marl.learners import checkpoints
from marl.learners.actors import Actor
from marl.learners.checkpoints import Part
from marl.learners.joint_critic import Steps
from marl.learners.optimisers import Adam

# A member may hold several seats, and its teammates are told only of the first.
_SEATS = "seats"


def offer(seats: Iterable[Seat], weights: Mapping[str, Array]) -> dict[str, Array]:
    """The `Report.shared` of a member that plays these seats with these weights."""
    return {**weights, _SEATS: np.array([seat.index for seat in seats], np.int32)}


class Teammate:
    """A copy of the actor in another member's seat.

    It has the weights that the member shares. If there are none, or they are for another network,
    it learns to predict the seat's actions in the table, as in section 4.2 of Lowe et al. (2017).
    """

    def __init__(self, seat: Seat, actor: Actor, lr: float) -> None:
        self._seat, self.actor = seat, actor
        self._weights = actor.network.state_dict()
        self._shapes = {name: tuple(weight.shape) for name, weight in self._weights.items()}
        self._optimiser = Adam(actor.network, lr)
        self.parts: dict[str, Part] = {
            f"teammate.{seat.index}": self,
            f"teammate_optimiser.{seat.index}": self._optimiser,
        }

    def follow(self, shared: Mapping[str, Mapping[str, Array]], steps: Steps) -> None:
        """Catch up with the seat, from a lesson."""
        if weights := next(filter(self._fits, shared.values()), None):
            self.restore(weights)
        else:
            features, action, present = steps.move
            error = self.actor.head.error(self.actor.network(features), steps.mask, action)
            self._optimiser.minimise((error * present[:, 0]).mean())

    def _fits(self, offered: Mapping[str, Array]) -> bool:
        shapes = {name: array.shape for name, array in offered.items() if name != _SEATS}
        return shapes == self._shapes and self._seat.index in offered.get(_SEATS, ())

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self._weights)

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self._weights, state)
