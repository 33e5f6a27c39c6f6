"""`marl train`: play a training match, and keep what comes of it as a run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from marl.errors import ArenaError
from marl.v1 import match_pb2 as pb
from marl_arena import display, plans
from marl_arena.config import Config
from marl_arena.interrupts import deferred_interrupt
from marl_arena.judging import Judge
from marl_arena.keeping import Keeper
from marl_arena.lineup import Agents, Devices, Entry
from marl_arena.plans import Plan
from marl_arena.results import Team, Training
from marl_arena.resuming import resumed
from marl_arena.runs import curve
from marl_arena.supervision import Supervisor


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
    kw: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    device: Devices | None = None,
    out: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    eval_every: int | None = None,
    copies: int | None = None,
    workers: int | None = None,
    no_fast: bool | None = None,
    seed: int | None = None,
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
) -> Training:
    """Train agents on an env, each in a process of its own, and evaluate them on unseen seeds.

    The keywords are the flags of `marl train`. `seat`, `group`, `kw` and `set` are mappings, as in
    `seat={"agent_0": "ddpg"}`. `env` may be a TOML file of them, which they override; `resume`
    names a run to go on with. A KeyboardInterrupt is passed on once a checkpoint has been saved.
    """
    env = None if env is None else os.fspath(env)
    flags = {key: value for key, value in locals().items() if key in Config.model_fields}
    flags = {key: value for key, value in flags.items() if value is not None}
    with plans.new(Config.of(flags)) if resume is None else resumed(resume, flags) as plan:
        judge = Judge(plan, progress)
        status = _play(plan, judge, progress)
        learners = plans.learners(plan.entries, status)
        evaluation = judge.conclude(learners)
        return Training(
            run=str(plan.run.path),
            steps=status.steps,
            episodes=status.episodes,
            voided=status.voided,
            seconds=status.seconds,
            learners=learners,
            teams=[Team(list(team.seats), team.rows) for team in status.teams],
            evaluation=evaluation,
            best=plan.run.best(),
        )


def _play(plan: Plan, judge: Judge, progress: bool) -> pb.Match:
    run, budget = plan.run, plan.settings.steps
    snapshot = plan.checkpoint.snapshot() if plan.checkpoint else None
    with (
        Supervisor(plan.connection, plan.settings, plan.entries, snapshot) as match,
        deferred_interrupt() as interrupted,
    ):
        del snapshot  # It is as large as the tables.
        begun = match.status.steps
        if begun < budget:  # Or else the run was stopped after its last step.
            if progress:
                _show_teams(match.status, plan.entries)
            match.start_players(run.path)
            with display.Meter(budget, "steps", run.env.seats, progress) as meter:
                keeper = Keeper(plan, match, meter)
                try:
                    for pages in match.follow():
                        status = match.status
                        if keeper.follow(pages) and not (interrupted.is_set() or match.stopped):
                            judge.catch_up(plans.learners(plan.entries, status))
                        meter.show(status.steps, status.steps - begun, status.seconds)
                        if interrupted.is_set():
                            break
                except ArenaError:
                    if match.stopped:
                        keeper.salvage()
                    raise
                keeper.finish()
        if steps := run.steps():
            curve.draw(run)
            if interrupted.is_set():
                display.say(f"saved a checkpoint at step {steps[-1]:,} in {run.path}")
    return match.status


def _show_teams(status: pb.Match, entries: Sequence[Entry]) -> None:
    for number, team in enumerate(status.teams, 1):
        members = [
            f"{'+'.join(entry.seats)} ({entry.agent.text})"
            for entry in entries
            if entry.seats[0] in team.seats
        ]
        display.say(f"team {number}: {', '.join(members)}")
    if status.steps:
        display.say(f"going on from step {status.steps:,}")
