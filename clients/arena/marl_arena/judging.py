"""Evaluating a run's checkpoints while it trains, to know its best, and the last one at its end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from marl_arena import display, evaluation, lineup, notation
from marl_arena.lineup import Entry
from marl_arena.plans import Plan
from marl_arena.results import Evaluation, Learner
from marl_arena.runs.board import Board
from marl_arena.runs.checkpoint import Checkpoint
from marl_client.matches import match_settings

# The best is chosen on episodes of its own, so that evaluating it afterwards is not flattering.
_CHOOSING = 1 << 61


class Judge:
    def __init__(self, plan: Plan, progress: bool) -> None:
        self._plan, self._run, self._progress = plan, plan.run, progress

    def catch_up(self, learners: Sequence[Learner]) -> None:
        """Score each checkpoint, short of the last step, that reached a multiple of the period."""
        if not (period := self._plan.config.eval_every):
            return
        scored, budget = self._run.scores(), self._plan.settings.steps
        for before, step in pairwise([0, *self._run.steps()]):
            if before // period < step // period and step < budget and step not in scored:
                self._score(self._run.checkpoint(step), learners)

    def conclude(self, learners: Sequence[Learner]) -> Evaluation | None:
        """Evaluate the last checkpoint, and score it if it has rivals."""
        last = self._run.checkpoint(self._run.steps()[-1])
        if not _playable(last):
            return None
        if self._progress:
            episodes = evaluation.EPISODES
            display.say(f"saved {self._run.path}; evaluating it on {episodes} unseen episodes")
        self.catch_up(learners)
        if (scored := self._run.scores()) and last.step not in scored:
            self._score(last, learners)
        seed = evaluation.unseen(self._plan.settings.seed)
        return self._play(last, list(self._run.env.seats), seed, self._run.path)

    def _score(self, checkpoint: Checkpoint, learners: Sequence[Learner]) -> None:
        """The learners' return. Against each other it says nothing, so each side meets random."""
        env, learning = self._run.env, {seat for learner in learners for seat in learner.seats}
        if not (learning and _playable(checkpoint)):
            return
        sides = [side for side in env.sides if not learning.isdisjoint(side)]
        opposed = env.sides_known and len(sides) > 1
        seed, returns = self._plan.settings.seed ^ _CHOOSING, []
        for seats in sides if opposed else [tuple(env.seats)]:
            with evaluation.scratch() as folder:  # The run's logs are in use.
                result = self._play(checkpoint, seats, seed, folder)
            returns.append(sum(result.returns[seat].mean for seat in seats if seat in learning))
        checkpoint.write_score(score := fmean(returns))
        Board(self._run).add_score(checkpoint.step, score)
        if self._progress:
            against = " against random" if opposed else ""
            display.say(f"step {checkpoint.step:,} scores {score:.2f}{against}")

    def _play(
        self, checkpoint: Checkpoint, seats: Sequence[str], seed: int, folder: Path
    ) -> Evaluation:
        """With the checkpoint's agents in `seats`, and random ones in the rest."""
        plan, env = self._plan, self._run.env
        trained = {seat: entry for entry in plan.entries for seat in entry.seats}
        players = []
        for frozen in lineup.saved(checkpoint, env, seats):
            entry = trained[frozen.seats[0]]
            agent = entry.agent if entry.agent.kind == "command" else frozen.agent
            players.append(replace(frozen, agent=agent, device=entry.device, trusted=True))
        if rest := lineup.vacant(env, players):
            players.append(Entry(tuple(rest), notation.parse("random")))
        settings = match_settings(episodes=evaluation.EPISODES, seed=seed)
        settings.workers, settings.no_fast = plan.settings.workers, plan.settings.no_fast
        return evaluation.play(plan.connection, env, players, settings, folder, None, False)


def _playable(checkpoint: Checkpoint) -> bool:
    return all(saved.agent not in ("remote", "human") for saved in checkpoint.agents)
