"""The flags that several commands have, and how their text is read."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Option

Command = TypeVar("Command", bound=Callable[..., None])


def _repeated(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{help} May be repeated.")


Out = Annotated[Path | None, Option(metavar="RUN", help="The folder for the run.")]
Kw = Annotated[list[str] | None, _repeated("--kw", "KEY=VALUE", "An argument for the env.")]
MaxEpisodeSteps = Annotated[
    int | None, Option(metavar="N", help="Truncate every episode after this many steps.")
]
CheckpointEvery = Annotated[
    int | None,
    Option(metavar="STEPS", help="By default 10,000 to 200,000, by the steps. 0 for never."),
]
Seat = Annotated[
    list[str] | None, _repeated("--seat", "GLOB=AGENT", "One process for each matching seat.")
]
Group = Annotated[
    list[str] | None,
    _repeated("--group", "GLOB=AGENT", "One process, and one set of weights, for them all."),
]
Team = Annotated[list[str] | None, _repeated("--team", "GLOB", "Seats that share a table.")]
Set = Annotated[
    list[str] | None,
    _repeated("--set", "[SEAT.]KEY=VALUE", "A learner's setting: see `marl describe ALGO`."),
]
Device = Annotated[
    list[str] | None,
    _repeated(
        "--device", "[GLOB=]D", "auto (the default), cpu, cuda:N or mps; with --ray, 0.5gpu."
    ),
]
Copies = Annotated[
    int | None, Option(metavar="N", help="Copies of the env that are played at once.")
]
Workers = Annotated[int | None, Option(metavar="N", help="Processes that step the copies.")]
Seed = Annotated[int, Option(metavar="N", help="Decides the episodes and the agents' own seeds.")]
NoFast = Annotated[bool, Option("--no-fast", help="Always step the upstream env.")]
Pipeline = Annotated[
    bool | None,
    Option("--pipeline/--no-pipeline", help="Step envs, act and update at the same time."),
]
Trust = Annotated[bool, Option("--trust", help="Run the agent or env code that a run names.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def _text(metavar: str, help: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=help)]


def _file(help: str) -> Any:
    return Annotated[Path | None, Option(metavar="FILE", help=help)]


_SERVER_FLAGS = {
    "server": _text("HOST:PORT", "The server to use; or set MARL_SERVER."),
    "listen": _text("HOST:PORT", "Where the private server listens."),
    "token_file": _file("Holds the operator's token; or set MARL_TOKEN."),
    "tls_ca": _file("Use TLS, and trust this certificate; or set MARL_TLS_CA."),
    "insecure": Annotated[
        bool | None, Option("--insecure", help="Let the server do without a token.")
    ],
    "tls_cert": _file("Serve TLS with this certificate."),
    "tls_key": _file("The certificate's private key."),
    "web": _text("HOST:PORT", "Serve the live page and the metrics here."),
    "ray": _text("ADDRESS", "Run workers and learners on this Ray cluster."),
}


def server_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command these of the server's flags. It receives them in its `**` parameter."""

    def decorate(command: Command) -> Command:
        signature, kind = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(name, kind, default=None, annotation=_SERVER_FLAGS[name])
            for name in names
        ]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return decorate


client_flags = server_flags("server", "token_file", "tls_ca")
all_server_flags = server_flags(*_SERVER_FLAGS)


def pairs(flag: str, texts: Iterable[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise typer.BadParameter(f"{text!r} must have the form NAME=VALUE", param_hint=flag)
        if found.setdefault(key, value) != value:
            raise typer.BadParameter(f"{key!r} is given twice", param_hint=flag)
    return found


def values(flag: str, texts: Iterable[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs, each value read as JSON, or else as Python, or else as text."""
    from marl_client.command import typed_value

    return {key: typed_value(text) for key, text in pairs(flag, texts).items()}


def devices(texts: Iterable[str] | None) -> dict[str, str]:
    return pairs("--device", (text if "=" in text else f"*={text}" for text in texts or ()))
