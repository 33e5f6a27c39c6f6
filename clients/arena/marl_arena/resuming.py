"""`marl train --resume`: the plan of a run that goes on from its last checkpoint."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from marl.description import EnvDescription, alike
from marl.errors import InputError
from marl.files import locked
from marl_arena import evaluation, lineup, notation, placing, plans
from marl_arena.config import Config
from marl_arena.lineup import Entry
from marl_arena.plans import Plan
from marl_arena.runs import board, metrics
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_client import envs
from marl_client.matches import Matches

_FIXED = ("env", "algo", "seat", "group", "team", "no_share", "kw", "out", "copies", "seed")
_RECORDED = ("steps", "seed", "copies", "no_fast", "checkpoint_every", "eval_every")


@contextmanager
def resumed(folder: str | os.PathLike[str], flags: Mapping[str, Any]) -> Iterator[Plan]:
    """The run is left as it is until all that can be refused has been."""
    _refuse_changes(flags)
    with locked(Run.open(Path(folder).expanduser()).path) as path:
        run = Run.open(path)  # Again, now that nobody else can change it.
        config, players, teams = _recorded(run, flags)
        settings = plans.match_settings_of(config, run.settings["match"])
        checkpoint = _last_checkpoint(run, config.steps)
        own = evaluation.own_env(run, config.server, config.trust)
        entries = _entries(run, players, checkpoint, config)
        with plans.hosted(config, own) as connection:
            _require_same_seats(run, envs.describe(connection, run.env.id, run.env.kwargs))
            placing.admit(connection, settings, entries)
            plans.complete(settings, run.env, entries, teams)
            Matches(connection).discard(settings.name)  # It may have outlived a killed command.
            changes = {"steps": settings.steps, **plans.periods_of(config)}
            run = replace(run, settings={**run.settings, **changes})
            run.write_settings()
            run.tidy()
            metrics.cut(run.metrics, checkpoint.step if checkpoint else -1)
            board.rewrite(run)
            yield Plan(run, connection, settings, entries, config, checkpoint)


def _refuse_changes(flags: Mapping[str, Any]) -> None:
    given = [key for key in _FIXED if key in flags]
    given += [key for key in flags.get("set", {}) if key.rpartition(".")[2] != "network"]
    if given:
        raise InputError(
            f"--resume keeps the run's settings, so it takes no {given[0]}. "
            "To change that, start a new run from its weights with --set init=RUN."
        )


def _recorded(
    run: Run, flags: Mapping[str, Any]
) -> tuple[Config, list[SavedAgent], list[list[str]]]:
    """What the run was asked to do, under the new flags; its players; and its teams."""
    if "match" not in run.settings:
        raise InputError(
            f"{run.path} was not made by `marl train`, so it holds no match to resume. "
            f"Start from its weights with --set init={run.path}."
        )
    with run.reading_settings():
        recorded = {key: run.settings[key] for key in _RECORDED}
        Config.model_validate(recorded)
        players = [
            SavedAgent(list(player["seats"]), str(player["agent"]), dict(player["settings"]))
            for player in run.settings["players"]
        ]
        teams = [list(team) for team in run.settings["teams"]]
    return Config.model_construct(**{**recorded, **flags}), players, teams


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


def _entries(
    run: Run, players: list[SavedAgent], checkpoint: Checkpoint | None, config: Config
) -> list[Entry]:
    named = lineup.networks(config.set)
    if strange := named.difference(*(player.code for player in players)):
        raise InputError(f"{run.path} has no network {min(strange)}, and --resume changes none")
    entries = []
    for player in players:
        settings = {k: v for k, v in player.settings.items() if not (checkpoint and k == "init")}
        is_frozen = notation.is_pinned_run(player.agent)
        # The code of a frozen agent's own run is vetted when the agent is admitted.
        vetted = replace(player, agent="random") if is_frozen else player
        vetted.require_trust(str(run.path), config.trust or named >= set(vetted.code))
        if is_frozen:  # A checkpoint has its weights too, so the run they came from may be gone.
            agent = notation.frozen(checkpoint or Run.checkpoint_named_by(player.agent))
        else:
            agent = notation.parse(player.agent)
        entries.append(Entry(tuple(player.seats), agent, settings))
    lineup.settle(
        run.env, entries, {}, config.device, config.trust, named, on_cluster=bool(config.ray)
    )
    return entries


def _require_same_seats(run: Run, env: EnvDescription) -> None:
    then, now = run.env.seats, env.seats
    if list(then) != list(now) or not all(alike(then[name], now[name]) for name in then):
        raise InputError(f"{env.id} no longer has the seats and spaces that {run.path} is for")
