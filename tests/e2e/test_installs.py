"""What is installed works without the checkout. Only the dependencies are borrowed."""

import filecmp
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.e2e.commands import ROOT, SPREAD, run

PACKAGES = ("marl", "marl_arena", "marl_client", "marl_server")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def call(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what git ignores is missing."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "all"]):
        call("git", *author, *arguments, cwd=folder)
    return folder


def wheel(repository, folder):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_demos_command(source, repository, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    python, site = home / "bin/python", next(home.glob("lib/*/site-packages"))
    # A folder in a .pth file is searched, but its own .pth files, ours among them, are not read.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    package = source(repository, tmp_path)
    call(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", package, **outside)

    where = f"for name in {PACKAGES}: print(__import__(name).__file__)"
    files = call(python, "-c", where, **outside).splitlines()
    assert [Path(file).parent for file in files] == [site / name for name in PACKAGES]
    page = "marl_server/web/page"
    assert not filecmp.dircmp(site / page, ROOT / "server" / page).right_only
    demo = ("train", *SPREAD, "--algo", "ddpg", "--steps", 640, "--json")
    trained = run(*demo, program=home / "bin/marl", **outside).json()
    assert [learner["updates"] > 0 for learner in trained["learners"]] == [True, True]
