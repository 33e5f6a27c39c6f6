"""VDN: Sunehag et al., "Value-decomposition networks for cooperative multi-agent learning",
2017.
"""

from marl.agent import Lesson, Report, Setup
from marl.learners.common.value_decomposition import TeamLearner
from marl.learners.settings.off_policy import VDNSettings


class VDN(TeamLearner[VDNSettings]):
    """The team's action value is the sum of its seats', so each seat can take its own argmax."""

    def __init__(self, setup: Setup, settings: VDNSettings | None = None) -> None:
        super().__init__(setup, settings or VDNSettings.parse(setup.settings))
        if setup.training:
            self.prepare_training()

    def learn(self, lesson: Lesson) -> Report:
        team = self.estimate(lesson)
        return self.update(lesson, team, team.values.sum(dim=2), team.next_values.sum(dim=2))
