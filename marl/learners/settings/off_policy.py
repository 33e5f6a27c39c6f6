"""Settings of the off-policy learners: DDPG, TD3, MADDPG, SAC, DQN, VDN and QMIX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from marl.agent import LessonRequest
from marl.learners.settings.base import (
    Anneal,
    Gamma,
    LearningRate,
    MemorySettings,
    Rate,
    ReplaySettings,
    Widths,
)


class DDPGSettings(ReplaySettings):
    algorithm = "ddpg"

    lr: LearningRate = 1e-3
    critic_lr: float | None = Field(None, gt=0, description="The critic's own, if not 3 × `lr`.")
    gamma: Gamma = 0.95
    tau: float = Field(0.05, gt=0, le=1, description="Polyak averaging rate of the targets.")
    critic_weight_decay: float = Field(0.0, ge=0, description="L2 penalty on the critic.")
    critic_max_grad_norm: float | None = Field(
        None, gt=0, description="The critic's gradient is clipped to this norm."
    )
    saturation_penalty: float = Field(
        1e-3, ge=0, description="Weight of the actor's squared outputs, before tanh, in its loss."
    )
    noise: Literal["gaussian", "ou"] = Field(
        "gaussian", description="Exploration: independent draws, or Ornstein-Uhlenbeck."
    )
    sigma: float = Field(
        0.3, ge=0, description="Deviation of each draw of noise, where actions span -1 to 1."
    )
    theta: float = Field(0.15, gt=0, le=1, description="How far `ou` noise decays in a move.")
    greedy: bool = Field(True, description="When not training, act without noise.")


class TD3Settings(DDPGSettings):
    algorithm = "td3"

    rate: Rate = 0.5
    policy_delay: int = Field(
        2, ge=1, description="Updates of the critics for each of the actor and the targets."
    )
    target_sigma: float = Field(
        0.2, ge=0, description="Deviation of the noise on the target actor's actions."
    )
    target_clip: float = Field(0.5, ge=0, description="That noise is clipped to this size.")


class MADDPGSettings(DDPGSettings):
    algorithm = "maddpg"

    rate: Rate = 0.02

    def lessons(self) -> LessonRequest:
        return replace(super().lessons(), joint=True)


class SACSettings(ReplaySettings):
    algorithm = "sac"

    rate: Rate = 0.5
    lr: LearningRate = 3e-3
    gamma: Gamma = 0.98
    tau: float = Field(0.02, gt=0, le=1, description="Polyak averaging rate of the targets.")
    temperature: float = Field(0.2, gt=0, description="The first weight of entropy against reward.")
    target_entropy: float = Field(
        -1.0, le=0.69, description="What the temperature aims for, per number in an action."
    )
    greedy: bool = Field(True, description="When not training, take the mean and not a draw.")


class DQNSettings(MemorySettings, ReplaySettings):
    algorithm = "dqn"

    hidden: Widths = (128, 128)
    batch_size: int = Field(
        128, ge=1, description="Transitions in a lesson; or sequences, by default 32."
    )
    rate: Rate = 0.0625
    lr: LearningRate = 3e-3
    anneal: Anneal = True
    gamma: Gamma = 0.995
    n_step: int = Field(8, ge=1, le=100, description="Moves whose rewards a target adds up.")
    double: bool = Field(
        True, description="The network picks the next action, and the target network values it."
    )
    tau: float = Field(0.1, gt=0, le=1, description="Polyak averaging rate of the target.")
    epsilon: float = Field(1.0, ge=0, le=1, description="The first chance of a random action.")
    epsilon_decay: float = Field(
        2.5e-4, ge=0, description="How far that chance falls in an update."
    )
    epsilon_min: float = Field(0.05, ge=0, le=1, description="Where it stops falling.")
    priority_exponent: float = Field(
        0.0, ge=0, le=1, description="Rows are drawn by their error to this power; 0 is uniform."
    )
    importance_exponent: float = Field(
        0.4, ge=0, le=1, description="How much of the priorities' bias is undone at first."
    )
    max_grad_norm: float | None = Field(
        None, gt=0, description="The gradient is clipped to this norm."
    )
    sequence_length: int = Field(
        16, ge=1, le=1000, description="Moves of a sequence that are learnt from."
    )
    burn_in: int = Field(
        16, ge=0, le=1000, description="Moves before those, which only fill the memory."
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        if settings.lessons().sequence_length and "batch_size" not in values:
            return settings.model_copy(update={"batch_size": 32})
        return settings

    def lessons(self) -> LessonRequest:
        lessons = replace(super().lessons(), priority_exponent=self.priority_exponent)
        if self.recurrent:
            return replace(lessons, sequence_length=self.sequence_length, burn_in=self.burn_in)
        return replace(lessons, n_step=self.n_step, gamma=self.gamma)


class VDNSettings(DQNSettings):
    algorithm = "vdn"

    agent_id: bool = Field(True, description="Tell the networks their seat, one-hot.")
    rate: float = Field(0.05, gt=0, description="Lessons per step in which all the seats act.")
    lr: LearningRate = 1e-3
    gamma: Gamma = 0.95
    n_step: int = Field(1, ge=1, le=100, description="Moves whose rewards a target adds up.")
    tau: float = Field(0.02, gt=0, le=1, description="Polyak averaging rate of the targets.")
    max_grad_norm: float | None = Field(
        10.0, gt=0, description="The gradient is clipped to this norm."
    )

    reward_scale: float = Field(1.0, gt=0, description="Multiplies the team's reward.")

    def lessons(self) -> LessonRequest:
        """A joint table adds up no rewards, so a target of several moves needs sequences too."""
        length = self.sequence_length if self.recurrent or self.n_step > 1 else 0
        return replace(super().lessons(), joint=True, n_step=1, sequence_length=length)


class QMIXSettings(VDNSettings):
    algorithm = "qmix"

    mixer_width: int = Field(32, ge=1, description="Width of the mixing network's hidden layer.")
    hypernetwork: tuple[PositiveInt, ...] = Field(
        (64,), description="Widths of the hidden layers that turn the state into its weights."
    )
