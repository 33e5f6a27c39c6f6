"""Self-play against a pool of a learner's past versions, which keeps strategies from cycling.

After Bansal et al., "Emergent complexity via multi-agent competition", 2018.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from marl import batch, spaces
from marl.agent import Agent, Decision, Lesson, Report, Setup
from marl.batch import Array, Batch
from marl.errors import InputError
from marl.learners.common.checkpoints import WEIGHTS, GeneratorState, pack, unpack
from marl.learners.settings.base import Settings
from marl.learners.settings.requirements import sides_held
from marl.replay.transitions import Transitions
from marl.rows import Rows
from marl.spaces import Space

POOL = "pool.safetensors"
_LEARNER = -1


def pooled_side(episode: Array, copies: int, share: float, sides: int) -> Array:
    """The side that a past version plays in each episode, or -1 for none; [rows].

    Pooled episodes are evenly spread, both across the copies and within each, and the sides take
    turns in them.
    """
    place = episode // copies + episode % copies
    earlier = np.floor(place * share)
    return np.where(np.floor((place + 1) * share) > earlier, earlier % sides, -1)


class SelfPlay(Agent):
    """Wraps a learner so that, in some episodes, a past version of it plays one side.

    Those moves never reach the learner's `remember`. They do enter its table, as a teammate's
    would, with the extras of the version that made them.
    """

    def __init__(
        self, setup: Setup, settings: Settings, build: Callable[[Setup, Settings], Agent]
    ) -> None:
        super().__init__(setup)
        self.settings, self._build = settings, build
        self._learner = build(setup, settings)
        self.lessons, self.view = self._learner.lessons, self._learner.view

        sides = sides_held(setup)
        self._sides = len(sides)
        self._side_of = {name: number for number, side in enumerate(sides) for name in side}
        self._names = {seat.index: name for name, seat in setup.seats.items()}
        self._rng = np.random.default_rng(setup.seed).spawn(1)[0]
        self._clear_pool()

    def _clear_pool(self) -> None:
        self._versions: dict[int, Agent] = {}
        """By the step at which each was frozen, oldest first."""
        # Each copy's episode, and the version that plays in it if it is pooled.
        self._episodes = np.full(self.setup.copies, -1, np.int64)
        self._opponents = np.full(self.setup.copies, _LEARNER, np.int64)

    @property
    def _pool(self) -> list[int]:
        """The versions that may begin an episode. An older one stays only to finish its own."""
        return list(self._versions)[-self.settings.pool :]

    def act(self, rows: Rows) -> Batch | Decision:
        self._learner.step = self.step
        if not self._versions or self.step >= max(self._versions) + self.settings.pool_every:
            self._add_version()
        self._choose_opponents(rows)
        pooled = self._is_pooled(rows.seat, rows.episode)
        if not pooled.any():
            return self._learner.act(rows)
        movers = np.where(pooled, self._opponents[rows.copy], _LEARNER)
        agents = {_LEARNER: self._learner, **self._versions}
        shares = {mover: movers == mover for mover in np.unique(movers).tolist()}
        answers = [(own, agents[mover].act(rows[own])) for mover, own in shares.items()]
        return _gather(answers, self.setup.seats[rows.seat].action_space, len(rows))

    def remember(self, transitions: Transitions) -> Report | None:
        self._learner.step = self.step
        own = ~self._is_pooled(self._names[transitions.seat[0]], transitions.episode)
        return self._learner.remember(transitions[own]) if own.any() else None

    def learn(self, lesson: Lesson) -> Report | None:
        self._learner.step = self.step
        return self._learner.learn(lesson)

    def finish_update(self) -> Report | None:
        return self._learner.finish_update()

    def _is_pooled(self, seat: str, episode: Array) -> Array:
        side = pooled_side(episode, self.setup.copies, self.settings.pool_share, self._sides)
        return np.asarray(side == self._side_of[seat])

    def _choose_opponents(self, rows: Rows) -> None:
        """Episodes that begin together share one opponent, so that it can act in batches."""
        begun = rows.copy[self._episodes[rows.copy] != rows.episode]
        if len(begun):
            self._episodes[rows.copy] = rows.episode
            lap, pool = self._episodes.max() // self.setup.copies, self._pool
            self._opponents[begun] = pool[lap % len(pool)]

    def _add_version(self) -> None:
        self._versions[self.step] = self._frozen(self._learner.save()[WEIGHTS])
        needed = {*self._pool, *self._opponents.tolist()}
        self._versions = {step: each for step, each in self._versions.items() if step in needed}

    def _frozen(self, weights: bytes) -> Agent:
        """A stochastic policy goes on sampling: it is harder to exploit, and gives its extras."""
        sampling = {"greedy": False} if hasattr(self.settings, "greedy") else {}
        # `default_rng` takes a generator as a seed, so all versions draw from the one we save.
        seed = cast(int, self._rng)
        setup = replace(self.setup, training=False, seed=seed)
        version = self._build(setup, self.settings.model_copy(update=sampling))
        version.load({WEIGHTS: weights})
        return version

    def save(self) -> Mapping[str, bytes]:
        files = self._learner.save()
        versions = {
            str(step): np.frombuffer(self._versions[step].save()[WEIGHTS], np.uint8)
            for step in self._pool
        }
        generator = GeneratorState(self._rng).state()
        return {**files, POOL: pack({**versions, **generator}, _digest(files))}

    def load(self, state: Mapping[str, bytes]) -> None:
        """Without a pool in the state, one starts from the weights that are loaded."""
        saved: dict[str, Array] = {}
        if POOL in state:
            saved, belongs_to = unpack(POOL, state[POOL])
            if belongs_to != _digest(state):
                raise InputError(f"{POOL} was not saved with these weights. Load them alone.")
        self._learner.load({name: data for name, data in state.items() if name != POOL})
        self._clear_pool()
        for step in sorted(map(int, filter(str.isdecimal, saved))):
            self._versions[step] = self._frozen(saved[str(step)].tobytes())
        if saved:
            GeneratorState(self._rng).restore(saved)


def _gather(answers: Sequence[tuple[Array, Batch | Decision]], space: Space, rows: int) -> Decision:
    """One decision from those for some rows each. An extra is NaN where it was not given."""
    actions, extras = spaces.zeros(space, rows), dict[str, Array]()
    for own, answer in answers:
        decision = answer if isinstance(answer, Decision) else Decision(answer)
        batch.put(actions, own, decision.actions)
        for name, values in decision.extras.items():
            if name not in extras:
                extras[name] = np.full((rows, *values.shape[1:]), np.nan, np.float32)
            extras[name][own] = values
    return Decision(actions, extras)


def _digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(files.get(WEIGHTS, b"")).hexdigest()
