"""`marl match`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from marl_arena.cli import options, output

if TYPE_CHECKING:
    from marl.v1.match_pb2 import Match
    from marl_client.services import MatchClient

app = typer.Typer(help="Create, list and delete matches on a running server.", no_args_is_help=True)


@app.command()
@options.client_flags
def create(
    env: Annotated[str, Argument(metavar="ENV", help="An id from `marl envs`.")],
    name: Annotated[str, Option("--name", metavar="NAME", help="What agents join it by.")],
    steps: Annotated[
        int | None, Option(metavar="N", help="Steps over all copies; by default no limit.")
    ] = None,
    team: options.Team = None,
    kw: options.Kw = None,
    max_episode_steps: options.MaxEpisodeSteps = None,
    copies: options.Copies = 16,
    workers: options.Workers = None,
    no_fast: options.NoFast = False,
    pipeline: options.Pipeline = None,
    grant_state: Annotated[
        bool, Option("--grant-state", help="Give players the env's global state, as mappo uses.")
    ] = False,
    seed: options.Seed = 0,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Create a training match. It begins when every seat is taken."""
    from marl.wire.envs import encode_groups
    from marl_client.services import checked_env, match_settings

    settings = match_settings(
        name=name,
        env=checked_env(env, options.values("--kw", kw), max_episode_steps),
        steps=steps,
        teams=encode_groups([glob] for glob in team or ()),
        copies=copies,
        workers=workers,
        no_fast=no_fast,
        pipeline=bool(pipeline),
        grant_state=grant_state,
        seed=seed,
        training=True,
    )
    summary = _summary(_connect(**flags).create(settings).match)
    if json:
        output.as_json(summary)
        return
    print(f"created {name}, which waits for {', '.join(summary['free'])}")
    for number, seats in enumerate(summary["teams"], 1):
        print(f"team {number}: {', '.join(seats)}")


@app.command("list")
@options.client_flags
def list_(
    json: options.Json = False,
    **flags: Any,
) -> None:
    """List the matches, and the seats that they wait for."""
    summaries = [_summary(match) for match in _connect(**flags).all()]
    if json:
        output.as_json({"matches": summaries})
        return
    columns = ("name", "env", "state", "steps", "episodes", "voided")
    rows = ([*(summary[c] for c in columns), " ".join(summary["free"])] for summary in summaries)
    output.table((*columns, "free seats"), rows)


@app.command()
@options.client_flags
def delete(
    name: Annotated[str, Argument(metavar="NAME")],
    **flags: Any,
) -> None:
    """End a match if it is still going, and forget it."""
    _connect(**flags).delete(name)
    print(f"deleted {name}")


def _connect(server: str | None, token_file: Path | None, tls_ca: Path | None) -> "MatchClient":
    from marl_arena.launch.server import read_token
    from marl_client.client import open_connection
    from marl_client.services import MatchClient

    return MatchClient(open_connection(server, read_token(token_file), tls_ca))


def _summary(match: "Match") -> dict[str, Any]:
    state = "playing" if match.started else "waiting"
    if match.HasField("end"):
        state = "finished" if match.end.reason == match.end.REASON_FINISHED else "ended early"
    # Before it begins, or after its server's restart, it also waits for those who have a ticket.
    present = (player for player in match.players if player.connected or state != "waiting")
    held = {seat for player in present for seat in player.seats}
    return {
        "name": match.settings.name,
        "env": match.settings.env.id,
        "state": state,
        "steps": match.steps,
        "episodes": match.episodes,
        "voided": match.voided,
        "seats": list(match.seats),
        "free": [seat for seat in match.seats if seat not in held],
        "teams": [list(team.seats) for team in match.teams],
    }
