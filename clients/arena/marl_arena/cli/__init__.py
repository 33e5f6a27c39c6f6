"""The `marl` command: it parses, calls one function and draws the result.

A command imports what it needs when it runs, so that `marl --help` answers at once.
"""

import os
import signal
import sys

import typer

from marl_arena.cli import check, envs, export, ladder, matches, serve, tournaments, train
from marl_arena.cli.play import agent, evaluate, watch

app = typer.Typer(
    help="Host multi-agent environments, and train and evaluate agents in them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.train)
app.command("eval")(evaluate)
app.command("compare")(train.compare)
app.command("watch")(watch)
app.command("export")(export.export)
app.command("tournament")(tournaments.tournament)
app.add_typer(ladder.app, name="ladder")
app.command("check")(check.check)
app.command("serve")(serve.serve)
app.add_typer(matches.app, name="match")
app.command("agent")(agent)
app.command("envs")(envs.envs)
app.command("describe")(envs.describe)


def main() -> None:
    """Exits with 0 if done, 2 for wrong input, 1 if it failed while running, 130 if interrupted."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its complaints repeat what our errors say.
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell's `&` would have SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="marl")
    except Exception as error:
        from marl.errors import ArenaError, InputError

        if not isinstance(error, ArenaError | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
