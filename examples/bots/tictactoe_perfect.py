"""Perfect tic-tac-toe: any of the moves that lead to the best result against best play."""

import random
from functools import cache

ROWS = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}]
COLUMNS = [{0, 3, 6}, {1, 4, 7}, {2, 5, 8}]
LINES = [*ROWS, *COLUMNS, {0, 4, 8}, {2, 4, 6}]


def act(observation, mask):
    planes = observation["observation"].reshape(9, 2).T
    mine, theirs = (frozenset(plane.nonzero()[0].tolist()) for plane in planes)
    _, moves = solve(mine, theirs)
    return random.choice(moves)


@cache
def solve(mine, theirs):
    """What the player to move can force (1, 0 or -1), and the moves that do."""
    if any(line <= theirs for line in LINES):
        return -1, []
    free = [square for square in range(9) if square not in mine | theirs]
    results = {square: -solve(theirs, mine | {square})[0] for square in free}
    best = max(results.values(), default=0)
    return best, [square for square in free if results[square] == best]


solve(frozenset(), frozenset())  # Think during start-up, while the move's clock is not running.
