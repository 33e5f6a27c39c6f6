"""Actors for deterministic policy gradients (DDPG, TD3, MADDPG), and their update steps."""

from typing import Generic, NamedTuple, Protocol, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from marl.agent import Setup
from marl.batch import Array
from marl.errors import InputError
from marl.learners.common.checkpoints import GeneratorState, Stateful
from marl.learners.common.distributions import CONTINUOUS
from marl.learners.common.encoding import (
    ILLEGAL_LOGIT,
    ActionScale,
    DiscreteLayout,
    Encoder,
)
from marl.learners.common.exploration import OrnsteinUhlenbeckNoise
from marl.learners.common.networks import GreedyActor, NetworkFactory
from marl.learners.common.optimisers import Adam, Network, TargetNetwork
from marl.learners.common.transfers import send, tensor
from marl.learners.settings.off_policy import DDPGSettings
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space

_NO_NOISE = np.zeros(0)


class Minibatch(NamedTuple):
    """A lesson of single transitions, on the device."""

    features: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_features: Tensor
    noise: Tensor

    @classmethod
    def send(
        cls,
        steps: Transitions,
        encode: Encoder,
        action: Array,
        device: str,
        noise: Array = _NO_NOISE,
    ) -> Self:
        """`action` is as a critic takes it, and `noise` is any that the update needs."""
        observed = encode.columns(steps.observation), encode.next_columns(steps)
        now, then, *plain = send((*observed, action, steps.reward, steps.discount, noise), device)
        taken, reward, discount, drawn = plain
        return cls(encode.features(now), taken, reward, discount, encode.features(then), drawn)


def gumbel_softmax(logits: Tensor, gumbel: Tensor) -> Tensor:
    """A one-hot draw that has the gradient of its softmax (Jang et al., 2017); [rows, choices]."""
    perturbed = logits + gumbel
    soft = perturbed.softmax(dim=1)
    hard = torch.zeros_like(soft).scatter_(1, perturbed.argmax(dim=1, keepdim=True), 1.0)
    return hard + (soft - soft.detach())


class ActionHead(Protocol):
    """Turns an actor's outputs into actions. Both are [rows, width] for a critic."""

    width: int

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        """A differentiable action, for a critic."""

    def encode_action(self, taken: Array) -> Array:
        """Actions that the env received, in the form that a critic takes."""

    def cloning_loss(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        """The behaviour-cloning loss of the outputs on these actions; [rows]."""

    def greedy(self, output: Tensor, rows: Rows) -> Array:
        """The greedy action, for the env."""

    def explore(self, output: Tensor, rows: Rows, noise: OrnsteinUhlenbeckNoise) -> Array:
        """An action with exploration noise, for the env."""


class TanhHead(ActionHead):
    """Continuous actions, squashed into the Box's bounds."""

    def __init__(self, space: Space) -> None:
        self._scale = ActionScale(space)
        self.width = self._scale.width

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        return output.tanh()

    def encode_action(self, taken: Array) -> Array:
        return self._scale.from_env(taken)

    def cloning_loss(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        return (output.tanh() - action).square().sum(dim=1)

    def greedy(self, output: Tensor, rows: Rows) -> Array:
        return self._scale.to_env(output.tanh().numpy(force=True))

    def explore(self, output: Tensor, rows: Rows, noise: OrnsteinUhlenbeckNoise) -> Array:
        return self._scale.to_env(output.tanh().numpy(force=True) + noise.draw(rows))


class GumbelHead(ActionHead):
    """Discrete actions by Gumbel-softmax. Logits are laid out as a mask is; actions are one-hot."""

    def __init__(self, space: Space, device: str, rng: np.random.Generator) -> None:
        self._layout, self._device, self._rng = DiscreteLayout(space), device, rng
        self.width = self._layout.width

    def action(self, output: Tensor, mask: Array | None) -> Tensor:
        gumbel = tensor(self._rng.gumbel(size=output.shape), self._device)
        parts = map(gumbel_softmax, self._logits(output, mask), self._logits(gumbel, None))
        return torch.cat(list(parts), dim=1)

    def encode_action(self, taken: Array) -> Array:
        return self._layout.one_hot(taken, "cpu").numpy()

    def cloning_loss(self, output: Tensor, mask: Array | None, action: Tensor) -> Tensor:
        log_probs = [part.log_softmax(dim=1) for part in self._logits(output, mask)]
        return -(action * torch.cat(log_probs, dim=1)).sum(dim=1)

    def greedy(self, output: Tensor, rows: Rows) -> Array:
        chosen = torch.stack([part.argmax(dim=1) for part in self._logits(output, rows.mask)], 1)
        return self._layout.to_env(chosen.numpy(force=True))

    def explore(self, output: Tensor, rows: Rows, noise: OrnsteinUhlenbeckNoise) -> Array:
        """A draw from the logits, which needs no other noise."""
        return self.greedy(self.action(output, rows.mask), rows)

    def probabilities(self, output: Tensor, mask: Array | None) -> Array:
        """Those with which `explore` draws."""
        parts = [part.softmax(dim=1) for part in self._logits(output, mask)]
        return torch.cat(parts, dim=1).numpy(force=True)

    def padded(self, output: Tensor) -> Tensor:
        return output[:, tensor(self._layout.columns, self._device, torch.int64)]

    def _logits(self, output: Tensor, mask: Array | None) -> tuple[Tensor, ...]:
        """Each part's masked logits. A mask that allows nothing, as at a time limit, is ignored."""
        if mask is not None:
            illegal = ~mask & mask.any(axis=1, keepdims=True)
            output = output.masked_fill(tensor(illegal, self._device, torch.bool), ILLEGAL_LOGIT)
        return torch.split(output, self._layout.counts, dim=1)


class DeterministicActor:
    """A policy with exploration noise: `encode`, then `network`, then `head`."""

    def __init__(
        self,
        setup: Setup,
        settings: DDPGSettings,
        encode: Encoder,
        factory: NetworkFactory,
        rng: np.random.Generator,
    ) -> None:
        space, device = setup.seat.action_space, setup.device
        self.encode = encode
        self.head = TanhHead(space) if isinstance(space, Box) else GumbelHead(space, device, rng)
        self.network = factory.build([self.encode], self.head.width, gain=0.01)
        theta = settings.theta if settings.noise == "ou" else 1.0
        self.noise = OrnsteinUhlenbeckNoise(
            setup.seats, (setup.copies, self.head.width), theta, settings.sigma, rng
        )
        self._explores = setup.training or not settings.greedy

    def act(self, rows: Rows) -> Array:
        with torch.no_grad():
            output = self.network(self.encode(rows.observation))
        if self._explores:
            return self.head.explore(output, rows, self.noise)
        return self.head.greedy(output, rows)

    @torch.no_grad()
    def probabilities(self, rows: Rows) -> Array:
        if not isinstance(self.head, GumbelHead):
            raise InputError(CONTINUOUS)
        return self.head.probabilities(self.network(self.encode(rows.observation)), rows.mask)

    def greedy(self) -> GreedyActor:
        head = self.head.padded if isinstance(self.head, GumbelHead) else torch.tanh
        return GreedyActor(self.encode, self.network, head)


class ActorTrainer(Generic[Network]):
    """The optimisers and target networks of a deterministic actor and its critic."""

    def __init__(
        self,
        actor: DeterministicActor,
        critic: Network,
        settings: DDPGSettings,
        rng: np.random.Generator,
    ) -> None:
        self._saturation_penalty = settings.saturation_penalty
        self.target_actor, self.target_critic = TargetNetwork(actor.network), TargetNetwork(critic)
        self.actor_optimiser = Adam(actor.network, settings.lr)
        self.critic_optimiser = Adam(
            critic,
            settings.critic_lr or 3 * settings.lr,
            weight_decay=settings.critic_weight_decay,
            max_grad_norm=settings.critic_max_grad_norm,
        )
        self.training_state: dict[str, Stateful] = {
            "generator": GeneratorState(rng),
            "noise": actor.noise,
            "target_actor": self.target_actor,
            "target_critic": self.target_critic,
            "actor_optimiser": self.actor_optimiser,
            "critic_optimiser": self.critic_optimiser,
        }

    def step_critic(self, loss: Tensor) -> Tensor:
        self.critic_optimiser.minimise(loss)
        return loss

    def step_actor(self, output: Tensor, value: Tensor) -> Tensor:
        """Maximise the critic's `value`, [rows], of the actor's `output`. Returns the loss."""
        # A saturated tanh or softmax has no gradient, so large outputs are penalised.
        loss = self._saturation_penalty * output.square().mean() - value.mean()
        self.actor_optimiser.minimise(loss)
        return loss

    def update_targets(self, tau: float) -> None:
        self.target_actor.polyak_update(tau)
        self.target_critic.polyak_update(tau)
