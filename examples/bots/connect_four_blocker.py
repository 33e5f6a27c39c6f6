"""Connect four: win if one move does, or else block, or else play anywhere."""

import random

DIRECTIONS = [(0, 1), (1, 0), (1, 1), (1, -1)]


def act(observation, mask):
    board = observation["observation"]  # [row from the top, column, mine or theirs]
    heights = board.sum(axis=(0, 2)).tolist()
    columns = mask.nonzero()[0].tolist()
    for player in (0, 1):
        discs = {(row, column) for row, column in zip(*board[:, :, player].nonzero(), strict=True)}
        for column in columns:
            if makes_four(discs, 5 - heights[column], column):
                return column
    return random.choice(columns)


def makes_four(discs, row, column):
    def run(down, right):
        length = 0
        while (row + down * (length + 1), column + right * (length + 1)) in discs:
            length += 1
        return length

    return any(run(down, right) + run(-down, -right) >= 3 for down, right in DIRECTIONS)
