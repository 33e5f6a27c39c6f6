"""DQN: Mnih et al., "Human-level control through deep reinforcement learning", 2015.

With the target of van Hasselt et al., "Deep reinforcement learning with double Q-learning", 2016,
and always a dueling head. With a memory it replays sequences, as in Kapturowski et al., "Recurrent
experience replay in distributed reinforcement learning", 2019.
"""

from marl.agent import Lesson, Report, Setup
from marl.batch import Array
from marl.learners.common.learner import Learner
from marl.learners.common.losses import n_step_target
from marl.learners.common.networks import GreedyActor
from marl.learners.common.q_learning import QFunction, QTrainer, valid_steps
from marl.learners.settings.off_policy import DQNSettings
from marl.rows import Rows


class DQN(Learner[DQNSettings]):
    """Off-policy Q-learning from the team's replay buffer. It plays the best legal action.

    The buffer adds up the rewards of `n_step` moves in a single transition. In a sequence every
    observation is needed, so they are added up here.
    """

    def __init__(self, setup: Setup, settings: DQNSettings | None = None) -> None:
        settings = settings or DQNSettings.parse(setup.settings)
        super().__init__(setup, settings)
        self._q = QFunction(setup, settings, self.encode, self.rng)
        self.networks.update({"critic": self._q.network})
        if setup.training:
            self.lessons = settings.lessons()
            self._trainer = QTrainer(setup, settings, self._q.network, self.rng)
            self.training_state = self._q.training_state | self._trainer.training_state

    def act(self, rows: Rows) -> Array:
        return self._q.act(rows, self._trainer.exploration if self.setup.training else None)

    def probabilities(self, rows: Rows) -> Array:
        return self._q.probabilities(rows)

    def greedy_actor(self) -> GreedyActor:
        return self._q.greedy()

    def learn(self, lesson: Lesson) -> Report:
        gamma, n = self.settings.gamma, self.settings.n_step
        q = self._q.estimate(lesson.transitions, valid_steps(lesson))
        target = n_step_target(q.reward, q.discount, q.next_value, q.present, gamma, n)
        report = self._trainer.update(lesson, q.value, target, q.present, self.step)
        self._q.target.polyak_update(self.settings.tau)
        return report
