"""What training adds to an actor and the critic that it climbs: optimisers and targets."""

from typing import Generic

import numpy as np
from torch import Tensor

from marl.learners.actors import Actor
from marl.learners.checkpoints import GeneratorState, Part
from marl.learners.optimisers import Adam, Network, Target
from marl.learners.settings.deterministic import DDPGSettings


class Trainer(Generic[Network]):
    def __init__(
        self, actor: Actor, critic: Network, settings: DDPGSettings, rng: np.random.Generator
    ) -> None:
        self._saturation_penalty = settings.saturation_penalty
        self.target_actor, self.target_critic = Target(actor.network), Target(critic)
        self._actor_optimiser = Adam(actor.network, settings.lr)
        self._critic_optimiser = Adam(
            critic,
            settings.critic_lr or 3 * settings.lr,
            weight_decay=settings.critic_weight_decay,
            max_grad_norm=settings.critic_max_grad_norm,
        )
        self.parts: dict[str, Part] = {
            "generator": GeneratorState(rng),
            "noise": actor.noise,
            "target_actor": self.target_actor,
            "target_critic": self.target_critic,
            "actor_optimiser": self._actor_optimiser,
            "critic_optimiser": self._critic_optimiser,
        }

    def step_critic(self, loss: Tensor) -> Tensor:
        self._critic_optimiser.minimise(loss)
        return loss

    def step_actor(self, output: Tensor, value: Tensor) -> Tensor:
        """Raise the value, [rows], of the actor's output, [rows, width]. Returns the loss."""
        # Far out on tanh or softmax there is no gradient, so an actor that strays there would stay.
        loss = self._saturation_penalty * output.square().mean() - value.mean()
        self._actor_optimiser.minimise(loss)
        return loss

    def follow(self, tau: float) -> None:
        """Move both targets this share of the way to their networks."""
        self.target_actor.follow(tau)
        self.target_critic.follow(tau)
