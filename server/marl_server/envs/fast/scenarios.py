"""The `Rules` of four particle envs. Their arguments have upstream's names and defaults."""

from collections.abc import Sequence

import numpy as np

from marl.batch import Array
from marl_server.envs.fast.particles import ZERO, Particles
from marl_server.envs.fast.physics import Contacts, glide, limit_speed, norm, squared_norm
from marl_server.envs.fast.streams import draw

_THRUST = 5.0


class Spread(Particles):
    """Agents cover as many landmarks, and pay for bumping into each other."""

    _RADIUS = 0.15
    _COVERED_WITHIN = 0.1

    def __init__(
        self,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        terminate_on_success: bool = False,
    ) -> None:
        super().__init__(N, N, max_cycles, continuous_actions)
        self._agents = N
        self._local_ratio = local_ratio
        self._ends_on_success = terminate_on_success
        self._contacts = Contacts([self._RADIUS] * N, movers=N)
        agents, landmarks = np.split(self._position.rows, [N])
        for seat, own in enumerate(agents):
            others = np.delete(agents, seat, axis=0)
            silence = np.full_like(others, ZERO)
            self._add_seat(self._velocity.rows[seat], own, (landmarks, own), (others, own), silence)

    def begin(self, seeds: Array) -> Array:
        _, fractions = draw(seeds, self._position.rows.size)
        return self._scatter(fractions)

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        position = self._position.of(state)
        agents = position[: self._agents]
        force = self._headings(actions) * _THRUST
        self._contacts.add_to(force, agents)
        glide(agents, self._velocity.of(state), force)

        distance = norm(agents[:, None] - position)  # [agents, bodies, copies]
        bumps = (distance[:, : self._agents] < 2 * self._RADIUS).sum(axis=1) - 1  # Not itself.
        gaps = distance[:, self._agents :].min(axis=0)
        # NumPy's own sum would add in an order that depends on the number of copies.
        reward = _blend(-sum(gaps), -bumps, self._local_ratio)
        if self._ends_on_success:
            return reward, gaps.max(axis=0) < self._COVERED_WITHIN
        return reward, _never(state)


class Tag(Particles):
    """Slow hunters, who come first, chase quick prey round obstacles."""

    _CATCH = 10.0
    _HUNTER_RADIUS, _PREY_RADIUS, _OBSTACLE_RADIUS = 0.075, 0.05, 0.2

    def __init__(
        self,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        terminate_on_success: bool = False,
    ) -> None:
        self._hunters, self._agents = num_adversaries, num_adversaries + num_good
        super().__init__(self._agents, num_obstacles, max_cycles, continuous_actions)
        self._ends_on_success = terminate_on_success
        kinds = [num_adversaries, num_good, num_obstacles]
        radii = np.repeat([self._HUNTER_RADIUS, self._PREY_RADIUS, self._OBSTACLE_RADIUS], kinds)
        self._contacts = Contacts(radii.tolist(), movers=self._agents)
        self._extent = np.repeat([1.0, 1.0, 0.9], kinds)[:, None, None]
        self._thrust = np.repeat([3.0, 4.0], kinds[:2])[:, None, None]
        self._top_speed = np.repeat([1.0, 1.3], kinds[:2])[:, None, None]
        agents, obstacles = np.split(self._position.rows, [self._agents])
        velocity = self._velocity.rows
        for seat, own in enumerate(agents):
            others = np.delete(np.arange(self._agents), seat)
            prey_velocity = velocity[others[others >= self._hunters]]
            around = (obstacles, own), (agents[others], own)
            self._add_seat(velocity[seat], own, *around, prey_velocity)

    def begin(self, seeds: Array) -> Array:
        _, fractions = draw(seeds, self._position.rows.size)
        return self._scatter(fractions, self._extent)

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        position, velocity = self._position.of(state), self._velocity.of(state)
        force = self._headings(actions) * self._thrust
        self._contacts.add_to(force, position)
        glide(position[: self._agents], velocity, force)
        limit_speed(velocity, self._top_speed)

        hunters, prey = position[: self._hunters], position[self._hunters : self._agents]
        touching = norm(prey[:, None] - hunters) < self._HUNTER_RADIUS + self._PREY_RADIUS
        catches = touching.sum(axis=1)  # [prey, copies]
        fine = _fine_for_straying(np.abs(prey))
        reward = np.empty((self._agents, state.shape[1]))
        reward[: self._hunters] = self._CATCH * catches.sum(axis=0)
        reward[self._hunters :] = self._CATCH * -catches - fine[:, 0] - fine[:, 1]
        return reward, catches.all(axis=0) if self._ends_on_success else _never(state)


class SpeakerListener(Particles):
    """A speaker that cannot move sees which of three landmarks a mute listener should reach."""

    _COLOURS = np.where(np.eye(3), 0.65, 0.15)
    _WORDS = 3

    def __init__(self, max_cycles: int = 25, continuous_actions: bool = False) -> None:
        super().__init__(2, 3, max_cycles, continuous_actions)
        self._goal = self._allot(2)
        self._colour = self._allot(3)
        self._said = self._allot(self._WORDS)
        listener, landmarks = self._position.rows[1], self._position.rows[2:]
        self._add_seat(self._colour.rows)
        self._add_seat(self._velocity.rows[1], (landmarks, listener), self._said.rows)

    def begin(self, seeds: Array) -> Array:
        goals, fractions = draw(seeds, self._position.rows.size, picks=1, choices=3)
        state = self._scatter(fractions)
        self._goal.of(state)[:] = _chosen(self._position.of(state)[2:], goals)[0]
        self._colour.of(state)[:] = self._COLOURS[goals[0]].T
        return state

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        speech, move = actions
        listener = self._position.of(state)[1:2]
        glide(listener, self._velocity.of(state)[1:], self._headings([move]) * _THRUST)
        self._said.of(state)[:] = self._utterance(speech, self._WORDS, moves=False)
        reward = -squared_norm(listener - self._goal.of(state))
        return reward.repeat(2, axis=0), _never(state)


class Reference(Particles):
    """Each of two agents sees which of three landmarks the other should reach, and can tell it."""

    _COLOURS = np.where(np.eye(3), 0.75, 0.25)
    _WORDS = 10

    def __init__(
        self, local_ratio: float = 0.5, max_cycles: int = 25, continuous_actions: bool = False
    ) -> None:
        super().__init__(2, 3, max_cycles, continuous_actions)
        self._local_ratio = local_ratio
        self._goal = self._allot(2, 2)  # By the agent that sees it, as is its colour.
        self._colour = self._allot(2, 3)
        self._said = self._allot(2, self._WORDS)
        agents, landmarks = np.split(self._position.rows, [2])
        for seat, own in enumerate(agents):
            colour, heard = self._colour.rows[seat], self._said.rows[1 - seat]
            self._add_seat(self._velocity.rows[seat], (landmarks, own), colour, heard)

    def begin(self, seeds: Array) -> Array:
        goals, fractions = draw(seeds, self._position.rows.size, picks=2, choices=3)
        state = self._scatter(fractions)
        self._goal.of(state)[:] = _chosen(self._position.of(state)[2:], goals)
        self._colour.of(state)[:] = self._COLOURS[goals].swapaxes(1, 2)
        return state

    def advance(self, state: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        agents = self._position.of(state)[:2]
        glide(agents, self._velocity.of(state), self._headings(actions) * _THRUST)
        for said, action in zip(self._said.of(state), actions, strict=True):
            said[:] = self._utterance(action, self._WORDS, moves=True)
        own = -norm(agents[::-1] - self._goal.of(state))
        return _blend((own[0] + own[1]) / 2, own, self._local_ratio), _never(state)


def _blend(shared: Array | float, own: Array, local_ratio: float) -> Array:
    return shared * (1.0 - local_ratio) + own * local_ratio


def _fine_for_straying(offset: Array) -> Array:
    """Nothing up to 0.9 from the centre, then linear up to 1, then exponential up to a cap."""
    near = np.maximum(offset - 0.9, 0) * 10
    far = np.minimum(np.exp(2 * offset - 2), 10)
    return np.where(offset < 1, near, far)


def _chosen(landmarks: Array, goals: Array) -> Array:
    """From [landmarks, 2, copies] and [goals, copies] to [goals, 2, copies]."""
    return np.take_along_axis(landmarks, goals[:, None], axis=0)


def _never(state: Array) -> Array:
    return np.zeros(state.shape[1], np.bool_)
