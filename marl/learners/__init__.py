"""The built-in learners. Settings and seats are checked without torch; `build` imports it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marl.agent import Agent, Setup
from marl.description import Seat
from marl.learners import requirements
from marl.learners.settings.base import Settings
from marl.learners.settings.deterministic import DDPGSettings, MADDPGSettings, TD3Settings
from marl.learners.settings.dqn import DQNSettings
from marl.learners.settings.stochastic import A2CSettings, MAPPOSettings, PPOSettings


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """All that can be known of a learner before it is built."""

    settings: type[Settings]
    copies: int
    """How many copies of an env its defaults were tuned for."""
    actions: Callable[[str, Seat], None]
    """Refuses, in the algorithm's name, a seat whose actions it cannot learn."""
    learner: str
    """The agent's class, as MODULE:NAME."""
    grouped: bool = False
    """Whether `--algo` gives one learner all the seats of a role and side, and not one seat."""
    uses_state: bool = False
    """Whether its training match should grant the env's global state, if a critic can read it."""

    @property
    def name(self) -> str:
        return self.settings.algorithm

    def configure(self, values: Mapping[str, Any]) -> Settings:
        """The defaults, overridden by `values`. Raises InputError for one that is wrong."""
        return self.settings.parse(values)

    def check(self, setup: Setup) -> None:
        """Raise InputError if the algorithm cannot play these seats with these settings."""
        settings, seat = self.configure(setup.settings), setup.seat
        requirements.numeric_observations(self.name, seat)
        self.actions(self.name, seat)
        if view := settings.view():
            view.seat(seat)
        if settings.pool and setup.training:
            requirements.two_sides(self.name, setup)
        if settings.compile and setup.training:
            requirements.compiler(self.name)

    def build(self, setup: Setup) -> Agent:
        # Importing the learner takes seconds, so what can be refused is refused first.
        self.check(setup)
        settings = self.configure(setup.settings)
        learner: type[Agent] = pkgutil.resolve_name(self.learner)
        if settings.pool and setup.training:
            from marl.learners.selfplay import SelfPlay

            return SelfPlay(setup, settings, learner)
        return learner(setup)


ALGORITHMS: Mapping[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm(
            settings=DDPGSettings,
            copies=16,
            actions=requirements.bounded_actions,
            learner="marl.learners.ddpg:DDPG",
        ),
        Algorithm(
            settings=TD3Settings,
            copies=16,
            actions=requirements.bounded_actions,
            learner="marl.learners.td3:TD3",
        ),
        Algorithm(
            settings=MADDPGSettings,
            copies=128,
            actions=requirements.bounded_or_discrete_actions,
            learner="marl.learners.maddpg:MADDPG",
        ),
        Algorithm(
            settings=DQNSettings,
            copies=16,
            actions=requirements.discrete_actions,
            learner="marl.learners.dqn:DQN",
        ),
        Algorithm(
            settings=PPOSettings,
            copies=32,
            actions=requirements.plain_actions,
            learner="marl.learners.ppo:PPO",
        ),
        Algorithm(
            settings=MAPPOSettings,
            copies=256,
            actions=requirements.plain_actions,
            learner="marl.learners.mappo:MAPPO",
            grouped=True,
            uses_state=True,
        ),
        Algorithm(
            settings=A2CSettings,
            copies=64,
            actions=requirements.plain_actions,
            learner="marl.learners.a2c:A2C",
        ),
    )
}
