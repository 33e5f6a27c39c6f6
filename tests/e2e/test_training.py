"""`marl train`, and what can be done with its runs."""

import csv
import shutil
import sys

import numpy as np
import pytest

import marl_arena
from marl.errors import InputError
from tests.e2e.commands import BOTS, COUNTER, QUICK, SPREAD, run

pytestmark = pytest.mark.usefixtures("forked")

DUO = ("train", *SPREAD, "--algo", "ddpg", *QUICK, "--steps", 400, "--copies", 4, "--device", "cpu")


@pytest.fixture(scope="module")
def duo(tmp_path_factory):
    """The folder and the result of two DDPG learners' run, on a private server."""
    path = tmp_path_factory.mktemp("runs") / "duo"
    return path, run(*DUO, "--workers", 1, "--out", path, "--json")


def weights(path):
    last = max(path.glob("checkpoints/*"), key=lambda folder: int(folder.name))
    return [file.read_bytes() for file in sorted(last.glob("players/*/weights*"))]


def test_two_learners_in_two_processes_fill_one_table(duo):
    path, result = duo
    trained = result.json()
    assert result.err.startswith("team 1: agent_0 (ddpg), agent_1 (ddpg)\n")
    assert result.err.count("400/400 steps") == 1
    assert (trained["run"], trained["steps"], trained["episodes"]) == (str(path), 400, 16)
    assert trained["seconds"] > 0
    assert trained["teams"] == [{"seats": ["agent_0", "agent_1"], "rows": 800}]
    first, second = trained["learners"]
    assert (first["seats"], first["algo"], first["device"]) == (["agent_0"], "ddpg", "cpu")
    assert first["pid"] != second["pid"]
    assert first["updates"] == second["updates"] > 0


def test_a_run_has_metrics_and_a_curve(duo):
    path, _ = duo
    with (path / "metrics.csv").open() as file:
        header, *lines = csv.reader(file)
    assert header == ["step", "seat", "name", "value"]
    assert sum(name == "return" for _, _, name, _ in lines) == 2 * 16
    assert any(name == "critic_loss" for _, _, name, _ in lines)
    assert (path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert (path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_evaluating_a_run_repeats_the_evaluation_that_ended_it(duo, marl, served):
    path, result = duo
    again = marl("eval", path, "--json").json()
    assert again.keys() >= {"env", "episodes", "steps", "seconds", "returns", "total"}
    assert again | {"seconds": 0} == result.json()["evaluation"] | {"seconds": 0}
    assert again["total"]["low"] < again["total"]["mean"] < again["total"]["high"]


def test_one_seed_gives_the_same_weights_whatever_the_workers_and_checkpoints(
    duo, marl, served, tmp_path
):
    marl(*DUO, "--workers", 2, "--checkpoint-every", 90, "--out", "again", "--json").json()
    first, second = weights(duo[0])
    assert first != second
    assert weights(tmp_path / "again") == [first, second]


def test_a_loaded_policy_acts_without_a_server(duo):
    policy = marl_arena.load(duo[0], seat="agent_1")
    action = policy.act(np.zeros(12), mask=None)
    assert (action.shape, action.dtype) == ((5,), np.float32)
    assert ((action >= 0) & (action <= 1)).all()
    np.testing.assert_array_equal(action, policy.act([0.0] * 12))
    with pytest.raises(InputError, match="needs one observation"):
        policy.act(np.zeros(3))
    with pytest.raises(InputError, match="agent_0, agent_1"):
        marl_arena.load(duo[0])


def test_a_damaged_checkpoint_is_named(duo, tmp_path):
    path = shutil.copytree(duo[0], tmp_path / "copy")
    (path / "checkpoints/400/players/0/weights.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"damaged.*weights\.safetensors"):
        marl_arena.load(path, seat="agent_0")


def test_a_run_is_never_overwritten_or_misapplied(duo, marl, served):
    path, _ = duo
    for arguments, message in [
        ((*DUO, "--out", path), "already holds a run"),
        (("eval", f"{path}@7"), "It has: 400"),
        (("train", *SPREAD, "--algo", "ppo", "--set", f"init={path}"), "is ddpg"),
        (("train", "Pendulum-v1", "--algo", "ddpg", "--set", f"init={path}"), "do not fit"),
        (("train", *SPREAD, "--algo=ddpg", f"--set=init={path}", "--set=hidden=[9]"), "hidden=[8]"),
        (("eval", path, "--kw", "N=3"), "do not fit seat agent_0"),
        (("eval", path, "--set", "sigm=0"), "Did you mean 'sigma'?"),
    ]:
        result = marl(*arguments)
        assert result.status == 2
        assert message in result.err


def test_ppo_feeds_the_table_of_its_ddpg_teammate(marl, served):
    seats = ("--seat", "agent_0=ddpg", "--seat", "agent_1=ppo", "--set", "rollout=64")
    trained = marl("train", *SPREAD, *seats, *QUICK, "--steps", 400, "--json").json()
    assert [learner["algo"] for learner in trained["learners"]] == ["ddpg", "ppo"]
    assert all(learner["updates"] for learner in trained["learners"])
    assert trained["teams"] == [{"seats": ["agent_0", "agent_1"], "rows": 800}]


@pytest.mark.parametrize(
    ("flags", "teams"),
    [
        (("--no-share",), [["agent_0"], ["agent_1"]]),
        (("--team", "agent_0"), [["agent_0"], ["agent_1"]]),
    ],
)
def test_flags_decide_the_teams(marl, served, flags, teams):
    trained = marl("train", *SPREAD, "--seat", "*=random", *flags, "--steps", 16, "--json").json()
    assert [team["seats"] for team in trained["teams"]] == teams


def test_a_group_has_one_set_of_weights_and_a_runs_stay_frozen(duo, marl, served, tmp_path):
    trained = marl("train", *SPREAD, "--group", f"*={duo[0]}", "--steps", 16, "--json").json()
    assert trained["learners"] == []
    assert weights(tmp_path / trained["run"]) == weights(duo[0])[:1]


def test_a_learner_starts_from_a_runs_weights_against_a_frozen_partner(duo, marl, served, tmp_path):
    shutil.copytree(duo[0], tmp_path / "old")
    seats = ("--seat", "agent_0=ddpg", "--seat", "agent_1=old@best", "--set", "init=old")
    marl("train", *SPREAD, *seats, "--steps", 16, "--out", "new", "--json").json()
    assert weights(tmp_path / "new") == weights(duo[0])  # The warm-up has not ended.

    shutil.rmtree(tmp_path / "old")
    trained = marl("train", "--resume", "new", "--steps", 800, "--json").json()
    assert [learner["updates"] > 0 for learner in trained["learners"]] == [True]
    changed = [
        new != old for new, old in zip(weights(tmp_path / "new"), weights(duo[0]), strict=True)
    ]
    assert changed == [True, False]


def test_a_users_env_and_class_train_from_a_script_without_a_main_guard(marl, tmp_path):
    (tmp_path / "script.py").write_text(
        "import marl_arena\n"
        f"trained = marl_arena.train({COUNTER!r}, seat={{'*': '{BOTS}:Constant'}}, steps=40,\n"
        "    copies=2, kw={'length': 4}, set={'action': 2}, out='run')\n"
        "print(trained.evaluation.total.mean)\n"
    )
    result = run("script.py", program=sys.executable)
    assert result.out == "8.0\n", result.err
    assert "8,agent_0,count,4.0\n" in (tmp_path / "run/metrics.csv").read_text()
    assert "thinking" in (tmp_path / "run/logs/agent_0.log").read_text()

    refused = marl("eval", "run")
    assert refused.status == 2
    assert "--trust" in refused.err
    assert marl_arena.evaluate("run", episodes=2, trust=True).total.mean == 8
