"""The built-in learners. Settings and seats are checked without torch; `build` imports it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marl.agent import Agent, Setup
from marl.description import Seat
from marl.errors import InputError
from marl.learners.settings import requirements
from marl.learners.settings.base import Settings
from marl.learners.settings.off_policy import (
    DDPGSettings,
    DQNSettings,
    MADDPGSettings,
    QMIXSettings,
    SACSettings,
    TD3Settings,
    VDNSettings,
)
from marl.learners.settings.on_policy import A2CSettings, MAPPOSettings, PPOSettings


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """What is known of a learner without importing torch."""

    settings: type[Settings]
    copies: int
    """How many copies of an env its defaults were tuned for."""
    actions: Callable[[str, Seat], None]
    """Given the algorithm's name and a seat, raises if it cannot learn the seat's actions."""
    learner: str
    """The agent's class, as MODULE:NAME."""
    grouped: bool = False
    """Whether `--algo` uses parameter sharing: one learner for all seats of a role and side."""
    whole_side: bool = False
    """Whether one learner holds all the seats of a side, whose spaces may differ."""
    uses_state: bool = False
    """Whether its training match should grant the env's global state, if a critic can read it."""

    @property
    def name(self) -> str:
        return self.settings.algorithm

    def configure(self, values: Mapping[str, Any]) -> Settings:
        """The defaults, overridden by `values`. Raises InputError for one that is wrong."""
        return self.settings.parse(values)

    def check(self, setup: Setup, settings: Settings | None = None) -> Settings:
        """Raise InputError if the algorithm cannot play these seats. Returns its settings.

        Pass `settings` if `setup.settings` has already been through `configure`.
        """
        settings = settings or self.configure(setup.settings)
        for seat in setup.seats.values() if self.whole_side else [setup.seat]:
            requirements.numeric_observations(self.name, seat)
            self.actions(self.name, seat)
            if view := settings.view():
                view.seat(seat)
        if settings.pool and self.whole_side:
            raise InputError(
                f"{self.name} learns for one side, so it has no pool. Leave pool at 0."
            )
        if settings.pool and setup.training:
            requirements.two_sides(self.name, setup)
        if settings.compile and setup.training:
            requirements.compiler(self.name)
        return settings

    def build(self, setup: Setup, checked: Settings | None = None) -> Agent:
        """Pass what `check` returned, if it has been called."""
        # Importing the learner takes seconds, so errors are looked for first.
        settings = checked or self.check(setup)
        if settings.pool and setup.training:
            from marl.learners.common.self_play import SelfPlay

            return SelfPlay(setup, settings, self._build_learner)
        return self._build_learner(setup, settings)

    def _build_learner(self, setup: Setup, settings: Settings) -> Agent:
        learner = pkgutil.resolve_name(self.learner)
        if setup.pipeline and setup.training and isinstance(settings, PPOSettings):
            from marl.learners.common.pipeline import Pipelined

            return Pipelined(setup, settings, learner)
        agent: Agent = learner(setup, settings)
        return agent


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
            settings=SACSettings,
            copies=16,
            actions=requirements.bounded_actions,
            learner="marl.learners.sac:SAC",
        ),
        Algorithm(
            settings=DQNSettings,
            copies=16,
            actions=requirements.discrete_actions,
            learner="marl.learners.dqn:DQN",
        ),
        Algorithm(
            settings=VDNSettings,
            copies=32,
            actions=requirements.discrete_actions,
            learner="marl.learners.vdn:VDN",
            whole_side=True,
        ),
        Algorithm(
            settings=QMIXSettings,
            copies=32,
            actions=requirements.discrete_actions,
            learner="marl.learners.qmix:QMIX",
            whole_side=True,
            uses_state=True,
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
