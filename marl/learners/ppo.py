"""PPO: Schulman et al., "Proximal policy optimization algorithms", 2017.

With `magnet_weight` it is magnetic mirror descent, and the clip keeps its steps short: Sokota et
al., "A unified approach to reinforcement learning, quantal response equilibria, and two-player
zero-sum games", 2023.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from marl import batch
from marl.agent import Decision, Report, Setup
from marl.batch import Array, Batch
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState, Stateful
from marl.learners.common.critics import ValueFunction
from marl.learners.common.distributions import LOG_PROB, StochasticPolicy, policy_for
from marl.learners.common.encoding import Encoder, tensor
from marl.learners.common.learner import Learner
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.common.recurrent import RecurrentNetwork, RecurrentState
from marl.learners.common.rollout_buffer import Chunks, RolloutBuffer, continues
from marl.learners.settings.on_policy import PPOSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space

ACTOR_STATE, CRITIC_STATE = "actor_state", "critic_state"
"""The extras that hold the recurrent states in which a row was read."""


class PPO(Learner[PPOSettings]):
    """An on-policy stochastic actor and a separate critic, trained on their own rollouts."""

    def __init__(self, setup: Setup, settings: PPOSettings | None = None) -> None:
        settings = settings or PPOSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._actor = actor = PPOActor(setup, settings, self.encode, self.rng)
        critic = actor.build_critic()
        self.networks.update({"actor": actor.policy, "critic": critic})
        if setup.training:
            self._trainer = PPOTrainer(setup, settings, actor, critic)
            self.training_state = self._trainer.training_state

    def act(self, rows: Rows) -> Array | Decision:
        return self._actor.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self._actor.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def remember(self, transitions: Transitions) -> Report | None:
        return self._trainer.remember(transitions, self.step)


class RecurrentPolicy(nn.Module):
    """A recurrent network, whose outputs are the logits or means of `head`."""

    def __init__(self, space: Space, body: Callable[[int], RecurrentNetwork]) -> None:
        super().__init__()

        def identity(outputs: int) -> nn.Module:
            self.memory = body(outputs)
            return nn.Identity()

        self.head = policy_for(space, identity)


Policy = StochasticPolicy | RecurrentPolicy


def score(
    policy: Policy, features: Tensor, taken: Transitions, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """The log-probability of the chunks' actions, [rows], and the mean entropy."""
    if isinstance(policy, RecurrentPolicy):
        outputs = chunks.unroll(policy.memory, features, taken.extras[ACTOR_STATE])
        return policy.head.score(outputs, taken)
    return policy.score(features, taken)


class PPOActor:
    """The part of PPO that plays: a stochastic policy of what one seat has observed."""

    def __init__(
        self, setup: Setup, settings: PPOSettings, encode: Encoder, rng: np.random.Generator
    ) -> None:
        self._setup, self._settings, self.encode, self.rng = setup, settings, encode, rng
        self._factory = factory = NetworkFactory(setup, settings, torch.tanh_, rng)
        space, device = setup.seat.action_space, setup.device
        self.policy: Policy
        self.states: RecurrentState | None = None
        if settings.recurrent:
            policy = RecurrentPolicy(space, partial(factory.recurrent, [encode], gain=0.01))
            self.policy, self._head = policy.to(device), policy.head
            self.states = RecurrentState(setup, policy.memory)
        else:
            self._head = policy_for(space, partial(factory.build, [encode], gain=0.01))
            self.policy = self._head.to(device)

    def build_critic(self, *central: Encoder) -> ValueFunction:
        """A critic of the actor's features, and of the state if given its encoder."""
        is_recurrent = self._settings.recurrent and self._settings.recurrent_critic
        build = self._factory.recurrent if is_recurrent else self._factory.build
        return ValueFunction(build([self.encode, *central], 1), *central)

    @torch.no_grad()
    def act(self, rows: Rows) -> Array | Decision:
        features, before, after = self._read(rows)
        if self.states and after is not None:
            self.states.keep(rows, after)
        if self._settings.greedy and not self._setup.training:
            return self._head.likeliest(features, rows.mask)
        decision = self._head.sample(features, rows.mask, self.rng)
        if before is None or not self._setup.training:
            return decision
        return replace(decision, extras={**decision.extras, ACTOR_STATE: before.numpy(force=True)})

    @torch.no_grad()
    def probabilities(self, rows: Rows) -> Array:
        return self._head.probabilities(self._read(rows)[0], rows.mask)

    def greedy(self) -> GreedyActor:
        return GreedyActor(self.encode, self.states.network if self.states else self._head.body)

    def _read(self, rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The head's inputs and, with a memory, its states before and after the rows."""
        features = self.encode(rows.observation, self._setup.seats[rows.seat].index)
        if self.states is None:
            return features, None, None
        outputs, after = self.states.network.step(features, before := self.states.before(rows))
        return outputs, before, after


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
        self._magnet = TargetNetwork(self._actor) if settings.magnet_weight else None
        self._critic_states = RecurrentState(setup, critic.memory) if critic.memory else None
        optional = {
            "magnet": self._magnet,
            ACTOR_STATE: actor.states,
            CRITIC_STATE: self._critic_states,
        }
        self.training_state |= {name: part for name, part in optional.items() if part}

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
        settings, goes_on = self.settings, continues(rollout)
        advantage, returns = self._estimate(rollout, goes_on)
        # Not needed again, so not worth copying into every minibatch.
        rollout = replace(rollout, next_observation=None, next_mask=None, next_state=None)
        chunks = Chunks.of(goes_on, settings.chunk_length if settings.recurrent else 1)
        if self._magnet:
            log_ratio = rollout.extras[LOG_PROB] - self._log_prob(self._magnet, rollout, chunks)
            # As a penalty on the advantage, this gives the gradient of KL(policy ‖ magnet).
            advantage = advantage - settings.magnet_weight * log_ratio
        updates = [
            self._update(minibatch, rollout[rows], advantage[rows], returns[rows])
            for _ in range(settings.epochs)
            for minibatch, rows in self._minibatches(chunks[self._rng.permutation(len(chunks))])
        ]
        if self._magnet:
            self._magnet.polyak_update(settings.magnet_tau)
        means = {name: torch.stack([each[name] for each in updates]).mean() for name in updates[0]}
        return Report(losses.finite_metrics(means), updates=len(updates))

    def _update(
        self, chunks: Chunks, taken: Transitions, advantage: Array, returns: Array
    ) -> dict[str, Tensor]:
        settings, device = self.settings, self.setup.device
        features = self._encode(taken.observation, taken.seat)

        log_prob, entropy = score(self._actor, features, taken, chunks)
        log_ratio = log_prob - tensor(taken.extras[LOG_PROB], device)
        actor_loss = losses.clipped_surrogate(log_ratio, tensor(advantage, device), settings.clip)
        self._actor_optimiser.minimise(actor_loss - settings.entropy_weight * entropy)

        inputs = self._critic.inputs(features, taken.state)
        if memory := self._critic.memory:
            value = chunks.unroll(memory, inputs, taken.extras[CRITIC_STATE]).squeeze(1)
        else:
            value = self._critic(inputs)
        critic_loss = losses.squared_error(value, tensor(returns, device))
        self._critic_optimiser.minimise(settings.value_weight * critic_loss)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "entropy": entropy.detach(),
            "kl": losses.approximate_kl(log_ratio.detach()),
        }

    @torch.no_grad()
    def _estimate(self, rollout: Transitions, goes_on: Array) -> tuple[Array, Array]:
        """Standardised advantages, and the critic's normalised targets; [rows].

        Where a trajectory breaks, the value of its last observation stands for the rest. A
        recurrent critic's states are added to the rollout's extras.
        """
        gamma = self.settings.gamma
        now = partial(self._critic_inputs, rollout.observation, rollout.state, rollout.seat)
        then = partial(
            self._critic_inputs, rollout.next_observation, rollout.next_state, rollout.seat
        )
        after = None
        if self._critic_states:
            outputs, before, after = self._critic_states.follow(rollout, goes_on, now)
            rollout.extras[CRITIC_STATE] = before.numpy(force=True)
            value = self._critic.scale.to_env(outputs.squeeze(1))
        else:
            value = self._values(now, np.arange(len(rollout)))
        next_value = np.roll(value, -1)
        if len(breaks := np.flatnonzero(~goes_on & (rollout.discount > 0))):
            next_value[breaks] = self._values(then, breaks, after)
        td_error = rollout.reward + gamma * rollout.discount * next_value - value
        advantage = losses.gae(td_error, goes_on, gamma * self.settings.gae_lambda)
        return losses.standardise(advantage), self._critic.scale.fit(value + advantage)

    def _critic_inputs(self, observation: Batch, state: Batch, seat: Array, rows: Array) -> Tensor:
        features = self._encode(batch.take(observation, rows), seat[rows])
        return self._critic.inputs(features, batch.take(state, rows))

    def _values(
        self, read: Callable[[Array], Tensor], rows: Array, states: Tensor | None = None
    ) -> Array:
        """A minibatch at a time, since a rollout of frames may not fit in memory as floats."""
        outputs, memory = [], self._critic.memory
        for part in np.array_split(rows, math.ceil(len(rows) / self.settings.batch_size)):
            if memory and states is not None:
                state = states[tensor(part, states.device, torch.int64)]
                outputs.append(memory.step(read(part), state)[0].squeeze(1))
            else:
                outputs.append(self._critic(read(part)))
        return self._critic.scale.to_env(torch.cat(outputs))

    @torch.no_grad()
    def _log_prob(
        self, magnet: TargetNetwork[Policy], rollout: Transitions, chunks: Chunks
    ) -> Array:
        """Of the rollout's actions, under the magnet; [rows]."""
        parts = []
        for minibatch, rows in self._minibatches(chunks):
            taken = rollout[rows]
            features = self._encode(taken.observation, taken.seat)
            parts.append(score(magnet.network, features, taken, minibatch)[0])
        return torch.cat(parts).numpy(force=True)

    def _minibatches(self, chunks: Chunks) -> list[tuple[Chunks, Array]]:
        """Each with its rows. They are of even sizes, so no update rests on a few left over."""
        count = min(len(chunks), math.ceil(chunks.lengths.sum() / self.settings.batch_size))
        parts = (chunks[part] for part in np.array_split(np.arange(len(chunks)), count))
        return [(part, part.rows) for part in parts]
