"""`marl watch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import marl_arena
from marl_arena.cli import options, output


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
    server: options.Server = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    json: options.Json = False,
) -> None:
    """Write a GIF of one episode of a run, a record or a tournament."""
    film = marl_arena.watch(
        target,
        game=game,
        episode=episode,
        seed=seed,
        out=out,
        trust=trust,
        server=server,
        token_file=token_file,
        tls_ca=tls_ca,
    )
    if json:
        output.as_json(film)
        return
    print(f"{film.env}: {film.steps:,} steps")
    output.table(("seat", "return"), ((seat, f"{r:.2f}") for seat, r in film.returns.items()))
    print(f"the picture is in {film.out}")
