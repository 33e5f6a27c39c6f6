"""TD3: Fujimoto et al., "Addressing function approximation error in actor-critic methods", 2018."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from marl.agent import Agent, Lesson, Report, Setup
from marl.batch import Array
from marl.experience.transitions import Transitions
from marl.learners import losses
from marl.learners.actors import Actor
from marl.learners.bodies import Bodies
from marl.learners.checkpoints import Checkpointer
from marl.learners.encoding import tensor
from marl.learners.networks import Critic
from marl.learners.settings.deterministic import TD3Settings
from marl.learners.trainer import Trainer
from marl.rows import Rows


def smooth(action: Tensor, noise: Tensor, clip: float) -> Tensor:
    """A nearby action, at most `clip` away and still from -1 to 1; all are [batch, width]."""
    return (action + noise.clamp(-clip, clip)).clamp(-1, 1)


class TD3(Agent):
    """DDPG that trusts its critic less: it takes the lower of two, blurs them, and waits."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = TD3Settings.parse(setup.settings)
        self.view = settings.view()

        self._rng = rng = np.random.default_rng(setup.seed)
        bodies = Bodies(setup, settings, torch.relu_, rng)
        self._actor = actor = Actor(setup, settings, bodies, rng)
        inputs = (actor.encode, actor.head.width)
        self._critics = nn.ModuleList(Critic(bodies.build(inputs, 1, gain=0.1)) for _ in range(2))
        self._checkpointer = Checkpointer(
            settings.algorithm, setup.seat, {"actor": actor.network, "critic": self._critics}
        )
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = Trainer(actor, self._critics, settings, rng)
            self._delay = Delay(settings.policy_delay)
            self._checkpointer.parts = self._trainer.parts | {"delay": self._delay}

    def act(self, rows: Rows) -> Array:
        return self._actor.act(rows)

    def learn(self, lesson: Lesson) -> Report:
        features = self._actor.encode(lesson.transitions.observation)
        metrics = {"critic_loss": self._update_critics(features, lesson.transitions)}
        if self._delay.is_over():
            output = self._actor.network(features)
            value = self._critics[0](features, output.tanh())
            metrics["actor_loss"] = self._trainer.step_actor(output, value)
            self._trainer.follow(self.settings.tau)
        return Report(losses.finite_metrics(metrics))

    def _update_critics(self, features: Tensor, batch: Transitions) -> Tensor:
        reward, discount = (tensor(x, self.setup.device) for x in (batch.reward, batch.discount))
        next_value = self._next_value(self._actor.encode(batch.next_observation))
        target = losses.td_target(reward, discount, next_value, self.settings.gamma)
        action = self._actor.head.read(batch.action)
        first, second = (losses.squared_error(q(features, action), target) for q in self._critics)
        return self._trainer.step_critic((first + second) / 2)

    def _next_value(self, features: Tensor) -> Tensor:
        action = self._trainer.target_actor.network(features).tanh()
        noise = tensor(self._rng.normal(0, self.settings.target_sigma, action.shape), action.device)
        action = smooth(action, noise, self.settings.target_clip)
        first, second = (q(features, action) for q in self._trainer.target_critic.network)
        return torch.minimum(first, second)

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        if not self._checkpointer.load(state) and self.setup.training:
            self._trainer.follow(tau=1.0)


class Delay:
    """Is over at every `period`-th time of asking."""

    def __init__(self, period: int) -> None:
        self._period, self._asked = period, 0

    def is_over(self) -> bool:
        self._asked += 1
        return self._asked % self._period == 0

    def state(self) -> Mapping[str, Array]:
        return {"asked": np.array(self._asked, np.int64)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._asked = int(state["asked"])
