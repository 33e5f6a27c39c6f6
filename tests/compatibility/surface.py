"""The public surface, a fact to a line. Running this adds the new facts to surface.txt."""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import marl
import marl_arena
import marl_client
import marl_server
from marl.learners import ALGORITHMS
from marl_arena.cli import app
from marl_server.limits import Limits

PROMISED = Path(__file__).with_name("surface.txt")


def facts():
    for package in (marl, marl.ratings, marl_client, marl_server, marl_arena):
        for name in package.__all__:
            yield from _member(f"{package.__name__}.{name}", getattr(package, name))
    yield from _command("marl", typer.main.get_command(app))
    yield from (f"limit {name}" for name in Limits.model_fields)
    for name, algorithm in ALGORITHMS.items():
        yield from (f"{name} --set {setting}" for setting in algorithm.settings.model_fields)


def _member(path, value):
    yield path
    if inspect.isfunction(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            where = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else position
            needed = "" if parameter.default is parameter.empty else ", optional"
            yield f"{path}({parameter.name}): {where}{needed}"
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{path}.{field.name}" for field in fields)
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield from _member(f"{path}.{name}", member if inspect.isfunction(member) else None)


def _command(path, command):
    yield path
    yield from (f"{path} {flag}" for p in command.params for flag in p.opts if flag[0] == "-")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


if __name__ == "__main__":
    known = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{fact}\n" for fact in sorted({*known, *facts()})))
