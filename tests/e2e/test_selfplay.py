"""A learner against its past versions, through a server."""

import pytest
import safetensors.numpy

pytestmark = pytest.mark.usefixtures("forked")

GAME = ("classic/tictactoe-v3", "--set", "pool=2", "--set", "pool_every=200")
QUICK = ("--set", "rollout=128", "--set", "epochs=1", "--steps", 1000, "--copies", 4)


def test_a_run_keeps_its_pool_and_plays_in_one_seat_without_it(marl, served, tmp_path):
    trained = marl("train", *GAME, "--group", "*=ppo", *QUICK, "--out", tmp_path, "--json").json()
    assert trained["learners"][0]["updates"] > 0
    (pool,) = tmp_path.glob("checkpoints/*/players/0/pool.safetensors")
    assert set(filter(str.isdecimal, safetensors.numpy.load_file(pool))) == {"800", "1000"}

    seats = ("--seat", f"player_1={tmp_path}", "--seat", "player_2=random")
    assert marl("eval", GAME[0], *seats, "--episodes", 8, "--json").json()["episodes"] == 8


def test_a_learner_with_one_side_is_refused_before_anything_starts(marl, served, tmp_path):
    result = marl("train", *GAME, "--algo", "ppo", "--out", tmp_path / "run")
    assert result.status == 2
    assert "--group '*=ppo'" in result.err
    assert not (tmp_path / "run").exists()
