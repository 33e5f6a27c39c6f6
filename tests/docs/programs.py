"""The programs that a page may run. One that cannot run in the suite says why, and is checked."""

import importlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import marl_arena
from marl.system import addresses
from marl_arena import cli, evaluation
from tests.e2e.commands import ROOT

_SYSTEM = os.environ["PATH"]
_STEPS, _EPISODES = 1_200, 2


def shrink():
    """Make small the sizes that a page leaves to defaults and configs, and all tournaments."""
    train, evaluate, tournament = marl_arena.train, marl_arena.evaluate, marl_arena.tournament

    def small_train(*words, steps=None, resume=None, seeds=None, **flags):
        steps = steps if resume else steps or _STEPS
        return train(*words, steps=steps, resume=resume, seeds=seeds and seeds[:2], **flags)

    def small_evaluate(*words, episodes=None, **flags):
        return evaluate(*words, episodes=episodes and min(episodes, _EPISODES), **flags)

    def small_tournament(*words, blocks=None, resume=None, replays=None, **flags):
        blocks = 2 if blocks else None if resume else 1
        return tournament(*words, blocks=blocks, resume=resume, replays=0, **flags)

    marl_arena.train, marl_arena.evaluate = small_train, small_evaluate
    marl_arena.tournament, evaluation.EPISODES = small_tournament, _EPISODES


def marl(*arguments):
    addresses.DEFAULT = os.environ["DEFAULT_ADDRESS"]
    if arguments[0] == "serve" and not any(word.startswith("--listen") for word in arguments):
        arguments += ("--listen", addresses.DEFAULT)
    sys.argv = ["marl", *arguments]
    cli.main()


def python(first, *rest):
    addresses.DEFAULT = os.environ.get("DEFAULT_ADDRESS", addresses.DEFAULT)
    if first != "-m":
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent.absolute()))
        runpy.run_path(first, run_name="__main__")
        return
    module, *_ = sys.argv = list(rest)
    if module.startswith("benchmarks."):
        # One takes minutes on an idle machine, and may rewrite a page. So it only reads its flags.
        is_package = (ROOT / module.replace(".", "/")).is_dir()
        importlib.import_module(f"{module}.__main__" if is_package else module)._parse()
    else:
        sys.modules.pop(module, None)
        runpy.run_module(module, run_name="__main__")


def make(*arguments):
    """Its targets install packages, run this suite or take an hour. So it only plans them."""
    return _system("make", "--dry-run", *arguments)


def sudo(program, verb, *arguments):
    """A test may not change the machine. So the packages must be ones that CI has installed."""
    assert (program, verb) == ("apt-get", "install")
    packages = [word for word in arguments if not word.startswith("-")]
    return _system("dpkg", "--status", *packages) if Path("/etc/debian_version").exists() else 0


def cmake(*arguments):
    """In the checkout, where `make test` has built already."""
    return _system("cmake", *arguments)


def ctest(*arguments):
    return _system("ctest", "--no-tests=error", *arguments)


def node(*arguments):
    return subprocess.call([_found("node"), *arguments])


def openssl(*arguments):
    return subprocess.call([_found("openssl"), *arguments])


def _system(name, *arguments):
    variables = {"PATH": _SYSTEM}  # And none from a `make` that runs the suite.
    return subprocess.call([_found(name), *arguments], cwd=ROOT, env=variables)


def _found(name):
    return shutil.which(name, path=_SYSTEM) or name


PROGRAMS = {
    program.__name__: program for program in (marl, python, make, sudo, cmake, ctest, node, openssl)
}
