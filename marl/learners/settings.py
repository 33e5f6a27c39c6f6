"""Each learner's settings, declared once: default, range and meaning."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from marl.agent import LessonRequest
from marl.errors import InputError, suggestion

Widths = Annotated[
    tuple[PositiveInt, ...], Field(description="Widths of the hidden layers of each network.")
]
Gamma = Annotated[float, Field(ge=0, le=1, description="Discount per move of the seat.")]


class Settings(BaseModel):
    """What the settings of all learners can do."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    algorithm: ClassVar[str]

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The defaults, overridden by `values`. Raises InputError for the first that is wrong."""
        for name in values:
            if name not in cls.model_fields:
                hint = suggestion(name, cls.model_fields)
                raise InputError(f"{cls.algorithm} has no setting {name!r}.{hint}")
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            rule = fault["msg"].removeprefix("Input ").replace("valid tuple", "list, as in [64,64]")
            raise InputError(
                f"{cls.algorithm} setting {name}={values[name]!r} is not allowed: it {rule}"
            ) from None

    def lessons(self) -> LessonRequest | None:
        return None


class ReplaySettings(Settings):
    """For a learner that takes lessons from its team's table."""

    batch_size: int = Field(256, ge=1, description="Transitions in a lesson.")
    rate: float = Field(0.25, gt=0, description="Lessons per transition that the learner adds.")
    capacity: int = Field(200_000, ge=1, description="Rows that the team's table holds.")
    warmup: int = Field(1_000, ge=1, description="Rows added to the table before any lesson.")

    def lessons(self) -> LessonRequest:
        return LessonRequest(
            batch_size=self.batch_size, rate=self.rate, capacity=self.capacity, warmup=self.warmup
        )


class DDPGSettings(ReplaySettings):
    algorithm = "ddpg"

    hidden: Widths = (64, 64)
    lr: float = Field(1e-3, gt=0, description="Adam's learning rate.")
    critic_lr: float | None = Field(None, gt=0, description="The critic's own, if not 3 × `lr`.")
    gamma: Gamma = 0.95
    tau: float = Field(0.05, gt=0, le=1, description="How far the targets move in an update.")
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


class PPOSettings(Settings):
    algorithm = "ppo"

    hidden: Widths = (64, 64)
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
