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
from typing import NamedTuple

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
from marl.learners.common.encoding import Encoder
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, TargetNetwork
from marl.learners.common.pipeline import OnPolicyLearner
from marl.learners.common.recurrent import RecurrentNetwork, RecurrentState
from marl.learners.common.rollout_buffer import (
    ACTOR_STATE,
    CRITIC_STATE,
    Chunks,
    RolloutBuffer,
    continues,
)
from marl.learners.common.transfers import select, send, tensor
from marl.learners.settings.on_policy import PPOSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space

_MOST_IMPORTANCE = 10.0


class PPO(OnPolicyLearner[PPOSettings]):
    """An on-policy stochastic actor and a separate critic, trained on their own rollouts."""

    def __init__(self, setup: Setup, settings: PPOSettings | None = None) -> None:
        settings = settings or PPOSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._actor = actor = PPOActor(setup, settings, self.encode, self.rng)
        critic = actor.build_critic()
        self.networks.update({"actor": actor.policy, "critic": critic})
        if setup.training:
            self._trainer = PPOTrainer(setup, settings, actor, critic)
            self.rollout, self.training_state = self._trainer.rollout, self._trainer.training_state

    def act(self, rows: Rows) -> Array | Decision:
        return self._actor.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self._actor.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def update(self, rollout: Transitions) -> Report:
        return self._trainer.update(rollout, self.step)


class RecurrentPolicy(nn.Module):
    """A recurrent network, whose outputs are the logits or means of `head`."""

    def __init__(self, space: Space, body: Callable[[int], RecurrentNetwork]) -> None:
        super().__init__()

        def identity(outputs: int) -> nn.Module:
            self.memory = body(outputs)
            return nn.Identity()

        self.head = policy_for(space, identity)


Policy = StochasticPolicy | RecurrentPolicy


class MinibatchIndex(NamedTuple):
    """Some chunks of a rollout."""

    chunks: Chunks
    rows: Array
    """The chunks' rows in the rollout."""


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
            self.policy, self.head = policy.to(device), policy.head
            self.states = RecurrentState(setup, policy.memory)
        else:
            self.head = policy_for(space, partial(factory.build, [encode], gain=0.01))
            self.policy = self.head.to(device)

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
            return self.head.likeliest(features, rows.mask)
        decision = self.head.sample(features, rows.mask, self.rng)
        if before is None or not self._setup.training:
            return decision
        return replace(decision, extras={**decision.extras, ACTOR_STATE: before.numpy(force=True)})

    @torch.no_grad()
    def probabilities(self, rows: Rows) -> Array:
        return self.head.probabilities(self._read(rows)[0], rows.mask)

    def greedy(self) -> GreedyActor:
        return GreedyActor(self.encode, self.states.network if self.states else self.head.body)

    def _read(self, rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The head's inputs and, with a memory, its states before and after the rows."""
        features = self.encode(rows.observation, self._setup.seats[rows.seat].index)
        if self.states is None:
            return features, None, None
        outputs, after = self.states.network.step(features, before := self.states.before(rows))
        return outputs, before, after


class PPOTrainer:
    """Runs PPO's epochs on each rollout.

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
        self._actor, self._head, self._critic = actor.policy, actor.head, critic
        self.rollout = RolloutBuffer(setup.seat, settings.rollout_size(setup), state_space)
        # Clipped together, the critic's large gradients would scale the actor's to nothing.
        self._actor_optimiser, self._critic_optimiser = (
            Adam(network, settings.lr, max_grad_norm=settings.max_grad_norm)
            for network in (self._actor, self._critic)
        )
        self.training_state: dict[str, Stateful] = {
            "generator": GeneratorState(self._rng),
            "rollout": self.rollout,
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

    def update(self, rollout: Transitions, step: int) -> Report:
        lr = self.settings.lr_at(step, self.setup.steps)
        self._actor_optimiser.lr = self._critic_optimiser.lr = lr
        central = self._critic.encode_state
        with (
            self._encode.fitting(rollout.observation),
            central.fitting(rollout.state) if central else nullcontext(),
        ):
            return self._improve(rollout)

    def _improve(self, rollout: Transitions) -> Report:
        """The rollout is encoded and sent once, and minibatches are gathered on the device."""
        settings, device, goes_on = self.settings, self.setup.device, continues(rollout)
        chunks = Chunks.of(goes_on, settings.chunk_length if settings.recurrent else 1)
        breaks = np.flatnonzero(~goes_on & (rollout.discount > 0))
        now = self._columns(rollout.observation, rollout.state, rollout.seat)
        ends, then = rollout[breaks], None
        if ends:
            then = self._columns(ends.next_observation, ends.next_state, ends.seat)
        now, then, taken = send((now, then, self._head.columns(rollout)), device)
        advantage, returns = self._estimate(rollout, goes_on, breaks, now, then)

        log_prob_under = partial(self._log_prob, rollout, chunks, now, taken)
        old, weight = rollout.extras[LOG_PROB], np.ones(())
        if self.setup.pipeline:
            # Older weights played. A clip around those would be half used up already, so it is
            # around the present ones, with an importance weight (Hilton et al., 2022).
            old, behaviour = log_prob_under(self._actor), old
            weight = np.exp(np.minimum(old - behaviour, math.log(_MOST_IMPORTANCE)))
        if self._magnet:
            # As a penalty on the advantage, this gives the gradient of KL(policy ‖ magnet).
            advantage -= settings.magnet_weight * (old - log_prob_under(self._magnet.network))

        minibatches = [
            minibatch
            for _ in range(settings.epochs)
            for minibatch in self._minibatches(chunks[self._rng.permutation(len(chunks))])
        ]
        targets = np.stack([old, weight * advantage, returns], axis=1)
        targets, rows = send((targets, tuple(each.rows for each in minibatches)), device)
        steps = [
            self._step(rollout, minibatch, *select((now, taken, targets), own))
            for minibatch, own in zip(minibatches, rows, strict=True)
        ]
        if self._magnet:
            self._magnet.polyak_update(settings.magnet_tau)
        with torch.no_grad():
            means = {name: torch.stack([each[name] for each in steps]).mean() for name in steps[0]}
        return Report(losses.finite_metrics(means), updates=len(steps))

    def _step(
        self,
        rollout: Transitions,
        minibatch: MinibatchIndex,
        seen: Batch,
        taken: Batch,
        targets: Tensor,
    ) -> dict[str, Tensor]:
        """One gradient step for each network."""
        settings, (observation, state) = self.settings, seen
        features = self._encode.features(observation)
        old_log_prob, advantage, returns = targets.unbind(dim=1)

        log_prob, entropy = self._score(self._actor, rollout, minibatch, features, taken)
        log_ratio = log_prob - old_log_prob
        actor_loss = losses.clipped_surrogate(log_ratio, advantage, settings.clip)
        self._actor_optimiser.minimise(actor_loss.sub(entropy, alpha=settings.entropy_weight))
        kl = losses.approximate_kl(log_ratio.detach())

        inputs = self._critic.inputs(features, state)
        if memory := self._critic.memory:
            states = rollout.extras[CRITIC_STATE][minibatch.chunks.starts]
            value = minibatch.chunks.unroll(memory, inputs, states).squeeze(1)
        else:
            value = self._critic(inputs)
        critic_loss = losses.squared_error(value, returns)
        self._critic_optimiser.minimise(settings.value_weight * critic_loss)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy, "kl": kl}

    def _score(
        self,
        policy: Policy,
        rollout: Transitions,
        minibatch: MinibatchIndex,
        features: Tensor,
        taken: Batch,
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of the minibatch's actions, [rows], and the mean entropy."""
        if isinstance(policy, RecurrentPolicy):
            states = rollout.extras[ACTOR_STATE][minibatch.chunks.starts]
            outputs = minibatch.chunks.unroll(policy.memory, features, states)
            return policy.head.score(outputs, taken)
        return policy.score(features, taken)

    @torch.no_grad()
    def _estimate(
        self, rollout: Transitions, goes_on: Array, breaks: Array, now: Batch, then: Batch
    ) -> tuple[Array, Array]:
        """Standardised advantages, and the critic's normalised targets; [rows].

        Where a trajectory `breaks`, the value of what is seen `then` stands for the rest. A
        recurrent critic's states are added to the rollout's extras.
        """
        gamma = self.settings.gamma
        index = partial(tensor, device=self.setup.device, dtype=torch.int64)
        last_states = None
        if self._critic_states:
            outputs, before, after = self._critic_states.follow(
                rollout, goes_on, lambda rows: self._critic_inputs(select(now, index(rows)))
            )
            rollout.extras[CRITIC_STATE] = before.numpy(force=True)
            value, last_states = self._critic.scale.to_env(outputs.squeeze(1)), after[index(breaks)]
        else:
            value = self._values(now, len(rollout))
        next_value = np.roll(value, -1)
        if len(breaks):
            next_value[breaks] = self._values(then, len(breaks), last_states)
        td_error = rollout.reward + gamma * rollout.discount * next_value - value
        advantage = losses.gae(td_error, goes_on, gamma * self.settings.gae_lambda)
        return losses.standardise(advantage), self._critic.scale.fit(value + advantage)

    def _columns(self, observation: Batch, state: Batch, seat: Array) -> Batch:
        return self._encode.columns(observation, seat), self._critic.columns(state)

    def _critic_inputs(self, seen: Batch) -> Tensor:
        observation, state = seen
        return self._critic.inputs(self._encode.features(observation), state)

    def _values(self, seen: Batch, rows: int, states: Tensor | None = None) -> Array:
        """A minibatch at a time, since a rollout of frames may not fit in memory as floats."""
        outputs, memory, size = [], self._critic.memory, self.settings.batch_size
        for part in (slice(start, start + size) for start in range(0, rows, size)):
            inputs = self._critic_inputs(batch.take(seen, part))
            if memory and states is not None:
                outputs.append(memory.step(inputs, states[part])[0].squeeze(1))
            else:
                outputs.append(self._critic(inputs))
        return self._critic.scale.to_env(torch.cat(outputs))

    @torch.no_grad()
    def _log_prob(
        self, rollout: Transitions, chunks: Chunks, seen: Batch, taken: Batch, policy: Policy
    ) -> Array:
        """Of the rollout's actions; [rows]."""
        parts = []
        for minibatch in self._minibatches(chunks):
            rows = slice(minibatch.rows[0], minibatch.rows[-1] + 1)
            features = self._encode.features(batch.take(seen[0], rows))
            parts.append(self._score(policy, rollout, minibatch, features, batch.take(taken, rows)))
        return torch.cat([log_prob for log_prob, _ in parts]).numpy(force=True)

    def _minibatches(self, chunks: Chunks) -> list[MinibatchIndex]:
        """They are of even sizes, so no update rests on a few left over."""
        count = min(len(chunks), math.ceil(chunks.lengths.sum() / self.settings.batch_size))
        parts = (chunks[part] for part in np.array_split(np.arange(len(chunks)), count))
        return [MinibatchIndex(part, part.rows) for part in parts]
