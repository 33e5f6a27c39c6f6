"""The one place where rows become transitions. Teams and learners both use it."""

from collections.abc import Mapping

import numpy as np

from marl import batch, spaces
from marl.batch import Array, Batch
from marl.description import Seat
from marl.experience.transitions import Transitions
from marl.rows import Rows


class Assembler:
    """Pairs each of one seat's actions with the row that follows it.

    Call `observe` with each turn's rows, and then `acted` if any of them act. All that it keeps or
    returns is a copy, so the caller may write to its arrays.
    """

    def __init__(
        self,
        seat: Seat,
        copies: int,
        state_space: spaces.Space | None = None,
        extras: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """Transitions have the state if given its space, and `extras` even if none is given."""
        self._seat = seat
        # Each copy's latest acting row, and the answer to it.
        self._episode = np.full(copies, -1, np.int64)
        self._move = np.zeros(copies, np.int32)
        self._observation = spaces.zeros(seat.observation_space, copies)
        mask_shape = (copies, spaces.mask_size(seat.action_space))
        self._mask = np.zeros(mask_shape, bool) if seat.masked else None
        self._action = spaces.zeros(seat.action_space, copies)
        self._state = None if state_space is None else spaces.zeros(state_space, copies)
        self._extras = {
            name: np.full((copies, *shape), np.nan, np.float32)
            for name, shape in (extras or {}).items()
        }
        self._asked = np.zeros(0, np.int32)

    def observe(self, rows: Rows) -> Transitions:
        """The transitions that these rows complete. One whose predecessor is unknown gives none."""
        follows = (
            (self._episode[rows.copy] == rows.episode)
            & (self._move[rows.copy] + 1 == rows.move)
            & ~rows.void
        )
        found = np.flatnonzero(follows)
        copy = rows.copy[found]
        transitions = Transitions(
            seat=np.full(len(found), self._seat.index, np.int32),
            copy=copy,
            episode=self._episode[copy],
            move=self._move[copy],
            observation=batch.take(self._observation, copy),
            mask=batch.take(self._mask, copy),
            action=batch.take(self._action, copy),
            reward=rows.reward[found],
            discount=(~rows.terminated[found]).astype(np.float32),
            next_observation=batch.take(rows.observation, found),
            next_mask=batch.take(rows.mask, found),
            last=~rows.acts[found],
            extras=batch.take(self._extras, copy),
            state=batch.take(self._state, copy),
            next_state=None if self._state is None else batch.take(rows.state, found),
        )
        acting = rows.acting()
        self._asked = acting.copy.copy()
        self._episode[self._asked] = acting.episode
        self._move[self._asked] = acting.move
        batch.put(self._observation, self._asked, acting.observation)
        batch.put(self._mask, self._asked, acting.mask)
        batch.put(self._state, self._asked, acting.state)
        return transitions

    def acted(self, actions: Batch, extras: Mapping[str, Array]) -> None:
        """Note the answer to the acting rows that were last observed."""
        batch.put(self._action, self._asked, actions)
        for name, values in extras.items():
            if name not in self._extras:
                shape = (len(self._episode), *values.shape[1:])
                self._extras[name] = np.full(shape, np.nan, np.float32)
        for name, column in self._extras.items():
            column[self._asked] = extras.get(name, np.nan)
