"""Settings of the on-policy learners: PPO, MAPPO and A2C."""

from typing import Annotated

from pydantic import Field

from marl.agent import LessonRequest, Setup
from marl.learners.settings.base import (
    Anneal,
    Gamma,
    LearningRate,
    MemorySettings,
    Settings,
    progress,
)

Lambda = Annotated[float, Field(ge=0, le=1, description="Decay of the advantage's trace.")]
Rollout = Annotated[int, Field(ge=1, description="Least transitions in a rollout, in all.")]
Horizon = Annotated[
    int, Field(ge=1, description="Least transitions in a rollout, per seat and copy.")
]
Epochs = Annotated[int, Field(ge=1, description="Passes over each rollout.")]
Minibatch = Annotated[int, Field(ge=1, description="Transitions in a minibatch, at most.")]


class OnPolicySettings(Settings):
    """For an actor and a critic that can learn from their own rollouts."""

    lr: LearningRate = 1e-3
    anneal: Anneal = True
    gamma: Gamma = 0.99
    gae_lambda: Lambda = 0.95
    rollout: Rollout = 2_048
    horizon: Horizon = 16
    value_weight: float = Field(0.5, ge=0, description="Weight of the critic's squared error.")
    entropy_weight: float = Field(0.01, ge=0, description="Weight of the policy's entropy.")
    max_grad_norm: float | None = Field(
        0.5, gt=0, description="Each network's gradient is clipped to this norm."
    )
    greedy: bool = Field(True, description="When not training, take the likeliest action.")

    def rollout_size(self, setup: Setup) -> int:
        return max(self.rollout, self.horizon * setup.copies * len(setup.seats))

    def lr_at(self, step: int, steps: int | None) -> float:
        """The learning rate at this step of a match, which may have no budget of steps."""
        return self.lr * (1 - progress(step, steps)) if self.anneal else self.lr


class PPOSettings(MemorySettings, OnPolicySettings):
    algorithm = "ppo"

    value_weight: float = Field(
        0.5, ge=0, description="Scales the critic's loss, which its own Adam all but cancels."
    )
    epochs: Epochs = 10
    batch_size: Minibatch = 256
    clip: float = Field(0.2, gt=0, description="How far from 1 a probability ratio still counts.")
    chunk_length: int = Field(
        16, ge=1, description="With `recurrent`: the most moves that a gradient flows back through."
    )
    recurrent_critic: bool = Field(
        True, description="With `recurrent`: the critic has a memory too."
    )
    magnet_weight: float = Field(
        0.0, ge=0, description="Weight of the policy's KL divergence from the magnet."
    )
    magnet_tau: float = Field(
        0.05, ge=0, le=1, description="How far the magnet moves to the policy after a rollout."
    )


class MAPPOSettings(PPOSettings):
    algorithm = "mappo"

    lr: LearningRate = 3e-3
    gamma: Gamma = 0.95
    gae_lambda: Lambda = 0.8
    epochs: Epochs = 2
    batch_size: Minibatch = 1_024


class A2CSettings(OnPolicySettings):
    algorithm = "a2c"

    lr: LearningRate = 2e-3
    gae_lambda: Lambda = 1.0
    rollout: Rollout = 256
    horizon: Horizon = 4
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty on the network.")
    replay: bool = Field(False, description="Learn from the team's table, and not from rollouts.")
    batch_size: int = Field(256, ge=1, description="With `replay`: transitions in a lesson.")
    rate: float = Field(
        1 / 256, gt=0, description="With `replay`: lessons per transition that the learner adds."
    )
    capacity: int = Field(5_000, ge=1, description="With `replay`: rows that the table holds.")
    warmup: int = Field(1_000, ge=1, description="With `replay`: rows added before any lesson.")
    n_step: int = Field(16, ge=1, description="With `replay`: moves that a transition spans.")
    max_importance: float = Field(
        1.0, gt=0, description="With `replay`: importance weights are truncated at this."
    )

    def lessons(self) -> LessonRequest | None:
        """Without the extras, whose shapes depend on the seat."""
        if not self.replay:
            return None
        return LessonRequest(
            batch_size=self.batch_size,
            rate=self.rate,
            capacity=self.capacity,
            warmup=self.warmup,
            n_step=self.n_step,
            gamma=self.gamma,
        )
