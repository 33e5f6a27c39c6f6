"""All that a training match is started from. What is wrong is named before any player starts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from marl.description import EnvDescription, select_seats
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl.learners.requirements import is_readable
from marl.v1 import match_pb2 as pb
from marl.wire.envs import encode_env, encode_groups
from marl_arena import evaluation, hosting, lineup, placing
from marl_arena.config import Config
from marl_arena.lineup import Entry
from marl_arena.results import Learner
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_arena.supervision import unique_name
from marl_client import envs
from marl_client.client import as_list
from marl_client.matches import match_settings
from marl_server.matches.agreement import require_alike

_COPIES = 16
_CHECKPOINT_PERIODS = (10_000, 20_000, 50_000, 100_000, 200_000)


@dataclass(frozen=True)
class Plan:
    run: Run
    """Its folder exists, and no other command can write it."""
    connection: hosting.Operator
    settings: pb.MatchSettings
    entries: Sequence[Entry]
    config: Config
    checkpoint: Checkpoint | None = None
    """The one to go on from."""


@contextmanager
def new(config: Config) -> Iterator[Plan]:
    """The plan of a new run, whose folder is freed again if nothing comes of it."""
    if not config.env:
        raise InputError("say what to train: an env, a CONFIG.toml, or --resume RUN")
    if not (config.algo or config.seat or config.group):
        raise InputError(f"say who plays: --algo {' or '.join(ALGORITHMS)}, or --seat GLOB=AGENT")
    teams = [as_list(globs) for globs in as_list(config.team)]
    if teams and config.no_share:
        raise InputError("--team and --no-share contradict each other. Give one of them.")
    settings = match_settings_of(config, unique_name("train"))
    path, own = Run.vacant(config.out, config.env), hosting.own_env(config.env, config.server)

    with hosted(config, own) as connection:
        env = envs.describe(connection, config.env, config.kw)
        entries = lineup.named(env, config.seat, config.group)
        if config.algo:
            entries += lineup.learners(config.algo, env, lineup.vacant(env, entries))
        lineup.settle(
            env, entries, config.set, config.device, config.trust, on_cluster=bool(config.ray)
        )
        placing.admit(connection, settings, entries)
        complete(settings, env, entries, [[s] for s in env.seats] if config.no_share else teams)
        run = Run(path, env, own.get(config.env), _asked(config, settings, entries))
        with run.created():
            yield Plan(run, connection, settings, entries, config)


def hosted(config: Config, own: dict[str, str]) -> AbstractContextManager[hosting.Operator]:
    return hosting.hosted(hosting.Site.among(dict(config)), own)


def match_settings_of(config: Config, name: str) -> pb.MatchSettings:
    settings = match_settings(
        name=name,
        steps=config.steps,
        copies=config.copies,
        workers=config.workers,
        seed=config.seed,
        no_fast=config.no_fast,
        training=True,
    )
    every = config.checkpoint_every
    periods = {
        "checkpoint_every": _usual_period(config.steps) if every is None else every,
        "eval_every": config.eval_every,
    }
    for key, period in periods.items():
        if not (hasattr(period, "__index__") and 0 <= period < 2**63):
            raise InputError(f"{key} must be a whole number of steps, or 0, not {period!r}")
    settings.snapshot_every.extend(filter(None, periods.values()))
    return settings


def _usual_period(steps: int) -> int:
    """A round number that gives up to ten checkpoints, or more in a long run."""
    return next((n for n in _CHECKPOINT_PERIODS if steps <= 10 * n), _CHECKPOINT_PERIODS[-1])


def complete(
    settings: pb.MatchSettings,
    env: EnvDescription,
    entries: Sequence[Entry],
    teams: Sequence[Sequence[str]],
) -> None:
    """Fill in the settings that depend on the env and on who plays."""
    algorithms = [ALGORITHMS[e.agent.text] for e in entries if e.agent.kind == "learner"]
    usual = min((algorithm.copies for algorithm in algorithms), default=_COPIES)
    usual = 1 if lineup.has_human(entries) else usual
    settings.copies = settings.copies or evaluation.affordable(usual, env)
    settings.env.CopyFrom(encode_env(env.id, env.kwargs))
    settings.grant_state = is_readable(env.state_space) and any(a.uses_state for a in algorithms)
    joint = [name for entry in entries if lineup.wants_joint_table(entry) for name in entry.seats]
    if joint and env.api == "aec":
        raise InputError(
            f"the learner in {joint[0]} needs an env whose seats move at the same time, and "
            f"those of {env.id} take turns. Use ppo."
        )
    named = [select_seats(globs, list(env.seats)) for globs in teams]
    # These may ask for a joint table too, which only their `Ready` will tell.
    unknown = [name for entry in entries if lineup.is_opaque(entry) for name in entry.seats]
    for seats in named:
        if {*joint, *unknown}.isdisjoint(seats):
            require_alike([env.seats[name] for name in seats])
    rest = [name for name in joint if not any(name in seats for seats in named)]
    settings.teams.extend(encode_groups(filter(None, [*named, rest])))


def _asked(config: Config, settings: pb.MatchSettings, entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "match": settings.name,
        "steps": settings.steps,
        "seed": settings.seed,
        "copies": settings.copies,
        "no_fast": settings.no_fast,
        **periods_of(config),
        "teams": [list(team.names) for team in settings.teams],
        "players": [
            {"seats": entry.seats, "agent": entry.agent.text, "settings": entry.settings}
            for entry in entries
        ],
    }


def periods_of(config: Config) -> dict[str, int | None]:
    """As a run records them."""
    every = None if config.checkpoint_every is None else int(config.checkpoint_every)
    return {"checkpoint_every": every, "eval_every": int(config.eval_every)}


def saved_agents(entries: Sequence[Entry], status: pb.Match) -> list[SavedAgent]:
    return list(map(_saved_agent, entries, status.players))


def learners(entries: Sequence[Entry], status: pb.Match) -> list[Learner]:
    return [*filter(None, map(_learner, entries, status.players))]


def _saved_agent(entry: Entry, player: pb.Match.Player) -> SavedAgent:
    if entry.agent.kind not in ("run", "remote"):
        return SavedAgent(entry.seats, entry.agent.text, entry.settings)
    said = player.about.get("agent", "")
    try:
        saved = SavedAgent(entry.seats, said, dict(json.loads(player.about.get("settings", "{}"))))
        if entry.agent.kind == "run" or not saved.code:  # A stranger may not name our code.
            return saved
    except (TypeError, ValueError):
        pass
    return SavedAgent(entry.seats, "remote", {})


def _learner(entry: Entry, player: pb.Match.Player) -> Learner | None:
    about = player.about
    algo = about.get("agent", entry.agent.text)
    if "frozen" in about or not (algo in ALGORITHMS or player.updates):
        return None
    pid = int(about["pid"]) if about.get("pid", "").isdecimal() else None
    return Learner(list(entry.seats), algo, pid, about.get("device"), player.updates)
