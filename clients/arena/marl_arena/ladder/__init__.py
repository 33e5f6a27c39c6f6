"""The `marl ladder` commands: a tournament that does not end, and that people hand bots in to."""

from marl_arena.ladder.host import Ladder, serve
from marl_arena.ladder.invitations import invite
from marl_arena.ladder.ranking import final, standings
from marl_arena.ladder.upload import submit

__all__ = ["Ladder", "final", "invite", "serve", "standings", "submit"]
