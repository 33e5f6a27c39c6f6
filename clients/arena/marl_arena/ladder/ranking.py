"""`marl ladder standings` and `marl ladder final`. They work whether or not the ladder runs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from marl.errors import InputError
from marl.ratings.games import Game
from marl.v1 import tournament_pb2 as pb
from marl.wire.envs import encode_groups
from marl_arena import console
from marl_arena.ladder.folder import LadderFolder, Upload, in_play, owner_of, privately_writable
from marl_arena.launch.process import log_of
from marl_arena.launch.server import ServerOptions
from marl_arena.tournaments import report
from marl_arena.tournaments.command import tournament
from marl_arena.tournaments.folder import TournamentFile, new_folder
from marl_arena.tournaments.roster import HandIns
from marl_arena.tournaments.summary import Tournament, summarise


def standings(folder: str | os.PathLike[str], *, progress: bool = True) -> Tournament:
    """Rate everyone's current bot by the games so far, and write the reports into the folder."""
    ladder = LadderFolder.existing(folder)
    stored = ladder.tournament()
    status = pb.Tournament(
        settings=stored.settings,
        sides=encode_groups(ladder.read().sides),
        entrants=[pb.Tournament.Presence(entrant=each) for each in stored.entrants.values()],
        voided=stored.voided,
        void_reason=stored.void_reason,
    )
    names = shown_names(status)
    for presence in status.entrants:
        presence.entrant.name = names[presence.entrant.name]
    games = [renamed(game, names) for game in stored.games]
    result = summarise(status, games, ladder.path, console.Warnings(progress))
    logs = {shown: log_of(ladder.logs, name) for name, shown in names.items()}
    watch = TournamentFile.read(ladder.path).watch_command()
    report.write(result, status, games, log=logs.__getitem__, watch=watch)
    return result


def final(
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    blocks: int | None = None,
    concurrency: int | None = None,
    seed: int | None = None,
    replays: int | None = None,
    progress: bool = True,
) -> Tournament:
    """Play a new round robin, in the sandbox, of each participant's latest accepted submission.

    It has the ladder's env, clock and memory, and neither its games nor the host's bots.
    """
    require_no_shared_server()
    ladder = LadderFolder.existing(folder)
    saved, stored = TournamentFile.read(ladder.path), ladder.tournament()
    latest = in_play(uploads := ladder.uploads(), stored.entrants.values())
    if len(latest) < 2:
        raise InputError(f"a final needs two people with an accepted bot, and has {len(latest)}")
    warnings = console.Warnings(progress)
    for text in _absences(ladder.secrets(), uploads, latest):
        warnings.add(text)
    rules = rules_in(stored.settings)
    rules.update(concurrency=concurrency, seed=seed)
    with privately_writable(new_folder(out, saved.env)):
        result = tournament(
            saved.factory or saved.env,
            HandIns(
                ladder.path, {name: ladder.code / latest[name].sha256 for name in sorted(latest)}
            ),
            **rules,
            kw=saved.kwargs,
            sandbox=True,
            memory=saved.memory,
            blocks=blocks,
            out=out,
            replays=replays,
            progress=progress,
        )
    return replace(result, warnings=[*warnings.texts, *result.warnings])


def _absences(
    invited: Iterable[str], uploads: Iterable[Upload], latest: Mapping[str, Upload]
) -> Iterator[str]:
    """What a host who gives marks should know."""
    if absent := [repr(name) for name in invited if name not in latest]:
        yield f"These have no bot on the ladder, and do not play: {', '.join(absent)}."
    for name, upload in {each.participant: each for each in uploads}.items():
        if name in latest and not upload.accepted:
            state = "is still on trial" if upload.accepted is None else "was refused"
            yield f"Submission {upload.number} of {name!r} {state}: {latest[name].number} plays."


def rules_in(settings: pb.TournamentSettings) -> dict[str, Any]:
    """The keywords of `tournament` that a ladder keeps from its first start."""
    return {
        "format": settings.format,
        "move_time": settings.clock.move_seconds,
        "reserve": settings.clock.reserve_seconds,
        "startup_time": settings.startup_seconds,
        "opening_moves": settings.opening_moves,
        "concurrency": settings.concurrency,
        "max_episode_steps": settings.env.max_episode_steps or None,
        "no_fast": settings.no_fast,
        "seed": settings.seed,
    }


def require_no_shared_server() -> None:
    if ServerOptions().shared_address:
        raise InputError("a ladder runs a server of its own. Unset MARL_SERVER.")


def shown_names(status: pb.Tournament) -> dict[str, str]:
    """By entrant. A current bot goes by its owner's name, and an earlier one keeps its number."""
    entrants = (presence.entrant for presence in status.entrants)
    return {each.name: each.name if each.retired else owner_of(each.name) for each in entrants}


def renamed(game: Game, names: Mapping[str, str]) -> Game:
    seats = {seat: names[name] for seat, name in game.seats.items()}
    return replace(game, pairing=tuple(names[name] for name in game.pairing), seats=seats)
