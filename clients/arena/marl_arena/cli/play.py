"""`marl eval`, `marl agent` and `marl watch`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import marl_arena
from marl_arena.cli import options, output


@options.client_flags
def evaluate(
    target: Annotated[str, Argument(metavar="RUN|ENV", help="RUN, RUN@STEP, RUN@best, or an env.")],
    seat: options.Seat = None,
    group: options.Group = None,
    episodes: Annotated[
        int | None, Option(metavar="N", help="How many to play: 100 or, with a human, 3.")
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Write each episode's seed and actions, as JSONL.")
    ] = None,
    exploitability: Annotated[
        bool, Option("--exploitability", help="Also work that out, for an openspiel/ game.")
    ] = False,
    kw: options.Kw = None,
    max_episode_steps: options.MaxEpisodeSteps = None,
    set: options.Set = None,
    device: options.Device = None,
    copies: options.Copies = None,
    workers: options.Workers = None,
    no_fast: options.NoFast = False,
    pipeline: options.Pipeline = None,
    seed: Annotated[
        int | None,
        Option(metavar="N", help="By default 0; for a run, one unseen; with a human, random."),
    ] = None,
    trust: options.Trust = False,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Estimate each seat's return, for a run or for any agents."""
    result = marl_arena.evaluate(
        target,
        seat=options.pairs("--seat", seat),
        group=options.pairs("--group", group),
        episodes=episodes,
        record=record,
        exploitability=exploitability,
        kw=options.values("--kw", kw),
        max_episode_steps=max_episode_steps,
        set=options.values("--set", set),
        device=options.devices(device),
        copies=copies,
        workers=workers,
        no_fast=no_fast,
        pipeline=bool(pipeline),
        seed=seed,
        trust=trust,
        **flags,
    )
    (output.as_json if json else output.evaluation)(result)


@options.client_flags
def agent(
    agent: Annotated[
        str,
        Argument(
            metavar="AGENT", help="random, a learner, a run, policy.onnx, bot.py or bot.py:Name."
        ),
    ],
    match: Annotated[str | None, Option(metavar="NAME", help="The match to join.")] = None,
    seat: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="The seats to take; by default all free ones."),
    ] = None,
    ticket: Annotated[
        str | None, Option(metavar="T", help="Instead of --match and --seat; or set MARL_TICKET.")
    ] = None,
    set: options.Set = None,
    device: Annotated[str, Option(metavar="D", help="auto, cpu, cuda:N or mps.")] = "auto",
    out: options.Out = None,
    checkpoint_every: options.CheckpointEvery = None,
    trust: options.Trust = False,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Play seats of a match on a running server, in this process."""
    # Other players are likely to share the cores. NumPy reads this when it is imported.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from marl_arena.training import standalone

    played = standalone.join(
        agent,
        match=match,
        seats=seat or (),
        ticket=ticket,
        settings=options.values("--set", set),
        device=device,
        out=out,
        checkpoint_every=checkpoint_every,
        trust=trust,
        **flags,
    )
    if json:
        output.as_json(played)
    else:
        print(f"the match finished after {played.steps:,} steps and {played.updates:,} updates")


@options.client_flags
def watch(
    target: Annotated[
        str,
        Argument(metavar="RUN|FILE|DIR", help="A run, a file from --record, or a tournament."),
    ],
    game: Annotated[
        int | None, Option(metavar="ID", help="The tournament's game, as in its games.csv.")
    ] = None,
    episode: Annotated[
        int | None, Option(metavar="N", help="The record's episode; by default its first.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="For a run; by default one unseen in training.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The GIF; by default with what it shows.")
    ] = None,
    trust: options.Trust = False,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Write a GIF of one episode of a run, a record or a tournament."""
    film = marl_arena.watch(
        target,
        game=game,
        episode=episode,
        seed=seed,
        out=out,
        trust=trust,
        **flags,
    )
    if json:
        output.as_json(film)
        return
    print(f"{film.env}: {film.steps:,} steps")
    if not film.forfeits:
        returns = ((seat, output.number(r)) for seat, r in film.returns.items())
        output.table(("seat", "return"), returns)
    if film.entrants:
        from marl_arena.tournaments.summary import result_of

        output.table(("seat", "entrant"), film.entrants.items())
        print(result_of(film.entrants, film.forfeits, film.winner) or "no winner")
    print(f"the picture is in {film.out}")
