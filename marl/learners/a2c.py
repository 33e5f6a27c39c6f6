"""A2C: Mnih et al., "Asynchronous methods for deep reinforcement learning", 2016, synchronously.

From replay, each row has the truncated importance weight of its first action.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from marl.agent import Decision, Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.checkpoints import GeneratorState
from marl.learners.common.critics import ValueNormaliser
from marl.learners.common.distributions import LOG_PROB, UNCLIPPED, policy_for
from marl.learners.common.encoding import ActionScale
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam
from marl.learners.common.pipeline import OnPolicyLearner
from marl.learners.common.rollout_buffer import RolloutBuffer, continues
from marl.learners.common.transfers import send
from marl.learners.settings.on_policy import A2CSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space


class A2C(OnPolicyLearner[A2CSettings]):
    """An actor-critic with a shared body. It updates once per rollout, or off-policy per lesson."""

    def __init__(self, setup: Setup, settings: A2CSettings | None = None) -> None:
        settings = settings or A2CSettings.parse(setup.settings)
        super().__init__(setup, settings)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._network = ActorCritic(
            setup.seat.action_space,
            lambda outputs: factory.build([self.encode], outputs, gain=0.01),
        ).to(setup.device)
        self._values = ValueNormaliser()
        self.networks.update({"network": self._network, "scale": self._values})
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        settings, seat = self.settings, self.setup.seat
        space = seat.action_space
        self._actions = ActionScale(space) if isinstance(space, Box) else None
        if request := settings.lessons():
            draw = {UNCLIPPED: (self._actions.width,)} if self._actions else {}
            self.lessons = replace(request, extras={LOG_PROB: (), **draw})
        self.rollout = RolloutBuffer(seat, settings.rollout_size(self.setup))
        self._optimiser = Adam(
            self._network,
            settings.lr,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        self.training_state = {
            "generator": GeneratorState(self.rng),
            "rollout": self.rollout,
            "optimiser": self._optimiser,
        }

    def act(self, rows: Rows) -> Array | Decision:
        with torch.no_grad():
            preferences, _ = self._network(self.encode(rows.observation))
            if self.settings.greedy and not self.setup.training:
                return self._network.policy.likeliest(preferences, rows.mask)
            return self._network.policy.sample(preferences, rows.mask, self.rng)

    def probabilities(self, rows: Rows) -> Array:
        with torch.no_grad():
            preferences, _ = self._network(self.encode(rows.observation))
            return self._network.policy.probabilities(preferences, rows.mask)

    def greedy_actor(self) -> GreedyActor:
        return GreedyActor(self.encode, self._network.body, lambda outputs: outputs[:, :-1])

    def remember(self, transitions: Transitions) -> Report | None:
        return None if self.settings.replay else super().remember(transitions)

    def update(self, rollout: Transitions) -> Report:
        with self.encode.fitting(rollout.observation):
            return self._update(rollout, continues(rollout))

    def learn(self, lesson: Lesson) -> Report:
        taken = self._with_draws(lesson.transitions)
        self.encode.fit(taken.observation)
        return self._update(taken, goes_on=np.zeros(len(taken), bool))

    def _update(self, taken: Transitions, goes_on: Array) -> Report:
        settings, device, encode = self.settings, self.setup.device, self.encode
        observed = encode.columns(taken.observation), encode.next_columns(taken)
        chosen = self._network.policy.columns(taken), taken.extras[LOG_PROB]
        now, then, action, behaviour = send((*observed, *chosen), device)
        preferences, value = self._network(encode.features(now))
        log_prob, entropy = self._network.policy.score(preferences, action)
        advantage, returns = self._estimate(taken, goes_on, value, encode.features(then))
        weight = self._importance(log_prob, behaviour)
        # With no behaviour probability there is no importance ratio, so drop negative advantages.
        advantage = np.where(np.isnan(taken.extras[LOG_PROB]), advantage.clip(min=0), advantage)

        gain, target = send((advantage, returns), device)
        actor_loss = -losses.weighted_mean(log_prob, weight * gain)
        critic_loss = losses.weighted_mean((value - target).square(), weight)
        entropy_loss = -settings.entropy_weight * entropy
        total_loss = actor_loss + settings.value_weight * critic_loss + entropy_loss
        self._optimiser.lr = settings.lr_at(self.step, self.setup.steps)
        self._optimiser.minimise(total_loss)
        metrics = {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "entropy_loss": entropy_loss,
            "total_loss": total_loss,
            "entropy": entropy,
        }
        return Report(losses.finite_metrics(metrics))

    def _estimate(
        self, taken: Transitions, goes_on: Array, outputs: Tensor, next_features: Tensor
    ) -> tuple[Array, Array]:
        """Advantages and the critic's targets, both on the critic's scale; [rows].

        They are not standardised: near convergence, that would only amplify the critic's noise.
        """
        gamma = self.settings.gamma
        with torch.no_grad():
            value, following = self._values.to_env(
                torch.stack([outputs, self._network(next_features)[1]])
            )
        td_error = taken.reward + gamma * taken.discount * following - value
        advantage = losses.gae(td_error, goes_on, gamma * self.settings.gae_lambda)
        returns = self._values.fit(value + advantage)
        return advantage / self._values.deviation, returns

    def _importance(self, log_prob: Tensor, behaviour: Tensor) -> Tensor:
        if not self.settings.replay:
            return torch.ones_like(log_prob)
        return losses.importance_weights(log_prob, behaviour, self.settings.max_importance)

    def _with_draws(self, taken: Transitions) -> Transitions:
        """Where a teammate stored no unclipped action, use the one that the env received."""
        if self._actions is None:
            return taken
        drawn = taken.extras[UNCLIPPED]
        drawn = np.where(np.isnan(drawn), self._actions.from_env(taken.action), drawn)
        return replace(taken, extras={**taken.extras, UNCLIPPED: drawn})


class ActorCritic(nn.Module):
    """A shared body, whose last output is the value. The others are the policy's."""

    def __init__(self, space: Space, body: Callable[[int], nn.Module]) -> None:
        super().__init__()

        def head(outputs: int) -> nn.Module:
            self.body = body(outputs + 1)
            return nn.Identity()

        self.policy = policy_for(space, head)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's logits or means, [rows, outputs], and normalised values, [rows]."""
        outputs = self.body(features)
        return outputs[:, :-1], outputs[:, -1]
