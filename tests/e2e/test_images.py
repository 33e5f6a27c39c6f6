"""DQN on the frames of examples/catch.py, through a real server."""

import csv

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import marl_arena
import marl_client
import marl_server
from examples.catch import MOVES, Catch
from marl.learners.dqn import DQN
from tests.e2e.commands import ROOT

CATCH = f"{ROOT}/examples/catch.py:Catch"
QUICK = {"warmup": 8, "batch_size": 4, "hidden": [8], "capacity": 100}


@pytest.fixture(scope="module")
def client():
    with (
        marl_server.serve(envs={"catch": CATCH}) as server,
        marl_client.connect(server.address) as client,
    ):
        yield client


def test_catch_keeps_gymnasiums_rules():
    env = Catch(render_mode="rgb_array")
    check_env(env, skip_render_check=True)
    assert (env.observation_space.shape, env.action_space.n) == ((240, 256, 3), 12)


@pytest.mark.parametrize(("choose", "caught"), [(np.argmin, 1), (np.argmax, 0)])
def test_any_ball_can_be_caught_or_missed_from_the_frames_alone(choose, caught):
    env = Catch()
    for seed in range(20):
        (frame, _), ended = env.reset(seed=seed), False
        ball, paddle = (np.flatnonzero(frame[y, ::16, 1]).mean() for y in (0, -1))
        goal = choose(np.abs(np.arange(16) - ball))
        while not ended:
            action = np.argmin(np.abs(paddle + np.array(MOVES) - goal))
            frame, reward, ended, _, info = env.step(action)
            paddle = np.flatnonzero(frame[-1, ::16, 1]).mean()
        assert (reward, info) == (caught, {"caught": caught})


@pytest.mark.parametrize(
    ("view", "shape"),
    [({}, (240, 256, 3)), ({"resize": [30, 32], "greyscale": True, "frames": 2}, (30, 32, 2))],
    ids=["whole", "viewed"],
)
def test_frames_stay_uint8_in_the_table(client, request, view, shape):
    client.create_match("catch", name="pixels", copies=2, workers=1, steps=20)
    request.addfinalizer(lambda: client.delete_match("pixels"))
    client.play(DQN, "pixels", settings=QUICK | view)
    rows = client.table("pixels/agent_0").sample(4)
    for frames in rows["observation"], rows["next_observation"]:
        assert (frames.dtype, frames.shape[1:]) == (np.uint8, shape)
        assert frames.max() > 100


def test_the_learners_errors_become_the_tables_priorities(client):
    client.create_match("catch", name="prioritised", copies=2, workers=1, steps=60)
    settings = QUICK | {"resize": [30, 32], "priority_exponent": 0.6, "rate": 0.5}
    client.play(DQN, "prioritised", settings=settings)
    assert len(set(client.table("prioritised/agent_0").sample(200).probabilities)) > 10


def test_a_default_table_of_whole_frames_is_refused_with_a_capacity_that_fits(marl, monkeypatch):
    monkeypatch.setenv("MARL_LIMITS", "table_bytes=8GB")
    result = marl("train", CATCH, "--algo", "dqn", "--workers", 1, "--device", "cpu")
    assert result.status == 2
    assert "needs 36.5GiB, over the limit table_bytes=7.5GiB" in result.err
    assert "A capacity of 40839 would fit" in result.err


def test_a_run_on_viewed_frames_logs_its_catches_and_plays_whole_frames(tmp_path):
    config = ROOT / "examples/configs/dqn_catch.toml"
    marl_arena.train(config, steps=80, set=QUICK, workers=1, out=tmp_path / "run")
    with (tmp_path / "run/metrics.csv").open() as file:
        names = {line["name"] for line in csv.DictReader(file)}
    assert names >= {"caught", "critic_loss", "epsilon"}
    env = Catch()
    assert marl_arena.load(tmp_path / "run").act(env.reset(seed=0)[0]) in env.action_space
