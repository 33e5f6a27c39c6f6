"""`marl eval` and `marl agent`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import marl_arena
from marl_arena.cli import options, output


def evaluate(
    target: Annotated[str, Argument(metavar="RUN|ENV", help="RUN, RUN@STEP, RUN@best, or an env.")],
    seat: options.Seat = None,
    group: options.Group = None,
    episodes: Annotated[int, Option(metavar="N", help="How many episodes to play.")] = 100,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Write each episode's seed and actions, as JSONL.")
    ] = None,
    kw: options.Kw = None,
    set: options.Set = None,
    device: options.Device = None,
    copies: options.Copies = None,
    workers: options.Workers = None,
    no_fast: options.NoFast = False,
    seed: Annotated[
        int | None, Option(metavar="N", help="By default 0 or, for a run, one unseen in training.")
    ] = None,
    trust: options.Trust = False,
    server: options.Server = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    json: options.Json = False,
) -> None:
    """Estimate each seat's return, for a run or for any agents."""
    result = marl_arena.evaluate(
        target,
        seat=options.pairs("--seat", seat),
        group=options.pairs("--group", group),
        episodes=episodes,
        record=record,
        kw=options.values("--kw", kw),
        set=options.values("--set", set),
        device=options.devices(device),
        copies=copies,
        workers=workers,
        no_fast=no_fast,
        seed=seed,
        trust=trust,
        server=server,
        token_file=token_file,
        tls_ca=tls_ca,
    )
    (output.as_json if json else output.evaluation)(result)


def agent(
    agent: Annotated[
        str, Argument(metavar="AGENT", help="random, a learner, a run, bot.py or bot.py:Name.")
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
    device: Annotated[str, Option(metavar="D", help="auto, cpu or cuda:N.")] = "auto",
    out: options.Out = None,
    trust: options.Trust = False,
    server: options.Server = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    json: options.Json = False,
) -> None:
    """Play seats of a match on a running server, in this process."""
    from marl_arena import hosting, solo

    played = solo.join(
        agent,
        match=match,
        seats=seat or (),
        ticket=ticket,
        settings=options.values("--set", set),
        device=device,
        out=out,
        trust=trust,
        server=server,
        token=hosting.read_token(token_file),
        tls_ca=tls_ca,
    )
    if json:
        output.as_json(played)
    else:
        print(f"the match finished after {played.steps:,} steps and {played.updates:,} updates")
