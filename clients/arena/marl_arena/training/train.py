"""`marl train`: play a training match, and store it as a run."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl.errors import ArenaError
from marl.learners import ALGORITHMS
from marl.system.processes import deferred_interrupt
from marl.v1 import match_pb2 as pb
from marl_arena import console
from marl_arena.agents.lineup import Agents, AgentSpec, Devices
from marl_arena.launch.match import HostedMatch
from marl_arena.results import LearnerSummary, TeamSummary, Training, Trainings
from marl_arena.runs import plots
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run
from marl_arena.training.config import TrainOptions
from marl_arena.training.evaluator import CheckpointEvaluator
from marl_arena.training.page import TrainingPage
from marl_arena.training.plan import TrainingPlan, new, resumed
from marl_arena.training.run_writer import RunWriter
from marl_arena.training.seeds import resume_seeds, train_seeds


def train(
    env: str | os.PathLike[str] | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    algo: str | None = None,
    seat: Agents | None = None,
    group: Agents | None = None,
    steps: int | None = None,
    team: Iterable[str | Iterable[str]] | None = None,
    no_share: bool | None = None,
    grant_state: bool | None = None,
    kw: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    set: Mapping[str, Any] | None = None,
    device: Devices | None = None,
    out: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    copies: int | None = None,
    workers: int | None = None,
    no_fast: bool | None = None,
    pipeline: bool | None = None,
    seed: int | None = None,
    seeds: Iterable[int] | None = None,
    trust: bool | None = None,
    server: str | None = None,
    listen: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    insecure: bool | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    web: str | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> Training | Trainings:
    """Train agents on an env, each in a process of its own, and evaluate them on unseen seeds.

    The keywords are the flags of `marl train`. `seat`, `group`, `kw` and `set` are mappings, as in
    `seat={"agent_0": "ddpg"}`. `env` may be a TOML file of them, which they override; `resume`
    names a run to go on with. A KeyboardInterrupt is passed on once a checkpoint has been saved.

    The result is a `Training`; or a `Trainings`, with `seeds` or on resuming the folder of those.
    If only some of the seeds fail, the error that is raised has the others as its `result`.
    """
    env = None if env is None else os.fspath(env)
    options = TrainOptions.of(locals())
    if resume is None and options.seeds is not None:
        return train_seeds(options, progress)
    if resume is not None and Run.seeds_in(folder := Path(resume).expanduser()):
        return resume_seeds(folder, options, progress)
    with (
        new(options) if resume is None else resumed(resume, options) as plan,
        TrainingPage(plan) as page,
    ):
        warnings = console.Warnings(progress)
        evaluator = CheckpointEvaluator(plan, warnings, progress)
        status = _play(plan, page, evaluator, warnings, progress)
        learners = _learners(plan.specs, status)
        for reason in _why_nothing_was_learnt(status, learners, plan.checkpoint):
            warnings.add(reason)
        evaluation = evaluator.evaluate_last(learners)
        result = Training(
            run=str(plan.run.path),
            steps=status.steps,
            episodes=status.episodes,
            voided=status.voided,
            seconds=status.seconds,
            learners=learners,
            teams=[TeamSummary(list(team.seats), team.rows) for team in status.teams],
            evaluation=evaluation,
            best=plan.run.best(),
            warnings=warnings.texts,
            resumed_from=plan.checkpoint.step if plan.checkpoint else 0,
        )
        page.show_result(result)
        return result


def _play(
    plan: TrainingPlan,
    page: TrainingPage,
    evaluator: CheckpointEvaluator,
    warnings: console.Warnings,
    progress: bool,
) -> pb.Match:
    run, budget = plan.run, plan.settings.steps
    snapshot = plan.checkpoint.snapshot() if plan.checkpoint else None
    with (
        HostedMatch(plan.connection, plan.settings, plan.specs, warnings, snapshot) as match,
        deferred_interrupt() as interrupted,
    ):
        del snapshot  # It holds the players' states.
        page.show_run()
        if match.status.steps < budget:  # Or else the run was stopped after its last step.
            if progress:
                _show_teams(match.status, plan.specs)
            match.start_players(run.path)
            with console.ProgressBar(budget, "steps", run.env.seats, progress) as bar:
                evaluator.interrupted = interrupted
                _follow(plan, page, match, evaluator, bar)
        if steps := run.steps():
            plots.draw(run)
            if interrupted.is_set():
                console.say(f"saved a checkpoint at step {steps[-1]:,} in {run.path}")
    return match.status


def _follow(
    plan: TrainingPlan,
    page: TrainingPage,
    match: HostedMatch,
    evaluator: CheckpointEvaluator,
    bar: console.ProgressBar,
) -> None:
    """Write the run until the match ends or is interrupted, and then its last checkpoint."""
    writer = RunWriter(plan, match, bar, on_rewind=page.show_run)
    begun, is_scoring = match.status.steps, False
    try:
        for pages in match.follow():
            status = match.status
            if writer.follow(pages) and not (evaluator.interrupted.is_set() or match.stopped):
                evaluator.longest_episode, is_scoring = writer.longest_episode, True
                if not plan.run.env.max_copies:  # Or its simulators are busy, until the end.
                    evaluator.score_due(_learners(plan.specs, status))
                is_scoring = False
            bar.show(status.steps, status.steps - begun, status.seconds)
            if evaluator.interrupted.is_set():
                break
    except KeyboardInterrupt:  # It has ended an evaluation, or else it is a second one.
        if not is_scoring:
            raise
    except ArenaError:
        if is_scoring or match.stopped:  # The training itself is sound.
            writer.finish_early()
        raise
    writer.finish()
    evaluator.longest_episode = writer.longest_episode


def _show_teams(status: pb.Match, specs: Sequence[AgentSpec]) -> None:
    def named(seats: Sequence[str]) -> str:
        return "+".join(seats) if len(seats) <= console.MANY_SEATS else console.listed(seats)

    for number, team in enumerate(status.teams, 1):
        members = [
            f"{named(spec.seats)} ({spec.agent.text})"
            for spec in specs
            if spec.seats[0] in team.seats
        ]
        console.say(f"team {number}: {', '.join(members)}")
    if status.steps:
        console.say(f"going on from step {status.steps:,}")


def _learners(specs: Sequence[AgentSpec], status: pb.Match) -> list[LearnerSummary]:
    learners = []
    for spec, player in zip(specs, status.players, strict=False):
        about, updates = player.about, player.updates
        algo = about.get("agent", spec.agent.text)
        if "frozen" not in about and (algo in ALGORITHMS or updates):
            pid = int(about["pid"]) if about.get("pid", "").isdecimal() else None
            device = about.get("device")
            learners.append(LearnerSummary(list(spec.seats), algo, pid, device, updates))
    return learners


def _why_nothing_was_learnt(
    status: pb.Match, learners: Sequence[LearnerSummary], resumed_from: Checkpoint | None
) -> Iterator[str]:
    """The server knows of moves and rewards only since the match was resumed."""
    idle, unrewarded = list(status.idle_seats), list(status.unrewarded_seats)
    since = f" since step {resumed_from.step:,}" if resumed_from else ""
    if not status.started:
        idle = unrewarded = []
    if idle:
        yield f"{console.listed(idle)} never acted{since}, so nothing was learnt there"
    active = [learner for learner in learners if not set(idle).issuperset(learner.seats)]
    if stalled := [f"{one.algo} in {one.seats[0]}" for one in active if not one.updates]:
        yield (
            f"no update was made by {console.listed(stalled)}, so nothing was learnt: "
            f"{status.steps:,} steps are too few for a rollout or the warmup. Give more --steps."
        )
    unpaid = [seat for one in active if set(unrewarded).issuperset(one.seats) for seat in one.seats]
    if len(unrewarded) == len(status.seats):
        yield f"every reward was 0{since}, so there was nothing to learn from"
    elif unpaid:
        yield f"every reward of {console.listed(unpaid)} was 0{since}, so nothing was learnt there"
