"""PPO: Schulman et al., "Proximal policy optimization algorithms", 2017."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from marl import batch
from marl.agent import Agent, Decision, Report, Setup
from marl.batch import Array, Batch
from marl.experience.transitions import Transitions
from marl.learners import losses
from marl.learners.bodies import Bodies
from marl.learners.checkpoints import Checkpointer, GeneratorState
from marl.learners.encoding import tensor
from marl.learners.networks import Critic
from marl.learners.optimisers import Adam
from marl.learners.policies import LOG_PROB, policy_for
from marl.learners.rollout import Rollout, continues
from marl.learners.settings.stochastic import PPOSettings
from marl.rows import Rows


class PPO(Agent):
    """A stochastic actor and a separate critic, which learn from their own rollouts.

    An action's outcome may arrive after an update, as in a turn-based game. Its ratio is still
    right, because the probability that it had when it was taken travels with it.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = PPOSettings.parse(setup.settings)
        self.view = settings.view()

        self._rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.tanh_, self._rng)
        self._encode = bodies.encoder(setup.seat)
        self._actor = policy_for(
            setup.seat.action_space,
            lambda outputs: bodies.build([self._encode], outputs, gain=0.01),
        ).to(setup.device)
        self._critic = Critic(bodies.build([self._encode], 1))
        self._checkpointer = Checkpointer(
            settings.algorithm, setup.seat, {"actor": self._actor, "critic": self._critic}
        )
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        setup, settings = self.setup, self.settings
        self._rollout = Rollout(setup.seat)
        self._full = max(settings.rollout, settings.horizon * setup.copies * len(setup.seats))
        # Clipped together, the critic's large gradients would scale the actor's to nothing.
        self._actor_optimiser, self._critic_optimiser = (
            Adam(network, settings.lr, max_grad_norm=settings.max_grad_norm)
            for network in (self._actor, self._critic)
        )
        self._checkpointer.parts = {
            "generator": GeneratorState(self._rng),
            "rollout": self._rollout,
            "actor_optimiser": self._actor_optimiser,
            "critic_optimiser": self._critic_optimiser,
        }

    def act(self, rows: Rows) -> Array | Decision:
        with torch.no_grad():
            features = self._encode(rows.observation)
            if self.settings.greedy and not self.setup.training:
                return self._actor.likeliest(features, rows.mask)
            return self._actor.sample(features, rows.mask, self._rng)

    def remember(self, transitions: Transitions) -> Report | None:
        self._rollout.add(transitions)
        return self._improve(self._rollout.drain()) if len(self._rollout) >= self._full else None

    def _improve(self, rollout: Transitions) -> Report:
        advantage, returns = self._estimate(rollout)
        updates = [
            self._update(rollout[rows], advantage[rows], returns[rows])
            for _ in range(self.settings.epochs)
            for rows in self._minibatches(self._rng.permutation(len(rollout)))
        ]
        means = {name: torch.stack([each[name] for each in updates]).mean() for name in updates[0]}
        return Report(losses.finite_metrics(means), updates=len(updates))

    def _estimate(self, rollout: Transitions) -> tuple[Array, Array]:
        """Standardised advantages, and the critic's targets; [rows].

        Where a trajectory breaks, the value of its last observation stands for the rest.
        """
        gamma = self.settings.gamma
        value = self._values(rollout.observation, len(rollout))
        next_value = self._values(rollout.next_observation, len(rollout))
        td_error = rollout.reward + gamma * rollout.discount * next_value - value
        advantage = losses.gae(td_error, continues(rollout), gamma * self.settings.gae_lambda)
        return losses.standardise(advantage), value + advantage

    def _update(self, taken: Transitions, advantage: Array, returns: Array) -> dict[str, Tensor]:
        settings, device = self.settings, self.setup.device
        features = self._encode(taken.observation)

        log_prob, entropy = self._actor.score(features, taken)
        log_ratio = log_prob - tensor(taken.extras[LOG_PROB], device)
        actor_loss = losses.clipped_surrogate(log_ratio, tensor(advantage, device), settings.clip)
        self._actor_optimiser.minimise(actor_loss - settings.entropy_weight * entropy)

        critic_loss = losses.squared_error(self._critic(features), tensor(returns, device))
        self._critic_optimiser.minimise(settings.value_weight * critic_loss)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "entropy": entropy.detach(),
            "kl": losses.approximate_kl(log_ratio.detach()),
        }

    def _values(self, observation: Batch, rows: int) -> Array:
        """A minibatch at a time, since a rollout of frames may not fit in memory as floats."""
        with torch.no_grad():
            parts = (batch.take(observation, part) for part in self._minibatches(np.arange(rows)))
            return torch.cat([self._critic(self._encode(part)) for part in parts]).numpy(force=True)

    def _minibatches(self, rows: Array) -> list[Array]:
        """Of even sizes, so that no update rests on a few rows that were left over."""
        return np.array_split(rows, math.ceil(len(rows) / self.settings.batch_size))

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        self._checkpointer.load(state)
