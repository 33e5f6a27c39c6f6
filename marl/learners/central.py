"""What a central critic sees beyond a seat's own observation."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from marl.agent import Setup
from marl.batch import Array, Batch
from marl.experience.transitions import Transitions
from marl.learners.encoding import Encoder
from marl.rows import Rows


class Glimpses:
    """Stands in for the env's state: what the learner's other seats last observed in the episode.

    A seat's glimpse is taken when its row arrives. Pairing rows by move instead would, in a
    turn-based game, show the critic what the action led to, and so cancel the action's advantage.
    """

    def __init__(self, setup: Setup, encode: Encoder) -> None:
        self._seats, self._encode = setup.seats, encode
        self._places = {seat.index: place for place, seat in enumerate(setup.seats.values())}
        copies, seats = setup.copies, len(setup.seats)
        self.space = Box(-np.inf, np.inf, ((seats - 1) * encode.width,))
        """The features of the seats that follow, in a circle; zeros for one that has had no row."""
        # For each copy and seat: its latest row, and the glimpse that was taken then.
        self._episode = np.full((copies, seats), -1)
        self._features = np.zeros((copies, seats, encode.width), np.float32)
        self._glimpse = np.zeros((copies, seats, *self.space.shape), np.float32)

    def begin(self, rows: Rows) -> None:
        """Note each episode's first row, which no transition announces."""
        if first := rows[rows.move == 0]:
            place = self._places[self._seats[rows.seat].index]
            self._see(place, first.copy, first.episode, first.observation)

    def complete(self, transitions: Transitions) -> Transitions:
        """One seat's transitions, with glimpses as their states."""
        place, copy = self._places[transitions.seat[0]], transitions.copy
        state = self._glimpse[copy, place]
        self._see(place, copy, transitions.episode, transitions.next_observation)
        return replace(transitions, state=state, next_state=self._glimpse[copy, place])

    def _see(self, place: int, copy: Array, episode: Array, observation: Batch) -> None:
        self._episode[copy, place] = episode
        self._features[copy, place] = self._encode(observation).numpy(force=True)
        others = np.ix_(copy, np.roll(np.arange(len(self._places)), -place)[1:])
        current = self._episode[others] == episode[:, None]
        glimpse = self._features[others] * current[..., None]
        self._glimpse[copy, place] = glimpse.reshape(len(copy), -1)
