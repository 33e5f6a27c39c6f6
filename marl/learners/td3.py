"""TD3: Fujimoto et al., "Addressing function approximation error in actor-critic methods", 2018."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.deterministic import ActorTrainer, DeterministicActor, Minibatch
from marl.learners.common.learner import Learner
from marl.learners.common.networks import Critic, GreedyActor, NetworkFactory
from marl.learners.settings.off_policy import TD3Settings
from marl.rows import Rows


def smooth(action: Tensor, noise: Tensor, clip: float) -> Tensor:
    """Target policy smoothing: add clipped noise, within -1 to 1; all are [batch, width]."""
    return (action + noise.clamp(-clip, clip)).clamp(-1, 1)


class TD3(Learner[TD3Settings]):
    """DDPG with clipped double Q-learning, target policy smoothing and delayed policy updates."""

    def __init__(self, setup: Setup, settings: TD3Settings | None = None) -> None:
        settings = settings or TD3Settings.parse(setup.settings)
        super().__init__(setup, settings)
        factory = NetworkFactory(setup, settings, torch.relu_, self.rng)
        self._actor = actor = DeterministicActor(setup, settings, self.encode, factory, self.rng)
        inputs = (actor.encode, actor.head.width)
        self._critics = nn.ModuleList(Critic(factory.build(inputs, 1, gain=0.1)) for _ in range(2))
        self.networks.update({"actor": actor.network, "critic": self._critics})
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = ActorTrainer(actor, self._critics, settings, self.rng)
            self._delay = PolicyDelay(settings.policy_delay)
            self.training_state = self._trainer.training_state | {"delay": self._delay}

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def learn(self, lesson: Lesson) -> Report:
        steps = lesson.transitions
        self.encode.fit(steps.observation)
        action = self._actor.head.encode_action(steps.action)
        noise = self.rng.normal(0, self.settings.target_sigma, action.shape)
        batch = Minibatch.send(steps, self.encode, action, self.setup.device, noise)
        metrics = {"critic_loss": self._update_critics(batch)}
        if self._delay.count_update():
            output = self._actor.network(batch.features)
            value = self._critics[0](batch.features, output.tanh())
            metrics["actor_loss"] = self._trainer.step_actor(output, value)
            self._trainer.update_targets(self.settings.tau)
        return Report(losses.finite_metrics(metrics))

    def _update_critics(self, batch: Minibatch) -> Tensor:
        next_value = self._next_value(batch.next_features, batch.noise)
        target = losses.td_target(batch.reward, batch.discount, next_value, self.settings.gamma)
        values = (q(batch.features, batch.action) for q in self._critics)
        first, second = (losses.squared_error(value, target) for value in values)
        return self._trainer.step_critic((first + second) / 2)

    def _next_value(self, features: Tensor, noise: Tensor) -> Tensor:
        action = self._trainer.target_actor.network(features).tanh()
        action = smooth(action, noise, self.settings.target_clip)
        first, second = (q(features, action) for q in self._trainer.target_critic.network)
        return torch.minimum(first, second)


class PolicyDelay:
    """Counts the critics' updates, so that the actor is updated once in every `period`."""

    def __init__(self, period: int) -> None:
        self._period, self._updates = period, 0

    def count_update(self) -> bool:
        """Whether the actor is due an update."""
        self._updates += 1
        return self._updates % self._period == 0

    def state(self) -> Mapping[str, Array]:
        return {"asked": np.array(self._updates, np.int64)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._updates = int(state["asked"])
