"""A ladder's real scheduler and ratings, on made-up games between entrants of known strength.

`python -m tests.server.tournaments.simulation` prints the table in docs/ratings.md.
"""

from itertools import count
from statistics import fmean

import numpy as np
from scipy.stats import spearmanr

from marl.ratings.elo import ELO
from marl.ratings.games import Forfeit, Game
from marl.ratings.standings import assess
from marl_server.tournaments.formats import TournamentFormat
from marl_server.tournaments.scheduler import LadderScheduler, Scheduler
from tests.marl.ratings.results import DUEL

_AT_ONCE = 4
"""The blocks that a ladder on two cores books before it knows their results."""


class Simulation:
    """Each seat is paid its entrant's strength with Gumbel noise, as Bradley–Terry has it."""

    def __init__(self, elo, seed=0, format="duel", sides=DUEL, blocks=20):
        self.elo, self.games = dict(elo), []
        self.deterministic, self.crashing = set(), set()
        self.format = TournamentFormat(format, sides, sum(sides, ()))
        self.ladder = LadderScheduler(self.format, blocks, [])
        self.ladder.set_entrants(dict.fromkeys(elo, ()))
        self._generator, self._ids = np.random.default_rng(seed), count(1)

    def enter(self, name, elo):
        self.elo[name] = elo
        self.ladder.set_entrants(dict.fromkeys(self.elo, ()))

    def climb(self, most=10**9):
        """Play the ladder until it rests, or has played so many games more. Returns those."""
        before = len(self.games)
        while len(self.games) - before < most:
            for _ in range(_AT_ONCE):
                self.ladder.book(self.elo.keys() - self.ladder.entrants())
            if not self.ladder:
                break
            self.ladder.add(games := self._play(self.ladder))
            self.games += games
        return self.games[before : before + most]

    def round_robin(self, blocks):
        pairings = self.format.pairings(dict.fromkeys(self.elo, ()))
        return self._play(Scheduler(pairings, blocks, blocks, []))

    def correlation(self, games):
        """Spearman's, of the ranks in the standings with the true ones."""
        format = self.format
        standings = assess(format.format, format.sides, self.elo, games, intervals=False).standings
        assert {standing.group for standing in standings} == {0}
        return spearmanr([(-s.rank, self.elo[s.name]) for s in standings]).statistic

    def _play(self, scheduler):
        scheduled = scheduler.take_all_of(self.elo.keys())
        return [self._game(one.series, block) for one in scheduled for block in one.blocks]

    def _game(self, series, block):
        id, seats, noisy = next(self._ids), series.seats, not series.entrants <= self.deterministic
        return Game(
            id=id,
            pairing=series.pairing,
            block=block,
            block_size=series.block_size,
            seats=seats,
            returns={s: self.elo[seats[s]] / ELO + noisy * self._generator.gumbel() for s in seats},
            forfeits={s: Forfeit("crashed", "") for s in seats if seats[s] in self.crashing},
            digest=str(id if noisy else seats),
        )


def normal_field(entrants, spread, seed):
    strengths = np.random.default_rng([seed, 1]).normal(0, spread, entrants)
    return {f"bot {number}": elo for number, elo in enumerate(strengths.tolist())}


def compare(spread, seeds, shares, blocks=1):
    """The mean correlation of a round robin of 100, and of a ladder after shares of its games."""
    rows = []
    for seed in seeds:
        simulation = Simulation(normal_field(100, spread, seed), seed)
        everyone = simulation.round_robin(blocks)
        games = simulation.climb(int(max(shares) * len(everyone)))
        parts = [games[: int(share * len(everyone))] for share in shares]
        rows.append([simulation.correlation(some) for some in [everyone, *parts]])
    return [fmean(column) for column in zip(*rows, strict=True)]


if __name__ == "__main__":
    for spread in (200, 400, 600):
        print(spread, *(f"{mean:.4f}" for mean in compare(spread, range(10), (0.25, 0.5, 0.75))))
