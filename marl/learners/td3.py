"""TD3: Fujimoto et al., "Addressing function approximation error in actor-critic methods", 2018."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common import losses
from marl.learners.common.deterministic import ActorTrainer, DeterministicActor
from marl.learners.common.encoding import tensor
from marl.learners.common.learner import Learner
from marl.learners.common.networks import Critic, GreedyActor, NetworkFactory
from marl.learners.settings.off_policy import TD3Settings
from marl.replay.transitions import Transitions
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
        self.encode.fit(lesson.transitions.observation)
        features = self.encode(lesson.transitions.observation)
        metrics = {"critic_loss": self._update_critics(features, lesson.transitions)}
        if self._delay.count_update():
            output = self._actor.network(features)
            value = self._critics[0](features, output.tanh())
            metrics["actor_loss"] = self._trainer.step_actor(output, value)
            self._trainer.update_targets(self.settings.tau)
        return Report(losses.finite_metrics(metrics))

    def _update_critics(self, features: Tensor, batch: Transitions) -> Tensor:
        reward, discount = (tensor(x, self.setup.device) for x in (batch.reward, batch.discount))
        next_value = self._next_value(self.encode.next(batch))
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        action = self._actor.head.encode_action(batch.action)
        first, second = (losses.squared_error(q(features, action), target) for q in self._critics)
        return self._trainer.step_critic((first + second) / 2)

    def _next_value(self, features: Tensor) -> Tensor:
        action = self._trainer.target_actor.network(features).tanh()
        noise = tensor(self.rng.normal(0, self.settings.target_sigma, action.shape), action.device)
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
