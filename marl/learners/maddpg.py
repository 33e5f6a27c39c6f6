"""MADDPG: Lowe et al., "Multi-agent actor-critic for mixed cooperative-competitive environments",
2017.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from marl import batch, spaces
from marl.agent import Deferred, Lesson, Report, Setup
from marl.batch import Array, Batch
from marl.description import Seat
from marl.errors import InputError
from marl.learners.common import checkpoints, losses
from marl.learners.common.checkpoints import Stateful
from marl.learners.common.deterministic import ActorTrainer, DeterministicActor
from marl.learners.common.encoding import Encoder
from marl.learners.common.learner import Learner, shapes
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam
from marl.learners.common.transfers import padded, send
from marl.learners.settings import requirements
from marl.learners.settings.off_policy import MADDPGSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows

# A member may hold several seats, and its teammates are told only of the first.
_SEATS = "seats"


class SeatInputs(NamedTuple):
    """One seat's part of a critic's input. All of it is zeros in a row where the seat is absent."""

    features: Tensor
    """[rows, width]."""
    action: Tensor
    """[rows, width]."""
    present: Tensor
    """[rows, 1]."""


@dataclass(frozen=True)
class JointBatch:
    """One seat's part of a minibatch from a joint table."""

    inputs: SeatInputs
    mask: Array | None
    reward: Tensor
    discount: Tensor
    """[rows]. 1 if the seat goes on to the next step, or would but for a time limit; else 0."""
    next_features: Tensor
    next_mask: Array | None

    @staticmethod
    def columns(actor: DeterministicActor, steps: Transitions, present: Array) -> Batch:
        """What `read` needs on the device."""
        plain = present[:, None].astype(np.float32), steps.reward, steps.discount
        if not present.any():
            return None, None, plain
        # An absent seat's zeros may lie outside its spaces, so they are never encoded.
        found = None if present.all() else np.flatnonzero(present)
        own, encode = steps if found is None else steps[found], actor.encode
        action = actor.head.encode_action(own.action)
        return found, (encode.columns(own.observation), action, encode.next_columns(own)), plain

    @classmethod
    def read(cls, actor: DeterministicActor, steps: Transitions, sent: Batch) -> Self:
        found, own, (present, reward, discount) = sent
        if own is None:
            widths = actor.encode.width, actor.head.width, actor.encode.width
            parts = [present.new_zeros(len(steps), width) for width in widths]
        else:
            parts = [actor.encode.features(own[0]), own[1], actor.encode.features(own[2])]
        features, action, next_features = (padded(part, found, len(steps)) for part in parts)
        inputs = SeatInputs(features, action, present)
        return cls(inputs, steps.mask, reward, discount, next_features, steps.next_mask)

    def next_inputs(self, action: Tensor) -> SeatInputs:
        """The critic's input at the next step, with this action. Zeros after a terminal state."""
        stays = self.discount[:, None]
        return SeatInputs(self.next_features * stays, action * stays, stays)


class MADDPG(Learner[MADDPGSettings]):
    """One member of a team, with a decentralised actor and a centralised critic.

    Only training needs the critic, so the weights play with any teammates, or with none.
    """

    def __init__(self, setup: Setup, settings: MADDPGSettings | None = None) -> None:
        settings = settings or MADDPGSettings.parse(setup.settings)
        super().__init__(setup, settings)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._actor = DeterministicActor(setup, settings, self.encode, factory, self.rng)
        self.networks.update({"actor": self._actor.network})
        if setup.training:
            self._prepare_training(factory)

    def _prepare_training(self, factory: NetworkFactory) -> None:
        setup, settings = self.setup, self.settings
        self.lessons = settings.lessons()
        self._actors: dict[str, DeterministicActor] = {}
        self._teammates: dict[str, TeammateModel] = {}
        team = {**setup.seats, **setup.teammates}
        for name, seat in sorted(team.items(), key=lambda item: item[1].index):
            actor = self._actor
            if name in setup.teammates:
                requirements.numeric_observations(settings.algorithm, seat)
                requirements.bounded_or_discrete_actions(settings.algorithm, seat)
                encode = Encoder.of(seat, settings, setup.device)
                actor = DeterministicActor(
                    replace(setup, seats={name: seat}), settings, encode, factory, self.rng
                )
                self._teammates[name] = TeammateModel(seat, actor, settings.lr)
            self._actors[name] = actor
        self._critic = CentralCritic(setup, self._actors, factory)
        self._trainer = ActorTrainer(self._actor, self._critic, settings, self.rng)
        # The critic comes first, since it refuses another team before anything is changed.
        self.training_state = {"critic": self._critic, **self._trainer.training_state}
        for teammate in self._teammates.values():
            self.training_state |= teammate.training_state

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self._actor.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def learn(self, lesson: Lesson) -> Report:
        silent = [name for name, mate in self._teammates.items() if not mate.follow(lesson.shared)]
        for name in (*self.setup.seats, *silent):
            observation = batch.take(lesson.joint[name].observation, lesson.present[name])
            self._actors[name].encode.fit(observation)
        team = self._send(lesson)
        for name in silent:
            self._teammates[name].imitate(team[name])
        metrics = {"critic_loss": self._update_critic(team), "actor_loss": self._update_actor(team)}
        self._trainer.update_targets(self.settings.tau)
        return Report(losses.finite_metrics(metrics), shared=Deferred(self._shared_weights))

    def _send(self, lesson: Lesson) -> dict[str, JointBatch]:
        actors, joint = self._actors, lesson.joint
        columns = {n: JointBatch.columns(actors[n], joint[n], lesson.present[n]) for n in actors}
        sent = send(columns, self.setup.device)
        return {name: JointBatch.read(actors[name], joint[name], sent[name]) for name in actors}

    def _shared_weights(self) -> dict[str, Array]:
        weights = {**self._trainer.target_actor.state(), **self.encode.state()}
        return shared_weights(self.setup.seats.values(), weights)

    def _update_critic(self, team: Mapping[str, JointBatch]) -> Tensor:
        """One step for all the learner's seats at once, with their rows concatenated."""
        own = [team[name] for name in self.setup.seats]
        reward = torch.cat([steps.reward for steps in own])
        discount = torch.cat([steps.discount for steps in own])
        present = torch.cat([steps.inputs.present[:, 0] for steps in own])
        with torch.no_grad():
            next_inputs = [self._next_inputs(name, steps) for name, steps in team.items()]
            next_value = self._trainer.target_critic.network(next_inputs)
        target = losses.td_target(reward, discount, next_value.T.flatten(), self.settings.gamma)
        value = self._critic(steps.inputs for steps in team.values()).T.flatten()
        return self._trainer.step_critic(losses.squared_error(value * present, target * present))

    def _next_inputs(self, name: str, steps: JointBatch) -> SeatInputs:
        actor = self._actors[name]
        network = actor.network if name in self._teammates else self._trainer.target_actor.network
        return steps.next_inputs(actor.head.action(network(steps.next_features), steps.next_mask))

    def _update_actor(self, team: Mapping[str, JointBatch]) -> Tensor:
        """One step for one of the learner's seats, with the others' actions as stored.

        Lessons grow with the seats, so one random seat per lesson keeps each seat's update rate.
        """
        column = int(self.rng.integers(len(self.setup.seats)))
        name = list(self.setup.seats)[column]
        inputs = {seat: steps.inputs for seat, steps in team.items()}
        features, _, present = inputs[name]
        output = self._actor.network(features) * present
        inputs[name] = SeatInputs(
            features, self._actor.head.action(output, team[name].mask), present
        )
        value = self._critic(inputs.values())[:, column] * present[:, 0]
        return self._trainer.step_actor(output, value)


class CentralCritic(nn.Module):
    """The centralised Q-function, with an output for each of the learner's seats.

    It fits one team alone, so it is saved as a part of training, and not among the weights.
    """

    def __init__(
        self, setup: Setup, actors: Mapping[str, DeterministicActor], factory: NetworkFactory
    ) -> None:
        """`actors` has every seat of the team, in the order in which their inputs will come."""
        super().__init__()
        inputs = [x for each in actors.values() for x in (each.encode, each.head.width, 1)]
        self.body = factory.build(inputs, len(setup.seats), gain=0.1)
        seats = {**setup.seats, **setup.teammates}
        team = ", ".join(
            f"{name} ({spaces.brief(seats[name].observation_space)} -> "
            f"{spaces.brief(seats[name].action_space)})"
            for name in actors
        )
        self._purpose = f"{', '.join(setup.seats)} in the team {team}"

    def forward(self, inputs: Iterable[SeatInputs]) -> Tensor:
        value: Tensor = self.body(torch.cat([part for seat in inputs for part in seat], dim=1))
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


def shared_weights(seats: Iterable[Seat], weights: Mapping[str, Array]) -> dict[str, Array]:
    """The `Report.shared` of a member that plays these seats with these weights."""
    return {**weights, _SEATS: np.array([seat.index for seat in seats], np.int32)}


class TeammateModel:
    """A copy of the actor in another member's seat.

    It has the weights that the member shares. If there are none, or they are for another network,
    it learns to predict the seat's actions in the table, as in section 4.2 of Lowe et al. (2017).
    """

    def __init__(self, seat: Seat, actor: DeterministicActor, lr: float) -> None:
        self._seat, self.actor = seat, actor
        self._shapes = shapes(actor.network.state_dict())
        self._optimiser = Adam(actor.network, lr)
        self.training_state: dict[str, Stateful] = {
            f"teammate.{seat.index}": self,
            f"teammate_optimiser.{seat.index}": self._optimiser,
        }

    def follow(self, shared: Mapping[str, Mapping[str, Array]]) -> bool:
        """Copy the teammate's shared weights. Returns whether there were any that fit."""
        if weights := next(filter(self._fits, shared.values()), None):
            self.restore(weights)
        return weights is not None

    def imitate(self, steps: JointBatch) -> None:
        """Take a behaviour-cloning step."""
        features, action, present = steps.inputs
        error = self.actor.head.cloning_loss(self.actor.network(features), steps.mask, action)
        self._optimiser.minimise((error * present[:, 0]).mean())

    def _fits(self, offered: Mapping[str, Array]) -> bool:
        weights = {name: array for name, array in offered.items() if name != _SEATS}
        return shapes(weights) == self._shapes and self._seat.index in offered.get(_SEATS, ())

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self.actor.network.state_dict()) | self.actor.encode.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        checkpoints.fill(self.actor.network.state_dict(), state)
        self.actor.encode.restore(state)
