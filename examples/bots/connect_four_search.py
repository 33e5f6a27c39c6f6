"""Connect four: look four moves ahead for wins and losses, and otherwise favour the centre.

A player's discs are the bits of one integer: seven for each column, from the bottom up. The
seventh is always empty, so that no line runs on into the next column.
"""

import random

DEPTH = 4
CENTRE_FIRST = [3, 2, 4, 1, 5, 0, 6]


def act(observation, mask):
    board = observation["observation"]  # [row from the top, column, mine or theirs]
    mine, theirs = bits(board[:, :, 0]), bits(board[:, :, 1])
    values = {
        column: -search(theirs, mine | disc, DEPTH - 1, -DEPTH, DEPTH)
        for column, disc in moves(mine | theirs)
    }
    return max(values, key=lambda column: (values[column], 3 * random.random() - abs(column - 3)))


def search(mine, theirs, depth, alpha, beta):
    """Negamax with alpha-beta pruning. A sooner win is worth more."""
    if has_four(theirs):
        return -1 - depth
    if depth == 0 or not (options := moves(mine | theirs)):
        return 0
    for _, disc in options:
        alpha = max(alpha, -search(theirs, mine | disc, depth - 1, -beta, -alpha))
        if alpha >= beta:
            break
    return alpha


def moves(taken):
    """Each column that has room, and the bit where a disc would land."""
    heights = ((column, (taken >> 7 * column & 63).bit_length()) for column in CENTRE_FIRST)
    return [(column, 1 << 7 * column + height) for column, height in heights if height < 6]


def has_four(discs):
    for shift in (1, 6, 7, 8):
        pairs = discs & discs >> shift
        if pairs & pairs >> 2 * shift:
            return True
    return False


def bits(plane):
    rows, columns = plane.nonzero()
    return sum(1 << bit for bit in (7 * columns + 5 - rows).tolist())
