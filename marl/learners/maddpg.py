"""MADDPG: Lowe et al., "Multi-agent actor-critic for mixed cooperative-competitive
environments", 2017.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.learners import losses, requirements
from marl.learners.actors import Actor
from marl.learners.bodies import Bodies
from marl.learners.checkpoints import Checkpointer
from marl.learners.joint_critic import CentralCritic, Move, Steps
from marl.learners.settings.deterministic import MADDPGSettings
from marl.learners.teammates import Teammate, offer
from marl.learners.trainer import Trainer
from marl.rows import Rows


class MADDPG(Agent):
    """One member of a team. Its actor sees its own seat, and its critic sees them all.

    Only training needs the critic, so the weights play with any teammates, or with none.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = MADDPGSettings.parse(setup.settings)
        self.view = settings.view()

        self._rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.relu_, self._rng)
        self._actor = Actor(setup, settings, bodies, self._rng)
        networks = {"actor": self._actor.network}
        self._checkpointer = Checkpointer(settings.algorithm, setup.seat, networks)
        if setup.training:
            self._prepare_training(bodies)

    def _prepare_training(self, bodies: Bodies) -> None:
        setup, settings = self.setup, self.settings
        self.lessons = settings.lessons()
        self._actors: dict[str, Actor] = {}
        self._teammates: dict[str, Teammate] = {}
        team = {**setup.seats, **setup.teammates}
        for name, seat in sorted(team.items(), key=lambda item: item[1].index):
            actor = self._actor
            if name in setup.teammates:
                requirements.numeric_observations(settings.algorithm, seat)
                requirements.bounded_or_discrete_actions(settings.algorithm, seat)
                actor = Actor(replace(setup, seats={name: seat}), settings, bodies, self._rng)
                self._teammates[name] = Teammate(seat, actor, settings.lr)
            self._actors[name] = actor
        self._critic = CentralCritic(setup, self._actors, bodies)
        self._trainer = Trainer(self._actor, self._critic, settings, self._rng)
        # The critic comes first, since it refuses another team before anything is changed.
        self._checkpointer.parts = {"critic": self._critic, **self._trainer.parts}
        for teammate in self._teammates.values():
            self._checkpointer.parts |= teammate.parts

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def learn(self, lesson: Lesson) -> Report:
        team = {
            name: Steps.read(actor, lesson.joint[name], lesson.present[name], self.setup.device)
            for name, actor in self._actors.items()
        }
        for name, teammate in self._teammates.items():
            teammate.follow(lesson.shared, team[name])
        metrics = {"critic_loss": self._update_critic(team), "actor_loss": self._update_actor(team)}
        self._trainer.follow(self.settings.tau)
        shared = offer(self.setup.seats.values(), self._trainer.target_actor.state())
        return Report(losses.finite_metrics(metrics), shared=shared)

    def _update_critic(self, team: Mapping[str, Steps]) -> Tensor:
        """For all the learner's seats at once, with their rows end to end."""
        own = [team[name] for name in self.setup.seats]
        reward = torch.cat([steps.reward for steps in own])
        discount = torch.cat([steps.discount for steps in own])
        present = torch.cat([steps.move.present[:, 0] for steps in own])
        with torch.no_grad():
            next_moves = [self._next_move(name, steps) for name, steps in team.items()]
            next_value = self._trainer.target_critic.network(next_moves)
        target = losses.td_target(reward, discount, next_value.T.flatten(), self.settings.gamma)
        value = self._critic(steps.move for steps in team.values()).T.flatten()
        return self._trainer.step_critic(losses.squared_error(value * present, target * present))

    def _next_move(self, name: str, steps: Steps) -> Move:
        actor = self._actors[name]
        network = actor.network if name in self._teammates else self._trainer.target_actor.network
        return steps.next_move(actor.head.action(network(steps.next_features), steps.next_mask))

    def _update_actor(self, team: Mapping[str, Steps]) -> Tensor:
        """For one of the learner's seats, while all the others act as they did in the table.

        Each seat earns lessons, so one a lesson gives each as many updates as it would have alone.
        """
        column = int(self._rng.integers(len(self.setup.seats)))
        name = list(self.setup.seats)[column]
        moves = {seat: steps.move for seat, steps in team.items()}
        features, _, present = moves[name]
        output = self._actor.network(features) * present
        moves[name] = Move(features, self._actor.head.action(output, team[name].mask), present)
        value = self._critic(moves.values())[:, column] * present[:, 0]
        return self._trainer.step_actor(output, value)

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        if not self._checkpointer.load(state) and self.setup.training:
            self._trainer.target_actor.follow(tau=1.0)
