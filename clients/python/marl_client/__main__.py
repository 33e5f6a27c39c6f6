"""`python -m marl_client`: plays one bot, as `marl agent` does, with only the client installed."""

import argparse
import os
import shlex
import subprocess
import sys

from marl.agent import Agent, RandomAgent, Setup
from marl.errors import ArenaError, InputError, NotFoundError
from marl.rows import Rows
from marl.system.processes import environment
from marl.system.references import users_traceback
from marl.v1 import play_pb2 as pb
from marl_client import agents
from marl_client.client import open_connection, open_stream
from marl_client.command import connection_flags, run_command
from marl_client.connection import Connection
from marl_client.names import AgentName, parse_bot
from marl_client.play import play
from marl_client.stdio import StdioAgent


def main() -> int:
    return run_command(_run)


def _run() -> None:
    flags = _parser().parse_args()
    name = _bot(flags.agent)
    connection = open_connection(flags.server, None, flags.tls_ca)
    with connection.channel:
        (_run_program if name.kind == "command" else _play)(name, connection, flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m marl_client",
        description="Play a bot in a match or a tournament on a running server.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("agent", metavar="AGENT", help="random, bot.py[:Name], policy.onnx, stdio:CMD or a folder.")
    connection_flags(parser)
    add("--match", metavar="NAME", help="Instead of a ticket. A server's token goes in MARL_TOKEN.")
    add("--seat", metavar="GLOB", action="append", help="The match's seats; by default all free.")
    add("--device", metavar="D", default="cpu", help="What a class finds in setup.device.")
    return parser


def _bot(text: str) -> AgentName:
    if name := parse_bot(text):
        return name
    raise NotFoundError(
        f"{text!r} is not `random`, a .py or .onnx file, stdio:COMMAND, or a folder with bot.py or "
        "an executable `run` or `play`. A built-in learner or a run is played by `marl agent`, "
        "which needs the whole project: `pip install .` in a clone."
    )


def _play(name: AgentName, connection: Connection, flags: argparse.Namespace) -> None:
    from_model = agents.load_model(name.text) if name.kind == "model" else None

    def build(setup: Setup) -> Agent:
        if from_model:
            return from_model(setup)
        if name.kind == "random":
            return RandomAgent(setup)
        if name.kind == "stdio":
            return StdioAgent(name, setup)
        agents.prepare_process(name, setup.seed)
        return agents.load(name.target)(setup)

    stream, join = open_stream(connection, flags.match, flags.seat or [], flags.ticket)
    device, progress = flags.device, _Progress()
    about = {"agent": name.text, "device": device, "pid": str(os.getpid())}
    try:
        play(stream, join, build, device=device, settings={}, about=about, observer=progress)
    except ArenaError:
        raise
    except Exception as error:
        raise ArenaError(f"{flags.agent}:\n{users_traceback(error)}") from None
    print(f"play finished after {progress.steps:,} steps")


def _run_program(name: AgentName, connection: Connection, flags: argparse.Namespace) -> None:
    if not (ticket := flags.ticket or os.environ.get("MARL_TICKET")):
        raise InputError(f"{flags.agent} is a program of its own, so it needs a ticket")
    variables = {"MARL_SERVER": connection.address, "MARL_TICKET": ticket}
    if connection.tls_ca:
        variables["MARL_TLS_CA"] = str(connection.tls_ca)
    try:
        code = subprocess.call(
            shlex.split(name.target), cwd=name.folder, env=environment(variables)
        )
    except OSError as error:
        raise InputError(f"cannot start {flags.agent}: {error.strerror}") from None
    if code:
        raise ArenaError(f"{flags.agent} exited with {code}")


class _Progress:
    """The `PlayObserver` that says when play begins, and counts the steps of all matches."""

    steps, _before, _joined = 0, 0, False

    def on_start(self, start: pb.Start, agent: Agent) -> None:
        if not self._joined:  # A tournament has many matches.
            seats = ", ".join(seat.name for seat in start.seats)
            print(f"joined {start.match} as {seats}", file=sys.stderr)
        self._joined, self._before = True, self.steps

    def on_rows(self, step: int, rows: list[Rows]) -> None:
        self.steps = self._before + step

    def on_progress(self, progress: pb.Progress) -> None:
        pass


if __name__ == "__main__":
    sys.exit(main())
