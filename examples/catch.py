"""A game that is seen only as pixels: move the paddle under a falling ball.

marl train examples/configs/dqn_catch.toml

A catch pays 1 and a miss 0, so the mean return is the share of balls caught.
"""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

HEIGHT, WIDTH = 240, 256
ROWS, COLUMNS = 6, 16
CELL_HEIGHT, CELL_WIDTH = HEIGHT // ROWS, WIDTH // COLUMNS
REACH = 1  # The columns that the paddle covers on each side of its middle.
BALL, PADDLE = (255, 220, 60), (60, 160, 255)

# Left, stay or right, in each of four gears.
MOVES = [direction * gear for gear in (1, 2, 3, 4) for direction in (-1, 0, 1)]


class Catch(gymnasium.Env):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
        self.action_space = Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.ball = int(self.np_random.integers(COLUMNS))
        self.paddle = int(self.np_random.integers(REACH, COLUMNS - REACH))
        return self.render(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + MOVES[action], REACH), COLUMNS - 1 - REACH)
        self.row += 1
        landed = self.row == ROWS - 1
        caught = int(landed and abs(self.ball - self.paddle) <= REACH)
        return self.render(), float(caught), landed, False, {"caught": caught} if landed else {}

    def render(self):
        frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        cells = frame.reshape(ROWS, CELL_HEIGHT, COLUMNS, CELL_WIDTH, 3)
        cells[self.row, : CELL_HEIGHT // 2, self.ball] = BALL
        cells[-1, CELL_HEIGHT // 2 :, self.paddle - REACH : self.paddle + REACH + 1] = PADDLE
        return frame
