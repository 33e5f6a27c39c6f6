"""The public surface, a fact to a line. Running this adds the new facts to surface.txt."""

import inspect
import typing
from pathlib import Path

import typer.main

import marl
import marl_arena
import marl_client
import marl_server
from marl import blocks
from marl.learners import ALGORITHMS
from marl_arena import ladder
from marl_arena.cli import app
from marl_server.limits import Limits

PROMISED = Path(__file__).with_name("surface.txt")
_EXPORTED = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (marl, blocks, marl.ratings, marl_client, marl_server, marl_arena, ladder)
    for name in package.__all__
}
_BUILT_BY_USERS = (marl.Agent, marl.Decision, marl.LessonRequest, marl.Report, marl.View)
_BUILT_BY_USERS += (
    blocks.Checkpointer,
    blocks.ObservationEncoder,
    blocks.EpsilonGreedyPolicy,
    blocks.TargetNetwork,
)


def facts():
    for path, value in _EXPORTED.items():
        yield from _member(path, value)
    yield from _command("marl", typer.main.get_command(app))
    yield from (f"limit {name}" for name in Limits.model_fields)
    for name, algorithm in ALGORITHMS.items():
        yield from (f"{name} --set {setting}" for setting in algorithm.settings.model_fields)


def _member(path, value):
    yield path
    if inspect.isfunction(value):
        yield from _parameters(path, value)
        yield from _results(f"{path}()", inspect.signature(value).return_annotation)
    elif inspect.isclass(value):
        if value in _BUILT_BY_USERS:
            yield from _parameters(path, value)
        yield from _contents(path, value)


def _parameters(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        name = f"{path}({parameter.name})"
        yield name
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} is at {position}"
        if parameter.default is not parameter.empty or parameter.kind == parameter.VAR_KEYWORD:
            yield f"{name} is optional"


def _contents(path, kind):
    for base in filter(_is_ours, kind.__mro__):
        for name, annotation in inspect.get_annotations(base).items():
            if _is_public(name):
                yield f"{path}.{name}"
                yield from _results(f"{path}.{name}", annotation)
        for name, member in vars(base).items():
            if _is_public(name):
                yield from _member(f"{path}.{name}", getattr(member, "__func__", member))


def _results(path, annotation):
    """What users can reach through a value of this type, where no `__all__` names the type."""
    for argument in typing.get_args(annotation):
        yield from _results(path, argument)
    if _is_ours(annotation) and annotation not in _EXPORTED.values():
        yield from _contents(path, annotation)


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("marl")


def _is_public(name):
    return not name.startswith("_") or name in ("__enter__", "__getitem__", "__len__")


def _command(path, command):
    yield path
    yield from (f"{path} {flag}" for p in command.params for flag in p.opts if flag[0] == "-")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


if __name__ == "__main__":
    known = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{fact}\n" for fact in sorted({*known, *facts()})))
