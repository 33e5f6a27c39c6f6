"""`load`: a trained policy, for use with no server and no env."""

import copy
import os
from typing import Any

import numpy as np

from marl import spaces
from marl.actions import conform
from marl.agent import Agent, Decision, Setup
from marl.batch import Array, Batch
from marl.description import Seat, select_seats
from marl.errors import InputError
from marl.replay.preprocessing import ImagePreprocessor
from marl.rows import Rows
from marl_arena.agents import names
from marl_arena.agents.builder import AgentBuilder
from marl_arena.runs.run import Run


def load(
    run: str | os.PathLike[str],
    seat: str | None = None,
    *,
    device: str = "cpu",
    trust: bool = False,
) -> "Policy":
    """The agent in one seat of RUN, or of RUN@STEP. `seat` is needed if the run has several agents.

    A run whose agent or network is the user's code is refused, unless `trust` is true.
    """
    checkpoint = Run.checkpoint_named_by(os.fspath(run))
    if seat is None:
        if len(checkpoint.agents) > 1:
            seats = ", ".join(checkpoint.env.seats)
            raise InputError(f"{run} has several agents. Give one of these as `seat`: {seats}.")
        seat = checkpoint.agents[0].seats[0]
    chosen = checkpoint.env.seats[select_seats([seat], list(checkpoint.env.seats))[0]]
    build = AgentBuilder(names.frozen(checkpoint), trusted=trust, own_process=False)
    setup = Setup(seats={chosen.name: chosen}, sides=checkpoint.env.sides, device=device)
    return Policy(build(setup), chosen)


def asking(seat: Seat, episode: Array, move: int, observation: Batch, mask: Array | None) -> Rows:
    """Rows that need an action and have no reward: one for each episode, in the first copies."""
    count = len(episode)
    return Rows(
        seat=seat.name,
        copy=np.arange(count, dtype=np.int32),
        episode=episode.astype(np.int64),
        move=np.full(count, move, np.int32),
        observation=observation,
        mask=mask,
        reward=np.zeros(count),
        terminated=np.zeros(count, bool),
        truncated=np.zeros(count, bool),
        void=np.zeros(count, bool),
        acts=np.ones(count, bool),
    )


class Policy:
    """A trained policy, from `load`. It plays one episode at a time: `reset` begins the next."""

    def __init__(self, agent: Agent, seat: Seat) -> None:
        self._agent, self._seat = agent, seat
        self._preprocess = ImagePreprocessor(agent.view, seat, copies=1) if agent.view else None
        self._episode = self._move = 0

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The action for one of the env's own observations. `mask` is by default the one in it."""
        rows = self._rows(observation, mask)
        self._move += 1
        rows = self._preprocess(rows) if self._preprocess else rows
        decision, space = self._agent.act(rows), self._seat.action_space
        actions = decision.actions if isinstance(decision, Decision) else decision
        return spaces.unstack(space, conform(space, actions, rows))[0]

    def probabilities(self, observation: Any, mask: Any = None) -> Array:
        """The chance of each discrete action, laid out as a mask is, if the policy samples.

        It is not a move: a policy with a memory remembers only what `act` is given.
        """
        rows = self._rows(observation, mask)
        rows = copy.deepcopy(self._preprocess)(rows) if self._preprocess else rows
        return np.asarray(self._agent.probabilities(rows)[0])

    def reset(self) -> None:
        """Begin a new episode. Only a policy with memory or stacked frames needs this."""
        self._episode, self._move = self._episode + 1, 0

    def _rows(self, observation: Any, mask: Any) -> Rows:
        seen, legal = self._observation(observation), self._mask(observation, mask)
        return asking(self._seat, np.array([self._episode]), self._move, seen, legal)

    def _observation(self, observation: Any) -> Any:
        space = self._seat.observation_space
        try:
            parts = zip(spaces.leaves(space), spaces.flatten(space, observation), strict=True)
            arrays = [(leaf, np.array([part], leaf.dtype)) for leaf, part in parts]
            if all(array.shape[1:] == leaf.shape for leaf, array in arrays):
                return spaces.nest(space, (array for _, array in arrays))
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError(f"seat {self._seat.name} needs one observation of {spaces.brief(space)}")

    def _mask(self, observation: Any, mask: Any) -> Any:
        size = spaces.mask_size(self._seat.action_space)
        if mask is None and self._seat.masked:
            inside = isinstance(observation, dict) and "action_mask" in observation
            mask = observation["action_mask"] if inside else np.ones(size)
        if mask is None:
            return None
        legal = np.hstack(mask).astype(bool)
        if legal.shape != (size,) or not legal.any():
            raise InputError(f"seat {self._seat.name} needs a mask of {size} with a legal action")
        return legal[None]
