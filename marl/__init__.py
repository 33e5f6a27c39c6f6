"""What an agent is written against: rows in, actions out, and lessons from a shared table."""

from marl import ratings
from marl.agent import Agent, Decision, Lesson, LessonRequest, Report, Setup
from marl.description import Seat
from marl.errors import ArenaError, InputError
from marl.experience.transitions import Transitions
from marl.experience.views import View
from marl.rows import Rows

__all__ = [
    "Agent",
    "ArenaError",
    "Decision",
    "InputError",
    "Lesson",
    "LessonRequest",
    "Report",
    "Rows",
    "Seat",
    "Setup",
    "Transitions",
    "View",
    "ratings",
]
