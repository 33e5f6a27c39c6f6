"""MAPPO: Yu et al., "The surprising effectiveness of PPO in cooperative multi-agent games"."""

from dataclasses import replace
from functools import partial

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from marl.agent import Decision, Report, Setup
from marl.batch import Array
from marl.learners.common.encoding import Encoder
from marl.learners.common.learner import CentralNetworkState
from marl.learners.common.networks import GreedyActor
from marl.learners.common.pipeline import OnPolicyLearner
from marl.learners.ppo import PPOActor, PPOTrainer
from marl.learners.settings.on_policy import MAPPOSettings
from marl.learners.settings.requirements import is_readable
from marl.replay.preprocessing import View
from marl.replay.transitions import Transitions
from marl.rows import Rows


class MAPPO(OnPolicyLearner[MAPPOSettings]):
    """PPO with parameter sharing, and a centralised critic of the state and the observation.

    The critic's shape depends on the match, so it is no part of the weights: they play anywhere.
    """

    def __init__(self, setup: Setup, settings: MAPPOSettings | None = None) -> None:
        settings = settings or MAPPOSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._actor = PPOActor(setup, settings, self.encode, self.rng)
        self._central_inputs: CentralInputs | None = None
        self.networks.update({"actor": self._actor.policy})
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        setup, actor = self.setup, self._actor
        space = setup.state_space if is_readable(setup.state_space) else None
        if space is None and len(setup.seats) > 1 and is_readable(setup.seat.observation_space):
            self._central_inputs = CentralInputs(setup, self.view)
            space = self._central_inputs.space
        encoder = partial(Encoder, device=setup.device, normalise=self.settings.normalise)
        central = [] if space is None else [encoder(space, what="state")]
        critic = actor.build_critic(*central)
        self._trainer = PPOTrainer(setup, self.settings, actor, critic, space)
        self.rollout = self._trainer.rollout
        # The critic comes first, so that nothing has changed if it is refused.
        saved = CentralNetworkState("mappo's critic", critic, critic.encode_state)
        self.training_state = {"critic": saved, **self._trainer.training_state}

    def act(self, rows: Rows) -> Array | Decision:
        if self._central_inputs:
            self._central_inputs.begin(rows)
        return self._actor.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self._actor.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._actor.greedy()

    def collect(self, transitions: Transitions) -> Transitions | None:
        if self._central_inputs:
            transitions = self._central_inputs.complete(transitions)
        return super().collect(transitions)

    def update(self, rollout: Transitions) -> Report:
        return self._trainer.update(rollout, self.step)


class CentralInputs:
    """The critic's input where an env has no state: the other seats' latest observations.

    They are read when a seat's row arrives. Pairing rows by move instead would, in a turn-based
    game, show the critic what the action led to, and so cancel the action's advantage.
    """

    def __init__(self, setup: Setup, view: View | None = None) -> None:
        # The features are kept raw, since the statistics change before they are learnt from.
        encode = Encoder((view.seat(setup.seat) if view else setup.seat).observation_space, "cpu")
        self._seats, self._encode = setup.seats, encode
        self._places = {seat.index: place for place, seat in enumerate(setup.seats.values())}
        copies, seats = setup.copies, len(setup.seats)
        self.space = Box(-np.inf, np.inf, ((seats - 1) * encode.width,))
        """The other seats' features, in cyclic order from this seat; zeros if not yet seen."""
        # For each copy and seat: its latest row, and the critic's input at that row.
        self._episode = np.full((copies, seats), -1)
        self._features = np.zeros((copies, seats, encode.width), np.float32)
        self._inputs = np.zeros((copies, seats, *self.space.shape), np.float32)

    def begin(self, rows: Rows) -> None:
        """Record each episode's first observation, which ends no transition."""
        if first := rows[rows.move == 0]:
            place = self._places[self._seats[rows.seat].index]
            self._record(place, first.copy, first.episode, self._encode(first.observation))

    def complete(self, transitions: Transitions) -> Transitions:
        """One seat's transitions, with `state` and `next_state` filled in."""
        place, copy = self._places[transitions.seat[0]], transitions.copy
        state = self._inputs[copy, place]
        self._record(place, copy, transitions.episode, self._encode.next(transitions))
        return replace(transitions, state=state, next_state=self._inputs[copy, place])

    def _record(self, place: int, copy: Array, episode: Array, features: Tensor) -> None:
        self._episode[copy, place] = episode
        self._features[copy, place] = features.numpy()
        others = np.ix_(copy, np.roll(np.arange(len(self._places)), -place)[1:])
        current = self._episode[others] == episode[:, None]
        inputs = self._features[others] * current[..., None]
        self._inputs[copy, place] = inputs.reshape(len(copy), -1)
