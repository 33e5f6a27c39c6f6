"""`marl tournament`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import marl_arena
from marl_arena.cli import options, output

if TYPE_CHECKING:
    from marl_arena.tournaments.summary import Tournament


def number(help: str) -> object:
    return Option(metavar="N", help=help)


def _seconds(help: str) -> object:
    return Option(metavar="S", help=help)


Format = Annotated[
    str | None,
    Option(metavar="F", help="duel, roles, free-for-all or coop; by the env's sides."),
]
Reserve = Annotated[float | None, _seconds("For each game, beyond the move time.")]
StartupTime = Annotated[float | None, _seconds("To join, and to load; by default 60.")]
OpeningMoves = Annotated[int | None, number("Random steps that open each block.")]
Concurrency = Annotated[int | None, number("Matches at once; by default one per core.")]
SecretSeed = Annotated[int | None, number("By default random, and secret.")]
Replays = Annotated[
    int | None, number("Games to draw for the report; by default each entrant's worst.")
]


@options.all_server_flags
def tournament(
    words: Annotated[
        list[str] | None,
        Argument(metavar="ENV NAME=AGENT...", help="With --resume: entrants to add or replace."),
    ] = None,
    entrants: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Each folder, zip or file in it is an entrant."),
    ] = None,
    resume: Annotated[
        Path | None, Option(metavar="DIR", help="Play the games that this tournament lacks.")
    ] = None,
    remove: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="With --resume: take it and its games out. May be repeated."),
    ] = None,
    blocks: Annotated[
        int | None,
        number(
            "Blocks for each pairing; by default 20. A block is every seating once. "
            "With --sprt, the cap."
        ),
    ] = None,
    format: Format = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME=GLOB", help="In roles: it enters only the side with these seats."),
    ] = None,
    move_time: Annotated[
        float | None, _seconds("For a move; by default 10, and 120 for a human. 0: no clock.")
    ] = None,
    reserve: Reserve = None,
    startup_time: StartupTime = None,
    wait: Annotated[float | None, _seconds("For an absent remote entrant; by default 300.")] = None,
    opening_moves: OpeningMoves = None,
    sprt: Annotated[
        str | None, Option(metavar="ELO0,ELO1", help="Stop once the first of two has been tested.")
    ] = None,
    gauntlet: Annotated[
        str | None, Option(metavar="NAME", help="Play it against the rest.")
    ] = None,
    concurrency: Concurrency = None,
    copies: Annotated[int | None, number("Games at once in a match; needs --move-time 0.")] = None,
    kw: options.Kw = None,
    max_episode_steps: options.MaxEpisodeSteps = None,
    no_fast: options.NoFast = False,
    seed: SecretSeed = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder for the results.")] = None,
    replays: Replays = None,
    sandbox: Annotated[
        bool,
        Option("--sandbox", help="Keep local entrants from files, the network and each other."),
    ] = False,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="For each local entrant; in a sandbox 1G by default."),
    ] = None,
    device: Annotated[str, Option(metavar="D", help="cpu, cuda:N, mps or auto.")] = "cpu",
    trust: options.Trust = False,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Find out which agents are better, and how sure that is."""
    env, named = env_and_entrants(words, has_env=not resume)
    result = marl_arena.tournament(
        env,
        [named, *(entrants or ())],
        resume=resume,
        remove=remove or (),
        blocks=blocks,
        format=format,
        only=options.pairs("--only", only),
        move_time=move_time,
        reserve=reserve,
        startup_time=startup_time,
        wait=wait,
        opening_moves=opening_moves,
        sprt=_hypotheses(sprt) if sprt else None,
        gauntlet=gauntlet,
        concurrency=concurrency,
        copies=copies,
        kw=options.values("--kw", kw),
        max_episode_steps=max_episode_steps,
        no_fast=no_fast or None,
        seed=seed,
        out=out,
        replays=replays,
        sandbox=sandbox,
        memory=memory,
        device=device,
        trust=trust,
        **flags,
    )
    (output.as_json if json else show)(result)


def env_and_entrants(
    words: list[str] | None, *, has_env: bool = True
) -> tuple[str | None, dict[str, str]]:
    given = list(words or ())
    env = given.pop(0) if given and has_env and "=" not in given[0] else None
    named = options.pairs("NAME=AGENT", given)
    if len(named) < len(given):
        names = [text.partition("=")[0] for text in given]
        raise typer.BadParameter(
            f"{max(names, key=names.count)!r} is given twice", param_hint="NAME"
        )
    return env, named


def _hypotheses(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not two numbers", param_hint="--sprt") from None


def show(result: "Tournament") -> None:
    from marl_arena.console import listed
    from marl_arena.tournaments.follow import standings
    from marl_arena.tournaments.summary import cause_of, commonest

    print(f"{result.format}: {result.games:,} games, {result.distinct_games:,} of them distinct")
    rows = standings(result, intervals=True)
    output.table(list(rows[0]), (list(row.values()) for row in rows))
    for name, each in commonest(result.forfeits).items():
        won = f", won by {listed(list(each.winners))}" if each.winners else ""
        total = sum(len(other.games) for other in result.forfeits if other.name == name)
        rest = f"; and {more:,} more for other causes" if (more := total - len(each.games)) else ""
        games = f"{len(each.games):,} game" + "s" * (len(each.games) > 1)
        print(f"{name} forfeited {games} ({cause_of(each)}){won}{rest}")
    if test := result.sprt:
        decided = f"accepts {test.decision}" if test.decision else "is undecided"
        print(f"the sequential test {decided} after {test.blocks:,} blocks: LLR {test.llr:.2f}")
    print(f"the report is {Path(result.folder, 'report.html')}")
