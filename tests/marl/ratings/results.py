"""Made-up games, for the tests of what rates and reports them."""

from itertools import combinations, count, product

from marl.ratings.elo import ELO
from marl.ratings.games import Forfeit, Game

DUEL = (("player_0",), ("player_1",))
THREE = (("player_0",), ("player_1",), ("player_2",))
TAG = (("adversary_0", "adversary_1"), ("agent_0",))
TEAM = (("agent_0", "agent_1"),)

_ids = count()


def game(sides, names, returns, *, block=0, size=1, pairing=None, forfeits=(), digest=None):
    """`names` and `returns` are by seat, and `forfeits` are seat numbers."""
    seats = [seat for side in sides for seat in side]
    number = next(_ids)
    return Game(
        id=number,
        pairing=pairing or tuple(sorted(set(names))),
        block=block,
        block_size=size,
        seats=dict(zip(seats, names, strict=True)),
        returns=dict(zip(seats, returns, strict=True)) if returns else {},
        forfeits={seats[n]: Forfeit("crashed", "ZeroDivisionError") for n in forfeits},
        digest=str(number) if digest is None else f"{names} {returns} {digest}",
    )


def duel(a, b, scores, *, digest=None):
    """A game for each of a's scores, with the seats changing. Equal `digest`s repeat games."""
    games = []
    for n, score in enumerate(scores):
        names, paid = ((b, a), 1 - 2 * score) if n % 2 else ((a, b), 2 * score - 1)
        games.append(game(DUEL, names, (paid, -paid), block=n // 2, size=2, digest=digest))
    return games


def chase(hunter, prey, caught, block, **more):
    returns = None if caught is None else (caught, caught, -caught)
    return game(TAG, (hunter, hunter, prey), returns, block=block, pairing=(hunter, prey), **more)


def round_robin(elo, blocks, generator, *, draws=0.0, twins=0.0):
    """`draws` is the share of the possible draws; `twins`, of blocks whose games end alike."""
    games = []
    for a, b in combinations(elo, 2):
        mean = 1 / (1 + 10 ** ((elo[b] - elo[a]) / 400))
        drawn = 2 * draws * min(mean, 1 - mean)
        chances = [1 - mean - drawn / 2, drawn, mean - drawn / 2]
        scores = generator.choice([0, 0.5, 1], (blocks, 2), p=chances)
        alike = generator.random(blocks) < twins
        scores[alike, 1] = scores[alike, 0]
        games += duel(a, b, scores.ravel().tolist())
    return games


def _form(elo, name, generator):
    """Gumbel noise makes each two compare just as their ratings say."""
    return elo[name] / ELO + generator.gumbel()


def free_for_all(elo, blocks, generator):
    return [
        game(THREE, names, [_form(elo, name, generator) for name in names], block=block, size=3)
        for trio, block in product(combinations(elo, 3), range(blocks))
        for names in (trio[turn:] + trio[:turn] for turn in range(3))
    ]


def hunts(elo, preys, blocks, generator):
    return [
        chase(hunter, prey, _form(elo, hunter, generator) + ease, block)
        for hunter, (ease, prey), block in product(elo, enumerate(preys), range(blocks))
    ]


def cross_play(skill, blocks, generator):
    """Two partners return the sum of their skills, with noise."""
    return [
        game(TEAM, names, [skill[n] + generator.normal() for n in names], block=block, size=size)
        for names, block in product(product(skill, repeat=2), range(blocks))
        for size in [len(set(names))]
    ]
