"""PPO: Schulman et al., "Proximal policy optimization algorithms", 2017."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from marl import batch
from marl.agent import Decision, Report, Setup
from marl.batch import Array, Batch
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState, Stateful
from marl.learners.common.critics import ValueFunction
from marl.learners.common.distributions import LOG_PROB, policy_for
from marl.learners.common.encoding import Encoder, tensor
from marl.learners.common.learner import Learner
from marl.learners.common.networks import NetworkFactory
from marl.learners.common.optimisers import Adam
from marl.learners.common.rollout_buffer import RolloutBuffer, continues
from marl.learners.settings.on_policy import PPOSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space


class PPO(Learner[PPOSettings]):
    """An on-policy stochastic actor and a separate critic, trained on their own rollouts."""

    def __init__(self, setup: Setup, settings: PPOSettings | None = None) -> None:
        settings = settings or PPOSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._actor = actor = PPOActor(setup, settings, self.encode, self.rng)
        critic = ValueFunction(actor.factory.build([actor.encode], 1))
        self.networks.update({"actor": actor.policy, "critic": critic})
        if setup.training:
            self._trainer = PPOTrainer(setup, settings, actor, critic)
            self.training_state = self._trainer.training_state

    def act(self, rows: Rows) -> Array | Decision:
        return self._actor.act(rows)

    def remember(self, transitions: Transitions) -> Report | None:
        return self._trainer.remember(transitions, self.step)


class PPOActor:
    """The part of PPO that plays: a stochastic policy of one seat's observation."""

    def __init__(
        self, setup: Setup, settings: PPOSettings, encode: Encoder, rng: np.random.Generator
    ) -> None:
        self.encode, self.rng = encode, rng
        self.factory = NetworkFactory(setup, settings, torch.tanh_, self.rng)
        self.policy = policy_for(
            setup.seat.action_space,
            lambda outputs: self.factory.build([self.encode], outputs, gain=0.01),
        ).to(setup.device)
        self._greedy = settings.greedy and not setup.training

    def act(self, rows: Rows) -> Array | Decision:
        with torch.no_grad():
            features = self.encode(rows.observation)
            if self._greedy:
                return self.policy.likeliest(features, rows.mask)
            return self.policy.sample(features, rows.mask, self.rng)


class PPOTrainer:
    """Collects rollouts, and runs PPO's epochs on each.

    An action's outcome may arrive after an update, as in a turn-based game. Its ratio is still
    right, because its log-probability is stored with it when it is taken.
    """

    def __init__(
        self,
        setup: Setup,
        settings: PPOSettings,
        actor: PPOActor,
        critic: ValueFunction,
        state_space: Space | None = None,
    ) -> None:
        """`state_space` is that of the transitions' state, if the critic reads it."""
        self.setup, self.settings = setup, settings
        self._rng, self._encode = actor.rng, actor.encode
        self._actor, self._critic = actor.policy, critic
        self._rollout = RolloutBuffer(setup.seat, state_space)
        self._full = settings.rollout_size(setup)
        # Clipped together, the critic's large gradients would scale the actor's to nothing.
        self._actor_optimiser, self._critic_optimiser = (
            Adam(network, settings.lr, max_grad_norm=settings.max_grad_norm)
            for network in (self._actor, self._critic)
        )
        self.training_state: dict[str, Stateful] = {
            "generator": GeneratorState(self._rng),
            "rollout": self._rollout,
            "actor_optimiser": self._actor_optimiser,
            "critic_optimiser": self._critic_optimiser,
        }

    def remember(self, transitions: Transitions, step: int) -> Report | None:
        self._rollout.add(transitions)
        if len(self._rollout) < self._full:
            return None
        lr = self.settings.lr_at(step, self.setup.steps)
        self._actor_optimiser.lr = self._critic_optimiser.lr = lr
        rollout, central = self._rollout.drain(), self._critic.encode_state
        with (
            self._encode.fitting(rollout.observation),
            central.fitting(rollout.state) if central else nullcontext(),
        ):
            return self._improve(rollout)

    def _improve(self, rollout: Transitions) -> Report:
        advantage, returns = self._estimate(rollout)
        # Not needed again, so not worth copying into every minibatch.
        rollout = replace(rollout, next_observation=None, next_mask=None, next_state=None)
        updates = [
            self._update(rollout[rows], advantage[rows], returns[rows])
            for _ in range(self.settings.epochs)
            for rows in self._minibatches(self._rng.permutation(len(rollout)))
        ]
        means = {name: torch.stack([each[name] for each in updates]).mean() for name in updates[0]}
        return Report(losses.finite_metrics(means), updates=len(updates))

    def _estimate(self, rollout: Transitions) -> tuple[Array, Array]:
        """Standardised advantages, and the critic's normalised targets; [rows].

        Where a trajectory breaks, the value of its last observation stands for the rest.
        """
        gamma, goes_on = self.settings.gamma, continues(rollout)
        value = self._values(rollout.observation, rollout.state, np.arange(len(rollout)))
        next_value = np.roll(value, -1)
        if len(breaks := np.flatnonzero(~goes_on & (rollout.discount > 0))):
            next_value[breaks] = self._values(rollout.next_observation, rollout.next_state, breaks)
        td_error = rollout.reward + gamma * rollout.discount * next_value - value
        advantage = losses.gae(td_error, goes_on, gamma * self.settings.gae_lambda)
        return losses.standardise(advantage), self._critic.scale.fit(value + advantage)

    def _update(self, taken: Transitions, advantage: Array, returns: Array) -> dict[str, Tensor]:
        settings, device = self.settings, self.setup.device
        features = self._encode(taken.observation)

        log_prob, entropy = self._actor.score(features, taken)
        log_ratio = log_prob - tensor(taken.extras[LOG_PROB], device)
        actor_loss = losses.clipped_surrogate(log_ratio, tensor(advantage, device), settings.clip)
        self._actor_optimiser.minimise(actor_loss - settings.entropy_weight * entropy)

        value = self._critic(features, taken.state)
        critic_loss = losses.squared_error(value, tensor(returns, device))
        self._critic_optimiser.minimise(settings.value_weight * critic_loss)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "entropy": entropy.detach(),
            "kl": losses.approximate_kl(log_ratio.detach()),
        }

    def _values(self, observation: Batch, state: Batch, rows: Array) -> Array:
        """A minibatch at a time, since a rollout of frames may not fit in memory as floats."""
        with torch.no_grad():
            outputs = [
                self._critic(self._encode(batch.take(observation, part)), batch.take(state, part))
                for part in self._minibatches(rows)
            ]
        return self._critic.scale.to_env(torch.cat(outputs))

    def _minibatches(self, rows: Array) -> list[Array]:
        """Of even sizes, so that no update rests on a few rows that were left over."""
        return np.array_split(rows, math.ceil(len(rows) / self.settings.batch_size))
