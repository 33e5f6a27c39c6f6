import subprocess
import sys

import pytest
import typer

import marl_server
from marl_arena.cli import app, options


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("0.5", 0.5),
        ("3e-4", 3e-4),
        ("true", True),
        ("True", True),
        ("None", None),
        ("[1,2]", [1, 2]),
        ("rgb_array", "rgb_array"),
        ("8x8", "8x8"),
        ("a=b", "a=b"),
    ],
)
def test_a_value_gets_its_type(text, value):
    found = options.values("--kw", [f"key={text}"])["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("texts", [["N"], ["=2"], ["N=2", "N=3"]])
def test_a_pair_that_is_incomplete_or_contradicted_is_refused(texts):
    with pytest.raises(typer.BadParameter):
        options.values("--kw", texts)


def test_help_loads_nothing_heavy():
    code = "from marl_arena.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "grpc"}


def test_describe_gives_an_algorithms_defaults(marl):
    assert marl("describe", "ddpg", "--json").json()["settings"]["noise"]["default"] == "gaussian"


def test_describe_gives_the_seats_of_an_env_with_its_arguments(marl):
    env = marl("describe", "mpe/simple_spread-v4", "--kw", "N=2", "--json").json()
    assert env["roles"] == env["sides"] == [list(env["seats"])] == [["agent_0", "agent_1"]]


def test_envs_lists_both_registries_and_folds_a_packages_ids_unless_they_are_asked_for(marl):
    with marl_server.serve() as server:
        folded, some, none = (
            marl("envs", *glob, "--server", server.address) for glob in ([], ["rware-*"], ["nix"])
        )
    assert {"CartPole-v1", "mpe/simple_spread-v4", "ALE/*", "rware-*"} <= set(folded.out.split())
    assert folded.out.count("\n") < 150
    assert f"rware-* ({len(some.out.splitlines()) - 1} ids)" in folded.out
    assert (none.status, none.out) == (2, "")


def test_every_flag_of_every_command_has_help():
    def flags(command):
        yield from (each for each in command.params if each.opts[0].startswith("--"))
        for subcommand in getattr(command, "commands", {}).values():
            yield from flags(subcommand)

    found = list(flags(typer.main.get_command(app)))
    assert ["--server"] in [flag.opts for flag in found]
    assert [flag.opts for flag in found if not flag.help] == []
