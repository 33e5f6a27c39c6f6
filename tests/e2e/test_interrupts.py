"""Signals, sent to the whole process group as a terminal sends them."""

import signal

import pytest

import marl_arena
from tests.e2e.commands import BOTS, COUNTER, Command, listening, wait_until

pytestmark = pytest.mark.usefixtures("marl")


def stuck(at, folder):
    agent = ("--seat", f"*={BOTS}:Stuck", "--set", f"at={at}", "--set", f"sign={folder}/sign")
    return Command("train", COUNTER, *agent, "--steps", 48, "--out", "run")


def test_ctrl_c_saves_a_checkpoint_that_loads(tmp_path):
    with Command("train", COUNTER, "--algo", "ppo", "--steps", 10**9, "--out", "run") as training:
        metrics = tmp_path / "run/metrics.csv"
        wait_until(lambda: metrics.exists() and ",return," in metrics.read_text())
        result = training.stop(signal.SIGINT)
    assert result.status == 130
    assert "saved a checkpoint at step" in result.err
    assert "Traceback" not in result.err
    assert marl_arena.load("run").act([0.0]) in range(3)


def test_ctrl_c_during_start_up_leaves_the_folder_free(tmp_path):
    with stuck("start", tmp_path) as training:
        wait_until((tmp_path / "sign").exists)
        result = training.stop(signal.SIGINT)
    assert result.status == 130
    assert "Traceback" not in result.err
    assert not (tmp_path / "run").exists()


def test_ctrl_c_during_the_final_evaluation_keeps_the_run(tmp_path):
    with stuck("evaluation", tmp_path) as training:
        wait_until((tmp_path / "sign").exists)
        result = training.stop(signal.SIGINT)
    assert result.status == 130
    assert "saved run" in result.err
    assert "Traceback" not in result.err
    assert (tmp_path / "run/checkpoints/48/manifest.json").exists()


@pytest.mark.parametrize(("stopped", "status"), [("command", 130), ("server", 1)])
def test_sigterm_while_a_checkpoint_is_scored_still_saves_the_last(stopped, status, tmp_path):
    agent = ("--seat", f"*={BOTS}:Brittle", "--set", f"scored={tmp_path}/sign")
    flags = ("--steps", 10**9, "--eval-every", 64, "--checkpoint-every", 0, "--out", "run")
    with (
        listening() as server,
        Command("train", "counter", *agent, *flags, "--server", server.address) as training,
    ):
        wait_until((tmp_path / "sign").exists)
        (training if stopped == "command" else server).terminate()
        result = training.result()
    assert (result.status, "Traceback" in result.err) == (status, False)
    assert max(int(folder.name) for folder in (tmp_path / "run/checkpoints").iterdir()) > 128


def test_a_killed_command_leaves_no_worker_agent_or_program_of_an_agents(tmp_path):
    program = "cmd:sh -c 'sleep 200 & touch started; wait'"
    seats = ("--seat", f"agent_0={program}", "--seat", "*=random")
    with Command("train", "mpe/simple_spread-v4", "--kw", "N=2", *seats) as training:
        wait_until((tmp_path / "started").exists)
        assert training.stop(signal.SIGKILL).status == -signal.SIGKILL
