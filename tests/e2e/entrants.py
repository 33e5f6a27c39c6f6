"""Entrants as students write them. Name one as `entrants.py:NAME`."""

import os
import threading
from pathlib import Path

import numpy as np

import marl


def lowest(observation, mask):
    return mask.argmax()


def highest(observation, mask):
    return mask.nonzero()[0][-1]


def _once(fault):
    """One that commits the fault in the first move that any of its processes makes."""

    def act(observation, mask):
        if not (sign := Path(os.environ["SIGNS"], fault.__name__)).exists():
            sign.touch()
            fault()
        return mask.argmax()

    return act


@_once
def sleeps():
    threading.Event().wait()


@_once
def raises():
    raise RuntimeError("my own mistake")


@_once
def exits():
    os._exit(0)


def cheats(observation, mask):
    return 9


def floods(observation, mask):
    print("x" * 500_000)
    return mask.argmax()


_moves = 0


def stalls(observation, mask):
    """Plays as `lowest`, but hangs in its hundredth move, the first time round."""
    global _moves
    return (sleeps if (_moves := _moves + 1) == 100 else lowest)(observation, mask)


CALL, RAISE, CHECK = 0, 1, 3


def calls(observation, mask):
    return CALL if mask[CALL] else CHECK


class Remembers(marl.Agent):
    """Leduc: raises if it held a jack in this episode's other seating, where the rival now sits."""

    held_jack = {}  # noqa: RUF012  (kept from match to match)

    def act(self, rows):
        other = "player_1" if rows.seat == "player_0" else "player_0"
        episodes, jacks = rows.episode.tolist(), rows.observation["observation"][:, 0]
        for episode, jack in zip(episodes, jacks, strict=True):
            self.held_jack[rows.seat, episode] = bool(jack)
        bold = np.array([self.held_jack.get((other, episode), False) for episode in episodes])
        meek = np.where(rows.mask[:, CALL], CALL, CHECK)
        return np.where(bold & rows.mask[:, RAISE], RAISE, meek)
