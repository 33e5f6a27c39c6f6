"""Plans a training match, for a new run or one that is resumed.

Everything that can be wrong with the options is reported here, before any player starts.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marl.description import EnvDescription, carries_over, select_seats
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl.learners.settings.requirements import is_readable
from marl.system.files import locked
from marl.v1 import match_pb2 as pb
from marl.wire.envs import decode_groups, encode_groups
from marl.wire.play import encode_request
from marl_arena import evaluation
from marl_arena.agents import lineup, names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.match import unique_name
from marl_arena.launch.ray_process import check_cluster
from marl_arena.launch.server import OperatorConnection, connect
from marl_arena.runs import metrics, tensorboard
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_arena.training.config import TrainOptions
from marl_client.client import as_list
from marl_client.names import names_model
from marl_client.services import MatchClient, describe, match_settings, require_whole
from marl_server.matches.player import Roster
from marl_server.matches.teams import agree, require_alike

_COPIES = 16
_CHECKPOINT_PERIODS = (10_000, 20_000, 50_000, 100_000, 200_000)
_FIXED = (
    "env",
    "algo",
    "seat",
    "group",
    "team",
    "no_share",
    "grant_state",
    "kw",
    "out",
    "copies",
    "pipeline",
    "seed",
    "seeds",
    "max_episode_steps",
)
_RECORDED = ("steps", "seed", "copies", "no_fast", "checkpoint_every", "eval_every")


@dataclass(frozen=True)
class TrainingPlan:
    run: Run
    """From `new` and `resumed`, its folder exists, and no other command can write it."""
    connection: OperatorConnection
    settings: pb.MatchSettings
    specs: Sequence[AgentSpec]
    options: TrainOptions
    checkpoint: Checkpoint | None = None
    """The checkpoint to resume from."""

    @property
    def is_local(self) -> bool:
        return bool(self.connection.private and not self.options.ray)


@contextmanager
def new(options: TrainOptions) -> Iterator[TrainingPlan]:
    """The plan of a new run. Its folder is removed again if nothing is written to it."""
    with checked(options) as plan, plan.run.created(plan.is_local):
        yield plan


@contextmanager
def checked(options: TrainOptions) -> Iterator[TrainingPlan]:
    """The plan of a new run, of which nothing has been written."""
    if not options.env:
        raise InputError("say what to train: an env, a CONFIG.toml, or --resume RUN")
    if not (options.algo or options.seat or options.group):
        raise InputError(f"say who plays: --algo {' or '.join(ALGORITHMS)}, or --seat GLOB=AGENT")
    teams = [as_list(globs) for globs in as_list(options.team)]
    if teams and options.no_share:
        raise InputError("--team and --no-share contradict each other. Give one of them.")
    settings = _match_settings(options, unique_name("train"))
    path, factories = Run.new_path(options.out, options.env), options.factories(options.env)

    with connect(options, factories) as connection:
        env = describe(connection, options.env, options.kw, options.max_episode_steps)
        specs = lineup.from_flags(env, options.seat, options.group)
        if options.algo:
            specs += lineup.from_algo(options.algo, env, lineup.free_seats(env, specs))
        lineup.resolve(
            env, specs, options.set, options.device, options.trust, on_cluster=bool(options.ray)
        )
        check_cluster(connection, settings, specs)
        if lineup.has_human(specs) and "seed" not in options.model_fields_set:
            settings.seed = evaluation.random_seed()
        complete(settings, env, specs, [[s] for s in env.seats] if options.no_share else teams)
        run = Run(path, env, factories.get(options.env), _run_settings(options, settings, specs))
        yield TrainingPlan(run, connection, settings, specs, options)


def _match_settings(options: TrainOptions, name: str) -> pb.MatchSettings:
    settings = match_settings(
        name=name,
        steps=options.steps,
        copies=options.copies,
        workers=options.workers,
        seed=options.seed,
        no_fast=options.no_fast,
        pipeline=options.pipeline,
        grant_state=options.grant_state,
        training=True,
    )
    every = options.checkpoint_every
    periods = {
        "checkpoint_every": default_period(options.steps) if every is None else every,
        "eval_every": options.eval_every,
    }
    for key, period in periods.items():
        if not (hasattr(period, "__index__") and 0 <= period < 2**63):
            raise InputError(f"{key} must be a whole number of steps, or 0, not {period!r}")
    require_whole("eval_episodes", options.eval_episodes, 0, evaluation.MOST_EPISODES + 1)
    settings.snapshot_every.extend(filter(None, periods.values()))
    return settings


def default_period(steps: int) -> int:
    """A round number that gives up to ten checkpoints, or more in a long run."""
    return next((n for n in _CHECKPOINT_PERIODS if steps <= 10 * n), _CHECKPOINT_PERIODS[-1])


def complete(
    settings: pb.MatchSettings,
    env: EnvDescription,
    specs: Sequence[AgentSpec],
    teams: Sequence[Sequence[str]],
) -> None:
    """Fill in the settings that depend on the env and on who plays."""
    algorithms = [ALGORITHMS[e.agent.text] for e in specs if e.agent.kind == "learner"]
    default = min((algorithm.copies for algorithm in algorithms), default=_COPIES)
    default = 1 if lineup.has_human(specs) else default
    settings.copies = settings.copies or evaluation.limit_copies(default, env)
    settings.env.CopyFrom(evaluation.as_described(env))
    if settings.grant_state and env.state_space is None:
        raise InputError(f"--grant-state needs an env with a global state, and {env.id} has none")
    settings.grant_state |= is_readable(env.state_space) and any(a.uses_state for a in algorithms)
    joint = [name for spec in specs if lineup.wants_joint_table(spec) for name in spec.seats]
    if joint and env.api == "aec":
        raise InputError(
            f"the learner in {joint[0]} needs an env whose seats move at the same time, and "
            f"those of {env.id} take turns. Use ppo."
        )
    named = [select_seats(globs, list(env.seats)) for globs in teams]
    # These may ask for a joint table too, which only their `Ready` will tell.
    unknown = [name for spec in specs if lineup.may_want_lessons(spec) for name in spec.seats]
    for seats in named:
        if {*joint, *unknown}.isdisjoint(seats):
            require_alike([env.seats[name] for name in seats])
    placed = {name for seats in named for name in seats}
    sides = [spec.seats for spec in specs if _holds_a_side(spec) and placed.isdisjoint(spec.seats)]
    placed.update(*sides)
    rest = [name for name in joint if name not in placed]
    settings.teams.extend(encode_groups(filter(None, [*named, *sides, rest])))
    _require_agreement(env, specs, decode_groups(settings.teams))


def _holds_a_side(spec: AgentSpec) -> bool:
    return spec.agent.kind == "learner" and ALGORITHMS[spec.agent.text].whole_side


def _require_agreement(
    env: EnvDescription, specs: Sequence[AgentSpec], teams: Sequence[Sequence[str]]
) -> None:
    """Refuse built-in teammates that want unlike tables, as the server would once they joined."""
    roster = Roster(env, teams)
    for spec in specs:
        roster.admit(spec.seats, reserved=True)
    requests = {
        spec.seats[0]: encode_request(lessons, spec.parsed.view())
        for spec in specs
        if spec.parsed and (lessons := spec.parsed.lessons())
    }
    for team in roster.teams:
        if own := {seat: requests[seat] for seat in team if seat in requests}:
            agree(own, [env.seats[seat] for seat in team], env.api)


def _run_settings(
    options: TrainOptions, settings: pb.MatchSettings, specs: Sequence[AgentSpec]
) -> dict[str, Any]:
    return {
        "match": settings.name,
        "steps": settings.steps,
        "seed": settings.seed,
        "copies": settings.copies,
        "no_fast": settings.no_fast,
        "pipeline": settings.pipeline,
        "grant_state": options.grant_state,
        **_changeable(options),
        "teams": [list(team.names) for team in settings.teams],
        "players": [
            {"seats": spec.seats, "agent": spec.agent.text, "settings": spec.settings}
            for spec in specs
        ],
    }


def _changeable(options: TrainOptions) -> dict[str, int | None]:
    """The options for checkpoints and evaluations, which `--resume` may change."""
    given = {
        key: getattr(options, key) for key in ("checkpoint_every", "eval_every", "eval_episodes")
    }
    return {key: None if value is None else int(value) for key, value in given.items()}


@contextmanager
def resumed(folder: str | os.PathLike[str], options: TrainOptions) -> Iterator[TrainingPlan]:
    """The plan for `--resume`. The run is not changed until every check has passed."""
    refuse_changes(options)
    with locked(Run.open(Path(folder).expanduser()).path) as path:
        run = Run.open(path)  # Again, now that nobody else can change it.
        options, players, teams = _stored_options(run, options)
        settings = _match_settings(options, run.settings["match"])
        checkpoint = _last_checkpoint(run, options.steps)
        factories = options.stored_factories(run.env.id, run.factory, run.path, options.trust)
        specs = _stored_specs(run, players, checkpoint, options)
        with connect(options, factories) as connection:
            _require_same_seats(run, describe(connection, run.env.id, run.env.kwargs))
            check_cluster(connection, settings, specs)
            complete(settings, run.env, specs, teams)
            MatchClient(connection).discard(settings.name)  # It may have outlived a killed command.
            changes = {"steps": settings.steps, **_changeable(options)}
            run = replace(run, settings={**run.settings, **changes})
            plan = TrainingPlan(run, connection, settings, specs, options, checkpoint)
            if (step := checkpoint.step if checkpoint else 0) < settings.steps:
                run.record_provenance(step, plan.is_local)
            run.write_settings()
            run.prune()
            metrics.cut(run.metrics, checkpoint.step if checkpoint else -1)
            tensorboard.rewrite(run)
            yield plan


def refuse_changes(options: TrainOptions) -> None:
    given = [key for key in _FIXED if key in options.model_fields_set]
    given += [key for key in options.set if key.rpartition(".")[2] != "network"]
    if given:
        raise InputError(
            f"--resume keeps the run's settings, so it takes no {given[0]}. "
            "To change that, start a new run from its weights with --set init=RUN."
        )


def _stored_options(
    run: Run, options: TrainOptions
) -> tuple[TrainOptions, list[SavedAgent], list[list[str]]]:
    """The options, completed from those of the run; and the run's players and teams."""
    if "match" not in run.settings:
        raise InputError(
            f"{run.path} was not made by `marl train`, so it holds no match to resume. "
            f"Start from its weights with --set init={run.path}."
        )
    with run.reading_settings():
        recorded = {key: run.settings[key] for key in _RECORDED}
        recorded["eval_episodes"] = run.settings.get("eval_episodes", evaluation.EPISODES)
        recorded |= {key: run.settings.get(key, False) for key in ("grant_state", "pipeline")}
        TrainOptions.model_validate(recorded)
        players = [
            SavedAgent(list(player["seats"]), str(player["agent"]), dict(player["settings"]))
            for player in run.settings["players"]
        ]
        teams = [list(team) for team in run.settings["teams"]]
    unset = {key: value for key, value in recorded.items() if key not in options.model_fields_set}
    return options.model_copy(update=unset), players, teams


def _last_checkpoint(run: Run, budget: int) -> Checkpoint | None:
    if not (steps := run.steps()):
        for folder in run.checkpoints.glob("[0-9]*"):
            raise InputError(f"the checkpoint is damaged: {folder} has no manifest.json")
        return None
    if budget < min(steps[-1], run.settings["steps"]):
        raise InputError(f"{run.path} is at step {steps[-1]:,}, and --steps is the new total")
    checkpoint = run.checkpoint(steps[-1])
    checkpoint.require_whole()
    return checkpoint


def _stored_specs(
    run: Run, players: list[SavedAgent], checkpoint: Checkpoint | None, options: TrainOptions
) -> list[AgentSpec]:
    named = lineup.networks(options.set)
    if unknown := named.difference(*(player.code for player in players)):
        raise InputError(f"{run.path} has no network {min(unknown)}, and --resume changes none")
    specs = []
    for player in players:
        settings = {k: v for k, v in player.settings.items() if not (checkpoint and k == "init")}
        is_frozen = names.is_pinned_run(player.agent) or (checkpoint and names_model(player.agent))
        # The code of a frozen agent's own run is checked later, by `lineup.resolve`.
        checked = replace(player, agent="random") if is_frozen else player
        checked.require_trust(str(run.path), options.trust or named >= set(checked.code))
        if is_frozen:  # A checkpoint has its weights too, so the run they came from may be gone.
            agent = names.frozen(checkpoint or Run.checkpoint_named_by(player.agent))
        else:
            agent = names.parse(player.agent)
        specs.append(AgentSpec(tuple(player.seats), agent, settings))
    lineup.resolve(
        run.env, specs, {}, options.device, options.trust, named, on_cluster=bool(options.ray)
    )
    return specs


def _require_same_seats(run: Run, env: EnvDescription) -> None:
    then, now = run.env.seats, env.seats
    if list(then) != list(now) or not all(carries_over(then[name], now[name]) for name in then):
        raise InputError(f"{env.id} no longer has the seats and spaces that {run.path} is for")
