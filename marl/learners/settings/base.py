"""The settings that several learners have."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from marl.agent import LessonRequest, Setup
from marl.errors import InputError, suggestion
from marl.replay.preprocessing import View

Widths = Annotated[
    tuple[PositiveInt, ...], Field(description="Widths of the hidden layers of each network.")
]
Side = Annotated[int, Field(ge=16, le=4096)]
Gamma = Annotated[float, Field(ge=0, le=1, description="Discount per move of the seat.")]
LearningRate = Annotated[float, Field(gt=0, description="Adam's learning rate.")]
Anneal = Annotated[bool, Field(description="Lower `lr` evenly to 0 over the match's steps.")]
Rate = Annotated[float, Field(gt=0, description="Lessons per transition that the learner adds.")]


def progress(step: int, steps: int | None) -> float:
    """The share of a match's budget of steps that has been played; 0 if it has none."""
    return min(1.0, step / steps) if steps else 0.0


class Settings(BaseModel):
    """What every learner has."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    algorithm: ClassVar[str]

    hidden: Widths = (64, 64)
    network: str | None = Field(
        None, description="`file.py:Name` of your own `torch.nn.Module`, instead of the layers."
    )
    normalise: bool = Field(
        True, description="Scale observations by their running mean and deviation."
    )
    compile: bool = Field(False, description="Run the networks through `torch.compile`.")
    init: str | None = Field(None, description="A run whose weights to start from.")
    resize: tuple[Side, Side] | None = Field(None, description="Images' new height and width.")
    greyscale: bool = Field(False, description="Make images grey.")
    frames: int = Field(
        1,
        ge=1,
        le=64,
        description="How many of the latest images are stacked; with none, observations.",
    )
    pool: int = Field(0, ge=0, description="How many of its past versions it plays against.")
    pool_every: int = Field(10_000, ge=1, description="Steps between one version and the next.")
    pool_share: float = Field(0.5, gt=0, le=1, description="Share of episodes against the pool.")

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
            if fault["type"] in ("missing", "too_long"):
                rule = "should be two numbers, as in [64,64]"
            raise InputError(
                f"{cls.algorithm} setting {name}={values[name]!r} is not allowed: it {rule}"
            ) from None

    def view(self) -> View | None:
        view = View(size=self.resize, greyscale=self.greyscale, frames=self.frames)
        return None if view == View() else view

    def lessons(self) -> LessonRequest | None:
        return None

    def agent_ids(self, setup: Setup) -> int:
        """The width of the one-hot seat that follows an observation's features, or 0."""
        return 0


class MemorySettings(Settings):
    """For a learner whose networks can have a memory, and can be told their seat."""

    recurrent: Literal["gru", "lstm", "custom"] | None = Field(
        None, description="A memory: `gru`, `lstm`, or `custom` if `network` has its own."
    )
    agent_id: bool = Field(False, description="Tell the networks their seat, one-hot.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        refusal = f"{cls.algorithm} with recurrent={settings.recurrent} needs"
        if settings.recurrent == "custom" and not settings.network:
            raise InputError(f"{refusal} your own recurrent module, as in network=file.py:Name")
        if settings.recurrent in ("gru", "lstm") and not settings.hidden:
            raise InputError(f"{refusal} a width for its memory, as in hidden=[64]")
        return settings

    def agent_ids(self, setup: Setup) -> int:
        """All the env's seats count, so that the weights play wherever they are seated."""
        held = 1 + max(seat.index for seat in (*setup.seats.values(), *setup.teammates.values()))
        return max(held, sum(map(len, setup.sides))) if self.agent_id else 0


class ReplaySettings(Settings):
    """For an off-policy learner, which samples its team's replay buffer."""

    batch_size: int = Field(256, ge=1, description="Transitions in a lesson.")
    rate: Rate = 0.25
    capacity: int = Field(200_000, ge=1, description="Rows that the team's table holds.")
    warmup: int = Field(1_000, ge=1, description="Rows added to the table before any lesson.")

    def lessons(self) -> LessonRequest:
        return LessonRequest(
            batch_size=self.batch_size, rate=self.rate, capacity=self.capacity, warmup=self.warmup
        )
