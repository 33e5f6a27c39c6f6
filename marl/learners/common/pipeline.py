"""On-policy learners, and the wrapper that lets one update while it acts."""

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from marl.agent import Agent, Decision, Report, Setup
from marl.batch import Array, Batch
from marl.learners.common import checkpoints
from marl.learners.common.checkpoints import GeneratorState
from marl.learners.common.learner import Learner, SettingsT
from marl.learners.common.rollout_buffer import ACTOR_STATE, RolloutBuffer
from marl.learners.settings.on_policy import OnPolicySettings
from marl.replay.transitions import Transitions
from marl.rows import Rows

_SWITCH_SECONDS = 1e-5
"""How long a thread waits for the GIL. An update asks for it after each of a thousand operations,
and by default would wait until a whole turn has been played."""


class OnPolicyLearner(Learner[SettingsT]):
    """A learner that collects a rollout, and updates when it is full."""

    rollout: RolloutBuffer

    def collect(self, transitions: Transitions) -> Transitions | None:
        """Add to the rollout. If that fills it, it is removed and returned."""
        return self.rollout.collect(transitions)

    def update(self, rollout: Transitions) -> Report:
        raise NotImplementedError

    def remember(self, transitions: Transitions) -> Report | None:
        rollout = self.collect(transitions)
        return None if rollout is None else self.update(rollout)


class Pipelined(Agent):
    """A learner updates on rollout n in a thread, while a second one collects rollout n + 1.

    The second takes the first's weights only when its rollout is full, and then waits for them. So
    it always lags by exactly one update, and timing changes nothing.
    """

    def __init__(
        self,
        setup: Setup,
        settings: OnPolicySettings,
        build: Callable[[Setup, OnPolicySettings], OnPolicyLearner[OnPolicySettings]],
    ) -> None:
        super().__init__(setup)
        self.settings, self.view = settings, settings.view()
        self._learner = learner = build(setup, settings)
        self._actor = actor = build(replace(setup, seed=int(learner.rng.integers(2**63))), settings)
        self._behaviour = _BehaviourState(actor)
        # One checkpoint holds both, and has the keys that it would have without a pipeline.
        for name in actor.training_state.keys() & {"rollout", ACTOR_STATE}:
            learner.training_state[name] = actor.training_state[name]
        learner.training_state["behaviour"] = self._behaviour
        self._publish()

        self._thread = ThreadPoolExecutor(1, "update", initializer=torch.init_num_threads)
        self._update: Future[Report] | None = None
        self._will_compile = settings.compile
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))

    def act(self, rows: Rows) -> Batch | Decision:
        return self._actor.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self._actor.probabilities(rows)

    def remember(self, transitions: Transitions) -> Report | None:
        """The report is of the update before the one that this begins."""
        if (rollout := self._actor.collect(transitions)) is None:
            return None
        report = self.finish_update()
        self._publish()
        self._learner.step = self.step
        self._update = self._thread.submit(self._learner.update, rollout)
        if self._will_compile:  # The compiler patches torch for all threads while it traces.
            self._will_compile = False
            self._wait()
        return report

    def finish_update(self) -> Report | None:
        report, self._update = self._wait(), None
        return report

    def save(self) -> Mapping[str, bytes]:
        """The weights are the latest. The older ones that act are a part of the training state."""
        self._wait()
        return self._learner.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        self.finish_update()
        self._behaviour.is_restored = False
        self._learner.load(state)
        if not self._behaviour.is_restored:
            self._publish()

    def _wait(self) -> Report | None:
        """An update that failed raises each time, so its weights are never played or saved."""
        return self._update.result() if self._update else None

    def _publish(self) -> None:
        self._actor.networks.load_state_dict(self._learner.networks.state_dict())
        self._actor.encode.restore(self._learner.encode.state())


class _BehaviourState:
    """Saves the weights and the generator that act. A run without a pipeline has none."""

    def __init__(self, actor: OnPolicyLearner[OnPolicySettings]) -> None:
        self._actor, self._generator = actor, GeneratorState(actor.rng)
        self.is_restored = False

    def state(self) -> Mapping[str, Array]:
        return {**self._actor.weights(), **self._generator.state()}

    def restore(self, state: Mapping[str, Array]) -> None:
        if state:
            checkpoints.fill(self._actor.networks.state_dict(), state)
            self._actor.encode.restore(state)
            self._generator.restore(state)
            self.is_restored = True
