"""Settings of the learners with a stochastic actor."""

from pydantic import Field

from marl.learners.settings.base import Gamma, Settings


class PPOSettings(Settings):
    algorithm = "ppo"

    lr: float = Field(1e-3, gt=0, description="Adam's learning rate.")
    gamma: Gamma = 0.99
    gae_lambda: float = Field(0.95, ge=0, le=1, description="Decay of the advantage's trace.")
    rollout: int = Field(2_048, ge=1, description="Least transitions in a rollout, in all.")
    horizon: int = Field(16, ge=1, description="Least transitions in a rollout, per seat and copy.")
    epochs: int = Field(10, ge=1, description="Passes over each rollout.")
    batch_size: int = Field(256, ge=1, description="Transitions in a minibatch, at most.")
    clip: float = Field(0.2, gt=0, description="How far from 1 a probability ratio still counts.")
    value_weight: float = Field(0.5, ge=0, description="Weight of the critic's squared error.")
    entropy_weight: float = Field(0.01, ge=0, description="Weight of the policy's entropy.")
    max_grad_norm: float | None = Field(
        0.5, gt=0, description="Each network's gradient is clipped to this norm."
    )
    greedy: bool = Field(True, description="When not training, take the likeliest action.")
