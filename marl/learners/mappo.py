"""MAPPO: Yu et al., "The surprising effectiveness of PPO in cooperative multi-agent games"."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from marl.agent import Agent, Decision, Report, Setup
from marl.batch import Array
from marl.errors import InputError
from marl.experience.transitions import Transitions
from marl.learners import checkpoints
from marl.learners.central import Glimpses
from marl.learners.checkpoints import Checkpointer
from marl.learners.encoding import Encoder
from marl.learners.ppo import Actor, Trainer
from marl.learners.requirements import is_readable
from marl.learners.settings.stochastic import MAPPOSettings
from marl.learners.values import Baseline
from marl.rows import Rows


class MAPPO(Agent):
    """PPO for several seats, whose critic sees the env's state beside the seat's observation.

    The critic's shape depends on the match, so it is no part of the weights: they play anywhere.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.settings = settings = MAPPOSettings.parse(setup.settings)
        self.view = settings.view()

        self._actor = Actor(setup, settings)
        self._glimpses: Glimpses | None = None
        self._checkpointer = Checkpointer(
            settings.algorithm, setup.seat, {"actor": self._actor.policy}
        )
        if setup.training:
            self._prepare_training()

    def _prepare_training(self) -> None:
        setup, actor = self.setup, self._actor
        space = setup.state_space if is_readable(setup.state_space) else None
        if space is None and len(setup.seats) > 1 and is_readable(setup.seat.observation_space):
            self._glimpses = Glimpses(setup, actor.encode)
            space = self._glimpses.space
        central = [] if space is None else [Encoder(space, setup.device)]
        critic = Baseline(actor.bodies.build([actor.encode, *central], 1), *central)
        self._trainer = Trainer(setup, self.settings, actor, critic, space)
        # The critic comes first, so that nothing has changed if it is refused.
        self._checkpointer.parts = {"critic": _CriticState(critic), **self._trainer.parts}

    def act(self, rows: Rows) -> Array | Decision:
        if self._glimpses:
            self._glimpses.begin(rows)
        return self._actor.act(rows)

    def remember(self, transitions: Transitions) -> Report | None:
        if self._glimpses:
            transitions = self._glimpses.complete(transitions)
        return self._trainer.remember(transitions, self.step)

    def save(self) -> Mapping[str, bytes]:
        return self._checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        self._checkpointer.load(state)


@dataclass(frozen=True)
class _CriticState:
    critic: nn.Module

    def state(self) -> Mapping[str, Array]:
        return checkpoints.to_arrays(self.critic.state_dict())

    def restore(self, state: Mapping[str, Array]) -> None:
        own = self.critic.state_dict()
        if {name: own[name].shape for name in own} != {name: state[name].shape for name in state}:
            raise InputError(
                "mappo's critic was saved for another state or number of seats. "
                "Resume in a match like the first, or start from the weights with --set init=RUN."
            )
        checkpoints.fill(own, state)
