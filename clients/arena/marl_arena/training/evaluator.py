"""Evaluates a run's checkpoints during training, to find its best, and the last one at the end."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from marl_arena import console, evaluation
from marl_arena.agents import lineup, names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.results import Evaluation, LearnerSummary
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.episodes import Episodes
from marl_arena.runs.tensorboard import TensorBoardLogger
from marl_arena.training.plan import TrainingPlan
from marl_client.services import match_settings
from marl_server.envs.interface import ENDLESS_STEPS

# The best checkpoint is chosen on other episodes than it is tested on, to avoid selection bias.
_VALIDATION_SEED = 1 << 61


class CheckpointEvaluator:
    def __init__(self, plan: TrainingPlan, warnings: console.Warnings, progress: bool) -> None:
        self._plan, self._run, self._warnings, self._progress = plan, plan.run, warnings, progress
        self._episodes = plan.options.eval_episodes
        self.interrupted = threading.Event()
        """Once this is set, an evaluation ends with a KeyboardInterrupt."""
        self.longest_episode = 0
        """The steps of the longest that has ended in training."""

    def score_due(self, learners: Sequence[LearnerSummary]) -> None:
        """Score each checkpoint, short of the last step, that reached a multiple of the period.

        One that is interrupted stays due.
        """
        if not (self._episodes and (period := self._plan.options.eval_every)):
            return
        scored, budget = self._run.scores(), self._plan.settings.steps
        for before, step in pairwise([0, *self._run.steps()]):
            if before // period < step // period and step < budget and step not in scored:
                self._score(self._run.checkpoint(step), learners)

    def evaluate_last(self, learners: Sequence[LearnerSummary]) -> Evaluation | None:
        """Evaluate the last checkpoint. It is also scored, if earlier ones were."""
        last = self._run.checkpoint(self._run.steps()[-1])
        if not (self._episodes and _playable(last)):
            return None
        if self._progress:
            console.say(
                f"saved {self._run.path}; evaluating it on {self._episodes:,} unseen episodes"
            )
        self.score_due(learners)
        if (scored := self._run.scores()) and last.step not in scored:
            self._score(last, learners)
        seed = evaluation.held_out_seed(self._plan.settings.seed)
        result, episodes = self._play(last, list(self._run.env.seats), seed, self._run.path)
        last.write_evaluation(episodes)
        return result

    def _score(self, checkpoint: Checkpoint, learners: Sequence[LearnerSummary]) -> None:
        """Store the learners' return. Opposed learners are each scored against random."""
        env, learning = self._run.env, {seat for learner in learners for seat in learner.seats}
        if not (learning and _playable(checkpoint)):
            return
        sides = [side for side in env.sides if not learning.isdisjoint(side)]
        opposed = env.sides_known and len(sides) > 1
        seed, returns, matches = self._plan.settings.seed ^ _VALIDATION_SEED, [], []
        for seats in sides if opposed else [tuple(env.seats)]:
            with evaluation.log_folder() as folder:  # The run's logs are in use.
                result, episodes = self._play(checkpoint, seats, seed, folder)
            matches.append(episodes)
            returns.append(sum(result.returns[seat].mean for seat in seats if seat in learning))
        checkpoint.write_score(score := fmean(returns), matches)
        TensorBoardLogger(self._run).add_score(checkpoint.step, score)
        if self._progress:
            against = " against random" if opposed else ""
            console.say(f"step {checkpoint.step:,} scores {console.significant(score)}{against}")

    def _play(
        self, checkpoint: Checkpoint, seats: Sequence[str], seed: int, folder: Path
    ) -> tuple[Evaluation, Episodes]:
        """Evaluate with the checkpoint's agents in `seats`, and random ones in the rest."""
        plan, env = self._plan, self._run.env
        trained = {seat: spec for spec in plan.specs for seat in spec.seats}
        players = []
        for frozen in lineup.from_checkpoint(checkpoint, env, seats):
            spec = trained[frozen.seats[0]]
            agent = spec.agent if spec.agent.kind == "command" else frozen.agent
            players.append(replace(frozen, agent=agent, device=spec.device, trusted=True))
        if rest := lineup.free_seats(env, players):
            players.append(AgentSpec(tuple(rest), names.parse("random")))
        settings = match_settings(episodes=self._episodes, seed=seed)
        settings.workers, settings.no_fast = plan.settings.workers, plan.settings.no_fast
        # One more, since an env may end its own episodes at that very number.
        cut_off = None if env.has_time_limit else max(ENDLESS_STEPS, 2 * self.longest_episode) + 1
        result, episodes = evaluation.play(
            plan.connection,
            env,
            players,
            settings,
            folder,
            None,
            self._progress,
            warnings=self._warnings,
            cut_off=cut_off,
            on_poll=self._stop_if_interrupted,
        )
        return result, replace(episodes, random_seats=rest)

    def _stop_if_interrupted(self) -> None:
        if self.interrupted.is_set():
            raise KeyboardInterrupt


def _playable(checkpoint: Checkpoint) -> bool:
    return all(saved.agent not in ("remote", "human") for saved in checkpoint.agents)
