"""The interfaces that agents and batched envs implement, and the data that they are given."""

from marl import ratings
from marl.agent import Agent, Decision, Lesson, LessonRequest, Report, Setup
from marl.description import Seat
from marl.envs.batched import BatchedEnv, TimeStep
from marl.errors import ArenaError, InputError
from marl.replay.preprocessing import View
from marl.replay.transitions import Transitions
from marl.rows import Rows

__all__ = [
    "Agent",
    "ArenaError",
    "BatchedEnv",
    "Decision",
    "InputError",
    "Lesson",
    "LessonRequest",
    "Report",
    "Rows",
    "Seat",
    "Setup",
    "TimeStep",
    "Transitions",
    "View",
    "ratings",
]
