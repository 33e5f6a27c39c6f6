"""`marl train`: play a training match, and keep what comes of it as a run."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from marl.description import EnvDescription, select_seats
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl.v1 import match_pb2 as pb
from marl.wire.envs import encode_env, encode_groups
from marl.wire.tensors import decode_tensor
from marl_arena import display, evaluation, hosting, lineup
from marl_arena.interrupts import deferred_interrupt
from marl_arena.lineup import Agents, Devices, Entry
from marl_arena.results import Evaluation, Learner, Team, Training
from marl_arena.runs import curve, metrics
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_arena.supervision import Supervisor
from marl_client import envs
from marl_client.client import as_list
from marl_client.connection import Connection
from marl_client.matches import match_settings
from marl_server.matches.agreement import require_alike

STEPS = 100_000
_COPIES = 16


def train(
    env: str,
    *,
    algo: str | None = None,
    seat: Agents | None = None,
    group: Agents | None = None,
    steps: int = STEPS,
    team: Iterable[str | Iterable[str]] = (),
    no_share: bool = False,
    kw: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    device: Devices = "auto",
    out: str | os.PathLike[str] | None = None,
    copies: int | None = None,
    workers: int | None = None,
    no_fast: bool = False,
    seed: int = 0,
    trust: bool = False,
    server: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Training:
    """Train agents on an env, each in a process of its own, and evaluate them on unseen seeds.

    The keywords are the flags of `marl train`. `seat`, `group`, `kw` and `set` are mappings, as in
    `seat={"agent_0": "ddpg"}`. A KeyboardInterrupt is passed on once a checkpoint has been saved.
    """
    if not (algo or seat or group):
        raise InputError(f"say who plays: --algo {' or '.join(ALGORITHMS)}, or --seat GLOB=AGENT")
    teams = [as_list(globs) for globs in as_list(team)]
    if teams and no_share:
        raise InputError("--team and --no-share contradict each other. Give one of them.")
    settings = match_settings(name="train", steps=steps, copies=copies, workers=workers, seed=seed)
    settings.no_fast = no_fast
    path, own = Run.vacant(out, env), hosting.own_env(env, server)

    with hosting.hosted(server, token_file, own) as connection:
        description = envs.describe(connection, env, kw or {})
        entries = lineup.named(description, seat or {}, group or {})
        if algo:
            entries += lineup.learners(algo, description, lineup.vacant(description, entries))
        lineup.settle(description, entries, set or {}, device, trust)
        teams = [[name] for name in description.seats] if no_share else teams
        _complete(settings, description, entries, teams)
        run = Run(path, description, own.get(env), _asked(settings, entries))
        status = _play(connection, run, settings, entries, progress)
        return Training(
            run=str(path),
            steps=status.steps,
            episodes=status.episodes,
            seconds=status.seconds,
            learners=[*filter(None, map(_learner, entries, status.players))],
            teams=[Team(list(team.seats), team.rows) for team in status.teams],
            evaluation=_evaluate(connection, run, settings, entries, progress),
        )


def _complete(
    settings: pb.MatchSettings,
    env: EnvDescription,
    entries: Sequence[Entry],
    teams: Sequence[Sequence[str]],
) -> None:
    """Fill in the settings that depend on the env and on who plays."""
    algorithms = [ALGORITHMS[e.agent.text] for e in entries if e.agent.kind == "learner"]
    usual = min((algorithm.copies for algorithm in algorithms), default=_COPIES)
    settings.copies = settings.copies or evaluation.affordable(usual, env)
    settings.training = True
    settings.env.CopyFrom(encode_env(env.id, env.kwargs))
    settings.grant_state = any(algorithm.uses_state for algorithm in algorithms)
    joint = [name for entry in entries if lineup.wants_joint_table(entry) for name in entry.seats]
    if joint and env.api == "aec":
        raise InputError(
            f"the learner in {joint[0]} needs an env whose seats move at the same time, and "
            f"those of {env.id} take turns. Use ppo."
        )
    named = [select_seats(globs, list(env.seats)) for globs in teams]
    for seats in named:
        if not any(name in joint for name in seats):
            require_alike([env.seats[name] for name in seats])
    rest = [name for name in joint if not any(name in seats for seats in named)]
    settings.teams.extend(encode_groups(filter(None, [*named, rest])))


def _asked(settings: pb.MatchSettings, entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "steps": settings.steps,
        "seed": settings.seed,
        "copies": settings.copies,
        "teams": [list(team.names) for team in settings.teams],
        "players": [
            {"seats": entry.seats, "agent": entry.agent.text, "settings": entry.settings}
            for entry in entries
        ],
    }


def _play(
    connection: Connection,
    run: Run,
    settings: pb.MatchSettings,
    entries: Sequence[Entry],
    progress: bool,
) -> pb.Match:
    seats = list(run.env.seats)
    with Supervisor(connection, settings, entries) as match, deferred_interrupt() as interrupted:
        run.create()
        try:
            if progress:
                _show_teams(match.status, entries)
            match.start_players(run.path)
            with display.Meter(settings.steps, "steps", seats, progress) as meter:
                for pages in match.follow():
                    _log(run, pages, meter)
                    meter.show(match.status.steps, match.status.steps, match.status.seconds)
                    if interrupted.is_set():
                        break
                if match.status.started:
                    agents = list(map(_saved_agent, entries, match.status.players))
                    step = write_checkpoint(run.checkpoints, match.snapshot(), agents)
                    _log(run, match.results(), meter)
                    curve.draw(run)
                    if interrupted.is_set():
                        display.say(f"saved a checkpoint at step {step:,} in {run.path}")
        finally:
            match.close()
            run.discard_if_empty()
    return match.status


def _show_teams(status: pb.Match, entries: Sequence[Entry]) -> None:
    for number, team in enumerate(status.teams, 1):
        members = [
            f"{'+'.join(entry.seats)} ({entry.agent.text})"
            for entry in entries
            if entry.seats[0] in team.seats
        ]
        display.say(f"team {number}: {', '.join(members)}")


def _log(run: Run, pages: Iterable[pb.ReadResultsResponse], meter: display.Meter) -> None:
    seats = list(run.env.seats)
    for page in pages:
        metrics.append(run.metrics, metrics.lines_of(page, seats))
        for episodes in page.episodes:
            for seat, returns in zip(seats, decode_tensor(episodes.returns).T, strict=True):
                meter.add_returns(seat, returns)


def _saved_agent(entry: Entry, player: pb.Match.Player) -> SavedAgent:
    if entry.agent.kind not in ("run", "remote"):
        return SavedAgent(entry.seats, entry.agent.text, entry.settings)
    said = player.about.get("agent", "")
    try:
        saved = SavedAgent(entry.seats, said, dict(json.loads(player.about.get("settings", "{}"))))
        if entry.agent.kind == "run" or not saved.names_code:  # A stranger may not name our code.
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


def _evaluate(
    connection: Connection,
    run: Run,
    training: pb.MatchSettings,
    entries: Sequence[Entry],
    progress: bool,
) -> Evaluation | None:
    checkpoint = Run.checkpoint_named_by(str(run.path))
    if any(saved.agent == "remote" for saved in checkpoint.agents):
        return None
    frozen = lineup.saved(checkpoint, run.env, list(run.env.seats))
    players = [
        entry
        if entry.agent.kind == "command"
        else replace(again, device=entry.device, trusted=True)
        for entry, again in zip(entries, frozen, strict=True)
    ]
    settings = match_settings(episodes=evaluation.EPISODES, seed=evaluation.unseen(training.seed))
    settings.workers, settings.no_fast = training.workers, training.no_fast
    if progress:
        display.say(f"saved {run.path}; evaluating it on {settings.episodes} unseen episodes")
    return evaluation.play(connection, run.env, players, settings, run.path, None, progress=False)
