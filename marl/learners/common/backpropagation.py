"""DDPG's gradients worked out by hand, in NumPy, for small built-in MLPs on a CPU.

With small networks, torch spends more time on dispatching and recording operations than in them.
`ddpg.py` has the same losses for any network and device, and a test holds the two together.
"""

from typing import cast

import numpy as np
from torch import Tensor, nn

from marl.batch import Array
from marl.learners.common.deterministic import ActorTrainer
from marl.learners.common.encoding import Encoder
from marl.learners.common.losses import require_finite
from marl.learners.common.networks import MLP, Critic
from marl.learners.settings.off_policy import DDPGSettings
from marl.replay.transitions import Transitions

_WIDEST = 128
"""Wider layers spend their time in products, which torch can share among threads."""


class NumPyMLP:
    """A ReLU `MLP`, through views of its weights. It keeps the activations of its latest call."""

    def __init__(self, network: nn.Module) -> None:
        parameters = list(network.parameters())
        self._weights, self._biases = (
            [parameter.detach().numpy() for parameter in parameters[i::2]] for i in (0, 1)
        )
        self._gradients = [cast(Tensor, p.grad).numpy() for p in parameters if p.requires_grad]
        self._inputs: list[Array] = []

    def __call__(self, features: Array) -> Array:
        self._inputs = []
        for weight, bias in zip(self._weights, self._biases, strict=True):
            if self._inputs:
                np.maximum(features, np.zeros_like(features), out=features)  # Quicker than with 0.
            self._inputs.append(features)
            features = features @ weight.T
            features += bias
        return features

    def fill_gradients(self, gradient: Array) -> None:
        """Set the parameters' gradients, given the outputs'."""
        ones = np.ones(len(gradient), np.float32)
        for layer in reversed(range(len(self._weights))):
            np.matmul(gradient.T, self._inputs[layer], out=self._gradients[2 * layer])
            np.matmul(ones, gradient, out=self._gradients[2 * layer + 1])
            if layer:
                gradient = self._back_through(layer, gradient)

    def input_gradient(self, gradient: Array) -> Array:
        """The inputs' gradient, given the outputs'."""
        for layer in reversed(range(len(self._weights))):
            gradient = self._back_through(layer, gradient)
        return gradient

    def _back_through(self, layer: int, gradient: Array) -> Array:
        """Through a layer, and any ReLU before it."""
        earlier: Array = np.dot(gradient, self._weights[layer])  # `@` is slow with one output.
        if layer:
            earlier *= self._inputs[layer] > 0
        return earlier


class NumPyDDPG:
    """Takes the critic's step and then the actor's, with the trainer's optimisers and targets."""

    def __init__(
        self,
        settings: DDPGSettings,
        encode: Encoder,
        actor: nn.Module,
        critic: Critic,
        trainer: ActorTrainer[Critic],
    ) -> None:
        self._settings, self._encode, self._trainer = settings, encode, trainer
        self._actor, self._critic = NumPyMLP(actor), NumPyMLP(critic)
        self._target_actor = NumPyMLP(trainer.target_actor.network)
        self._target_critic = NumPyMLP(trainer.target_critic.network)

    @staticmethod
    def suits(settings: DDPGSettings, actor: nn.Module, device: str) -> bool:
        is_small = isinstance(actor, MLP) and max(settings.hidden, default=0) <= _WIDEST
        return is_small and device == "cpu" and not settings.compile

    @np.errstate(all="ignore")  # An overflow is reported as a loss that has diverged.
    def update(self, steps: Transitions, action: Array) -> dict[str, float]:
        """`action` is on the network's scale. Returns the losses."""
        features = self._encode(steps.observation).numpy()
        critic_loss = self._update_critic(features, action, steps)
        actor_loss = self._update_actor(features)
        return require_finite({"critic_loss": critic_loss, "actor_loss": actor_loss})

    def _update_critic(self, features: Array, action: Array, steps: Transitions) -> float:
        following = self._encode.next(steps).numpy()
        next_value = self._target_critic(_beside(following, np.tanh(self._target_actor(following))))
        target = steps.reward + self._settings.gamma * steps.discount * next_value[:, 0]
        error = self._critic(_beside(features, action)) - target[:, None].astype(np.float32)
        self._critic.fill_gradients(2 / len(error) * error)
        self._trainer.critic_optimiser.step()
        return float(np.vdot(error, error)) / len(error)

    def _update_actor(self, features: Array) -> float:
        action = np.tanh(output := self._actor(features))
        value = self._critic(_beside(features, action))
        by_inputs = self._critic.input_gradient(np.full_like(value, -1 / len(value)))
        penalty = self._settings.saturation_penalty / output.size
        by_output = by_inputs[:, features.shape[1] :] * (1 - action * action) + 2 * penalty * output
        self._actor.fill_gradients(by_output)
        self._trainer.actor_optimiser.step()
        return penalty * float(np.vdot(output, output)) - float(value.sum()) / len(value)


def _beside(features: Array, action: Array) -> Array:
    return np.concatenate([features, action], axis=1, dtype=np.float32)
