import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from marl_arena.runs import provenance
from tests.compatibility.storing import STORED


def record(run, step, env="CartPole-v1", factory=None):
    provenance.record(run, step, env, factory, local=True)
    return provenance.read(run)


@pytest.mark.parametrize(
    ("env", "factory", "package"),
    [
        ("CartPole-v1", None, "gymnasium"),
        ("mpe/simple_spread-v4", None, "mpe2"),
        ("classic/leduc_holdem-v4", None, "rlcard"),
        ("Foraging-8x8-2p-2f-coop-v3", None, "lbforaging"),
        ("PongNoFrameskip-v4", None, "ale-py"),
        ("openspiel/kuhn_poker", None, "open-spiel"),
        ("mine", "PIL.Image:new", "pillow"),
    ],
)
def test_the_envs_package_is_recorded_with_ours(tmp_path, env, factory, package):
    if not any(metadata.distributions(name=package)):
        pytest.skip(f"{package} is not installed")
    (made,) = record(tmp_path, 0, env, factory)
    names = ("marl-arena", "torch", package)
    assert made.versions["python"] == platform.python_version()
    assert [made.versions[name] for name in names] == [*map(metadata.version, names)]


def test_recording_imports_neither_torch_nor_the_env(tmp_path):
    code = (
        "import pathlib, sys; from marl_arena.runs import provenance;"
        "provenance.record(pathlib.Path(), 0, 'mpe/simple-v3', None, True);"
        "provenance.record(pathlib.Path(), 0, 'vmas/balance', None, True);"
        "assert not {'torch', 'mpe2', 'vmas', 'pygame'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_resume_adds_only_a_change_and_drops_what_it_trains_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    record(tmp_path, 0)
    assert [made.step for made in record(tmp_path, 100)] == [0]
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho A GPU\n")
    program.chmod(0o755)
    history = record(tmp_path, 200)
    assert [(made.step, made.hardware.gpus) for made in history] == [(0, []), (200, ["A GPU"])]
    program.unlink()
    assert record(tmp_path, 200) == history[:1]


def test_a_released_run_is_described_and_left_as_it_was(marl):
    old = shutil.copytree(STORED / "0.1/discrete", "old")
    facts, shown = marl("describe", old, "--json").json(), marl("describe", "old@50").out
    assert (facts["provenance"], facts["settings"]["seed"], facts["best"]) == ([], 0, 100)
    assert [(at["step"], at["whole"]) for at in facts["checkpoints"]] == [(50, False), (100, True)]
    assert "not recorded" in shown and "dqn in agent_0" in shown
    assert sorted(path.name for path in Path(old).iterdir()) == [
        "checkpoints",
        "metrics.csv",
        "run.json",
    ]


def test_a_path_that_is_no_run_is_not_called_only_an_unknown_env(marl):
    Path("runs/empty").mkdir(parents=True)
    names = ("runs/typo", "runs/empty", "runs", "mpe/typo")
    assert ["Nor is it a run" in marl("describe", name).err for name in names] == [1, 1, 1, 0]
