"""What is installed works without the checkout. Only the dependencies are borrowed."""

import csv
import filecmp
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from contextlib import ExitStack
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import marl_client
from tests.arena.policies import write_model
from tests.e2e.certificates import self_signed
from tests.e2e.commands import ROOT, SPREAD, Command, run, wait_until

PACKAGES = ("marl", "marl_arena", "marl_client", "marl_server")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
UNSET = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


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


def new_environment(home):
    """Its Python, and its folder of packages."""
    venv.create(home, symlinks=True)
    return home / "bin/python", next(home.glob("lib/*/site-packages"))


def borrow_everything(site):
    # A folder in a .pth file is searched, but its own .pth files, ours among them, are not read.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


def borrow(requirements, site, extra=""):
    """Link to these packages and to what they need, and to nothing else."""
    for needed in map(Requirement, requirements or ()):
        if not needed.marker or needed.marker.evaluate({"extra": extra}):
            package = distribution(needed.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
            borrow(package.requires, site)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_demos_command(source, repository, tmp_path):
    python, site = new_environment(home := tmp_path / "venv")
    borrow_everything(site)
    outside = {"cwd": tmp_path, "env": UNSET}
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


@pytest.fixture(scope="module")
def light_wheel(repository, tmp_path_factory):
    url = f"{git_url(repository, None)}#subdirectory=clients/python"
    return wheel(url, tmp_path_factory.mktemp("light"))


@pytest.fixture(scope="module")
def light(light_wheel, tmp_path_factory):
    return install_light(light_wheel, tmp_path_factory.mktemp("light-venv"))


def install_light(light_wheel, home):
    """A new environment with the light install and what that requires."""
    python, site = new_environment(home)
    call(*PIP, "--python", python, "install", *OFFLINE, light_wheel, env=UNSET)
    (ours,) = distributions(path=[str(site)])
    borrow(ours.requires, site)
    return python, site


def test_the_light_install_is_the_same_from_a_url_a_clone_and_an_sdist(
    light_wheel, repository, tmp_path
):
    def contents(path):
        with zipfile.ZipFile(path) as files:
            return {name: files.read(name) for name in files.namelist()}

    folder = repository / "clients/python"
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=folder)
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert contents(wheel(folder, tmp_path / "clone")) == contents(light_wheel)
    assert contents(wheel(sdist, tmp_path / "sdist")) == contents(light_wheel)


def test_the_light_install_is_small_and_has_no_torch(light):
    _, site = light
    packages = list(distributions(path=[str(site)]))
    assert {"numpy", "grpcio"} <= {each.name for each in packages}
    assert "torch" not in {each.name for each in packages}
    files = (Path(file.locate()) for each in packages for file in each.files)
    assert sum(file.stat().st_size for file in files if file.exists()) < 200e6


def test_the_light_install_plays_a_model_once_it_has_the_extra_that_it_asks_for(
    light_wheel, address, tmp_path
):
    python, site = install_light(light_wheel, tmp_path / "venv")
    write_model(tmp_path / "policy.onnx", "CartPole-v1", frames=2)
    words = ("-m", "marl_client", "policy.onnx", "--server", address, "--match", "model")
    outside = {"program": python, "cwd": tmp_path, "env": UNSET}
    refused = run(*words, **outside)
    assert refused.status == 2 and "pip install './clients/python[onnx]'" in refused.err

    borrow(next(distributions(name="marl-arena-client", path=[str(site)])).requires, site, "onnx")
    with marl_client.connect(address) as client:
        client.create_match("CartPole-v1", name="model", episodes=2)
        played = run(*words, **outside)
        client.delete_match("model")
    assert played.status == 0 and "play finished" in played.out, played.err
    assert not (site / "torch").exists()


def test_the_light_install_plays_a_tournament_without_the_calls_that_windows_lacks(light, tmp_path):
    python, _ = light
    (alice := tmp_path / "alice").mkdir()
    (alice / "bot.py").write_text((ROOT / "examples/bots/tictactoe_perfect.py").read_text())
    shutil.copy(ROOT / "examples/bots/lowest.py", tmp_path)
    agents = {"folder": "alice", "file": "lowest.py", "chance": "random"}
    cert, key = self_signed(tmp_path)
    flags = ("--tls-cert", cert, "--tls-key", key, "--blocks", 3, "--move-time", 60, "--json")
    hosting = (
        "classic/tictactoe-v3",
        *(f"{name}=remote" for name in agents),
        *flags,
        "--replays",
        0,
    )
    windows = {"cwd": tmp_path, "env": UNSET | {"PYTHONPATH": f"{ROOT}/tests/e2e/systems/windows"}}
    with ExitStack() as stack:
        host = stack.enter_context(Command("tournament", *hosting, "--out", tmp_path / "cup"))
        wait_until((tickets := tmp_path / "cup/tickets.csv").exists)
        bots = []
        for name, _, line in list(csv.reader(tickets.read_text().splitlines()))[1:]:
            words = ("-m", "marl_client", agents[name], *shlex.split(line)[3:])
            bots.append(stack.enter_context(Command(*words, program=python, **windows)))
        results = [bot.result() for bot in bots]
        assert [result.status for result in results] == [0, 0, 0], results
        standings = host.result().json()["standings"]
    assert [(row["games"], row["forfeits"]) for row in standings] == [(12, 0)] * 3
    assert (standings[0]["name"], standings[0]["losses"]) == ("folder", 0)


@pytest.mark.parametrize("editable", [False, True])
@pytest.mark.parametrize("light_first", [False, True])
def test_the_two_installs_leave_each_other_whole(
    editable, light_first, light_wheel, repository, tmp_path
):
    python, site = new_environment(tmp_path / "venv")
    borrow_everything(site)
    outside = {"cwd": tmp_path, "env": UNSET}
    installs = [("--editable", repository) if editable else (repository,), (light_wheel,)]
    for package in reversed(installs) if light_first else installs:
        options = (*OFFLINE, "--ignore-installed", "--no-compile")
        call(python, *PIP[1:], "install", *options, *package, **outside)

    def where():
        script = "import marl, marl_client.__main__ as main; print(marl.__file__, main.__file__)"
        return [Path(file).parents[1] for file in call(python, "-c", script, **outside).split()]

    whole = [repository, repository / "clients/python"] if editable else [site, site]
    assert where() == whole  # So the command never runs on another version's library.
    first = "marl-arena-client" if light_first else "marl-arena"
    call(python, *PIP[1:], "uninstall", "--yes", first, **outside)
    assert where() == (whole if light_first else [site / "marl_arena_client"] * 2)
