"""The parts of a server that its web address shows."""

from dataclasses import dataclass

from marl_server.matches.registry import Matches
from marl_server.rpc.gate import Gate
from marl_server.tables import Tables
from marl_server.tournaments.registry import Tournaments
from marl_server.workers.pool import Pool


@dataclass(frozen=True)
class Holdings:
    pool: Pool
    tables: Tables
    matches: Matches
    tournaments: Tournaments
    gate: Gate
