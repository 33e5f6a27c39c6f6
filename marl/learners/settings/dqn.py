"""Settings of the learner that acts on the values of its actions."""

from dataclasses import replace

from pydantic import Field

from marl.agent import LessonRequest
from marl.learners.settings.base import Anneal, Gamma, LearningRate, Rate, ReplaySettings, Widths


class DQNSettings(ReplaySettings):
    algorithm = "dqn"

    hidden: Widths = (128, 128)
    batch_size: int = Field(128, ge=1, description="Transitions in a lesson.")
    rate: Rate = 0.0625
    lr: LearningRate = 3e-3
    anneal: Anneal = True
    gamma: Gamma = 0.995
    n_step: int = Field(8, ge=1, le=100, description="Moves whose rewards a target adds up.")
    double: bool = Field(
        True, description="The network picks the next action, and the target network values it."
    )
    tau: float = Field(0.1, gt=0, le=1, description="How far the target moves in an update.")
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

    def lessons(self) -> LessonRequest:
        return replace(
            super().lessons(),
            priority_exponent=self.priority_exponent,
            n_step=self.n_step,
            gamma=self.gamma,
        )
