"""`marl ladder`."""

import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from marl_arena.cli import options, output, tournaments
from marl_arena.cli.tournaments import number

app = typer.Typer(
    help="Host a standing competition, or hand a bot in to one.", no_args_is_help=True
)

Folder = Annotated[Path, Argument(metavar="DIR", help="The ladder's folder.")]


@app.command()
@options.server_flags("tls_cert", "tls_key")
def serve(
    out: Annotated[
        Path, Option(metavar="DIR", help="Its folder. The same one goes on where it stopped.")
    ],
    words: Annotated[
        list[str] | None,
        Argument(metavar="ENV [NAME=AGENT]...", help="The env, and bots of your own."),
    ] = None,
    web: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where its page is served.")
    ] = None,
    remove: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Take this bot, or person's bot, off it. May be repeated."),
    ] = None,
    uploads: Annotated[int | None, number("For each person in 24 hours; by default 20.")] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="For each bot; by default 1G.")
    ] = None,
    blocks: Annotated[int | None, number("The most for a pairing; by default 20.")] = None,
    format: tournaments.Format = None,
    move_time: Annotated[
        float | None, Option(metavar="S", help="For a move; by default 10.")
    ] = None,
    reserve: tournaments.Reserve = None,
    startup_time: tournaments.StartupTime = None,
    opening_moves: tournaments.OpeningMoves = None,
    concurrency: tournaments.Concurrency = None,
    kw: options.Kw = None,
    max_episode_steps: options.MaxEpisodeSteps = None,
    no_fast: options.NoFast = False,
    seed: tournaments.SecretSeed = None,
    trust: options.Trust = False,
    **flags: Any,
) -> None:
    """Run a ladder and its page until Ctrl-C or SIGTERM."""
    # Or matchmaking's threads would spin against bots on the clock. NumPy reads it when imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from marl.system.addresses import is_loopback
    from marl_arena import console, ladder

    env, bots = tournaments.env_and_entrants(words)
    with ladder.serve(
        env,
        bots,
        out=out,
        web=web,
        remove=remove or (),
        uploads=uploads,
        memory=memory,
        blocks=blocks,
        format=format,
        move_time=move_time,
        reserve=reserve,
        startup_time=startup_time,
        opening_moves=opening_moves,
        concurrency=concurrency,
        kw=options.values("--kw", kw),
        max_episode_steps=max_episode_steps,
        no_fast=no_fast or None,
        seed=seed,
        trust=trust,
        **flags,
    ) as running:
        signal.signal(signal.SIGTERM, _exit)
        print(f"listening on {running.address}", flush=True)
        alone = ", for this machine alone" * is_loopback(running.address)
        console.say(f"the leaderboard is at {running.url}{alone}")
        running.wait()


def _exit(*_: object) -> None:
    raise typer.Exit


@app.command()
def invite(
    folder: Folder,
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="With none, all links are shown.")
    ] = None,
    from_: Annotated[
        Path | None, Option("--from", metavar="FILE.csv", help="A list with a column of names.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Give each person a private link. Whoever has one keeps it."""
    from marl_arena import console, ladder

    result = ladder.invite(folder, names or (), from_=from_)
    if json:
        output.as_json(result)
    else:
        output.table(("name", "link"), ((each.name, each.link) for each in result.participants))
        console.say(f"all the links are in {folder / 'links.csv'}")


@app.command()
def submit(
    path: Annotated[Path, Argument(metavar="PATH", help="A folder, a zip or one file.")],
    link: Annotated[str, Option("--link", metavar="LINK", help="Your private link, in quotes.")],
    tls_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Trust this certificate of the host's.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Hand in a bot, and wait for the verdict of its trial game."""
    from marl.errors import InputError
    from marl_arena import ladder

    result = ladder.submit(path, link=link, tls_ca=tls_ca)
    if json:
        output.as_json(result)
    elif result.accepted:
        print(f"accepted, with the SHA-256 {result.sha256}")
    if not result.accepted:
        raise InputError(f"{path} is refused: {result.reason}")


@app.command()
def standings(folder: Folder, json: options.Json = False) -> None:
    """Show the ratings so far, and write the report."""
    from marl_arena import ladder

    (output.as_json if json else tournaments.show)(ladder.standings(folder))


@app.command()
def final(
    folder: Folder,
    out: Annotated[Path, Option(metavar="DIR2", help="The folder for the results.")],
    blocks: Annotated[int | None, number("Blocks for each pairing; by default 20.")] = None,
    concurrency: tournaments.Concurrency = None,
    seed: tournaments.SecretSeed = None,
    replays: tournaments.Replays = None,
    json: options.Json = False,
) -> None:
    """Play a new round robin of everyone's latest accepted submission."""
    from marl_arena import ladder

    result = ladder.final(
        folder, out=out, blocks=blocks, concurrency=concurrency, seed=seed, replays=replays
    )
    (output.as_json if json else tournaments.show)(result)
