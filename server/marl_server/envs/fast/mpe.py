"""Four multi-agent particle envs (MPE), and the physics of soft discs that they share.

Collisions amplify the smallest difference, so every sum and product here is rounded as upstream
rounds it. Reordering them is not harmless. Vectors are [bodies, 2, copies]. The scenarios'
arguments have upstream's names and defaults.
"""

from collections.abc import Sequence

import numpy as np

from marl.batch import Array
from marl.envs.batched import TimeStep
from marl_server.envs.fast.seeding import draw

_TIME_STEP = 0.1
_VELOCITY_KEPT = 0.75
_STIFFNESS = 100.0
_SOFTNESS = 1e-3
MOVES = 5
"""Stay, left, right, down, up: a discrete action picks one, and a continuous one weighs them."""
_HEADINGS = np.array([[0.0, -1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, -1.0, 1.0]])
ZERO = 0
"""The row of a state that is always zero."""
_THRUST = 5.0


def squared_norm(vectors: Array) -> Array:
    """From [..., 2, copies] to [..., copies]."""
    squares = vectors * vectors
    total: Array = squares[..., 0, :] + squares[..., 1, :]
    return total


def norm(vectors: Array) -> Array:
    length: Array = np.sqrt(squared_norm(vectors))
    return length


def integrate(position: Array, velocity: Array, force: Array) -> None:
    """Integrate one step in place. A force changes the velocity now, and the position next step."""
    position += velocity * _TIME_STEP
    velocity *= _VELOCITY_KEPT
    velocity += force * _TIME_STEP


def limit_speed(velocity: Array, limit: Array) -> None:
    """In place. `limit` is [bodies, 1, 1]."""
    speed = norm(velocity)[:, None]
    np.copyto(velocity, velocity / np.maximum(speed, limit) * limit, where=speed > limit)


class Contacts:
    """The forces between solid bodies, of which the first `movers` can be pushed."""

    def __init__(self, radii: Sequence[float], movers: int) -> None:
        pairs = [(a, b) for a in range(movers) for b in range(a + 1, len(radii))]
        self._first, self._second = np.array(pairs, np.intp).reshape(-1, 2).T
        self._reach = (np.take(radii, self._first) + np.take(radii, self._second))[:, None]
        # A pair's force is computed once. These say where each mover finds its forces among those
        # and their opposites: a row for its first neighbour, one for its second, and so on.
        place = {pair: i for i, pair in enumerate(pairs + [(b, a) for a, b in pairs])}
        felt = [[place[a, b] for b in range(len(radii)) if b != a] for a in range(movers)]
        self._felt = np.array(felt, np.intp).T

    def add_to(self, force: Array, position: Array) -> None:
        apart = position.take(self._first, 0) - position.take(self._second, 0)
        distance = norm(apart)
        overlap = np.logaddexp(0, (self._reach - distance) / _SOFTNESS) * _SOFTNESS
        push = _STIFFNESS * apart / distance[:, None] * overlap[:, None]
        for from_neighbour in np.concatenate([push, -push]).take(self._felt, 0):
            force += from_neighbour


class Block:
    """Consecutive rows of a state that hold one quantity."""

    def __init__(self, start: int, shape: tuple[int, ...]) -> None:
        self.rows = start + np.arange(np.prod(shape)).reshape(shape)
        self._span = slice(start, start + self.rows.size)

    def of(self, state: Array) -> Array:
        """A view, as [*shape, copies]."""
        return state[self._span].reshape(*self.rows.shape, state.shape[1])


class Particles:
    """The part of `Rules` that is the same in every scenario. Agents come before landmarks."""

    truncates_when_terminal = False

    def __init__(self, agents: int, landmarks: int, time_limit: int, continuous: bool) -> None:
        self.time_limit: int | None = time_limit
        self._continuous = continuous
        self._features = ZERO + 1
        self._sights: list[tuple[Array, Array]] = []
        self._position = self._allot(agents + landmarks, 2)
        self._velocity = self._allot(agents, 2)

    def observe(self, state: Array, seats: Sequence[str]) -> TimeStep:
        observations = {}
        for seat, (rows, origins) in zip(seats, self._sights, strict=True):
            seen = state.take(rows, 0)
            seen -= state.take(origins, 0)
            observations[seat] = seen.T.astype(np.float32, order="C")
        return TimeStep(observations)

    def _allot(self, *shape: int) -> Block:
        block = Block(self._features, shape)
        self._features += block.rows.size
        return block

    def _add_seat(self, *sights: Array | tuple[Array, Array]) -> None:
        """Declare what the next seat observes: rows of the state, perhaps relative to others."""
        pairs = [sight if isinstance(sight, tuple) else (sight, ZERO) for sight in sights]
        columns = [np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs]
        rows, origins = np.concatenate(columns, axis=1)
        self._sights.append((rows, origins))

    def _scatter(self, fractions: Array, extent: Array | float = 1.0) -> Array:
        """A state with every body at rest, within ±extent. `fractions` is [2 * bodies, copies]."""
        state = np.zeros((self._features, fractions.shape[1]))
        position = self._position.of(state)
        position[:] = 2 * extent * fractions.reshape(position.shape) - extent
        return state

    def _forces(self, actions: Sequence[Array]) -> Array:
        """Where these agents push, as float64 [agents, 2, copies]."""
        chosen = np.array(actions)
        if not self._continuous:
            by_axis: Array = _HEADINGS.take(chosen % MOVES, axis=1)
            return by_axis.swapaxes(0, 1)
        weights = chosen.swapaxes(1, 2)
        # Upstream subtracts in the action's own precision, and widens only afterwards.
        heading: Array = weights[:, 2:MOVES:2] - weights[:, 1:MOVES:2]
        return heading.astype(np.float64, order="C")

    def _communication(self, action: Array, words: int, moves: bool) -> Array:
        """What an agent says, as [words, copies]. If it also moves, one action holds both."""
        if self._continuous:
            return action[:, -words:].T
        said: Array = np.arange(words)[:, None] == (action // MOVES if moves else action)
        return said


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
        force = self._forces(actions) * _THRUST
        self._contacts.add_to(force, agents)
        integrate(agents, self._velocity.of(state), force)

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
        force = self._forces(actions) * self._thrust
        self._contacts.add_to(force, position)
        integrate(position[: self._agents], velocity, force)
        limit_speed(velocity, self._top_speed)

        hunters, prey = position[: self._hunters], position[self._hunters : self._agents]
        touching = norm(prey[:, None] - hunters) < self._HUNTER_RADIUS + self._PREY_RADIUS
        catches = touching.sum(axis=1)  # [prey, copies]
        fine = _boundary_penalty(np.abs(prey))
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
        integrate(listener, self._velocity.of(state)[1:], self._forces([move]) * _THRUST)
        self._said.of(state)[:] = self._communication(speech, self._WORDS, moves=False)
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
        integrate(agents, self._velocity.of(state), self._forces(actions) * _THRUST)
        for said, action in zip(self._said.of(state), actions, strict=True):
            said[:] = self._communication(action, self._WORDS, moves=True)
        own = -norm(agents[::-1] - self._goal.of(state))
        return _blend((own[0] + own[1]) / 2, own, self._local_ratio), _never(state)


def _blend(shared: Array | float, own: Array, local_ratio: float) -> Array:
    return shared * (1.0 - local_ratio) + own * local_ratio


def _boundary_penalty(offset: Array) -> Array:
    """Nothing up to 0.9 from the centre, then linear up to 1, then exponential up to a cap."""
    near = np.maximum(offset - 0.9, 0) * 10
    far = np.minimum(np.exp(2 * offset - 2), 10)
    return np.where(offset < 1, near, far)


def _chosen(landmarks: Array, goals: Array) -> Array:
    """From [landmarks, 2, copies] and [goals, copies] to [goals, 2, copies]."""
    return np.take_along_axis(landmarks, goals[:, None], axis=0)


def _never(state: Array) -> Array:
    return np.zeros(state.shape[1], np.bool_)
