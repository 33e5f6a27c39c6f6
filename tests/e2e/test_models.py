"""An exported model as an agent in the commands."""

import numpy as np
import pytest

import marl_arena
from marl import InputError
from marl_arena.runs.run import Run
from tests.arena.policies import observations, write_model

pytestmark = pytest.mark.usefixtures("forked")

GAME = "classic/tictactoe-v3"


@pytest.fixture
def model(tmp_path):
    write_model(path := tmp_path / "policy.onnx", GAME, "dqn", recurrent="lstm")
    return path


def test_a_run_keeps_the_model_that_played_in_it(model, tmp_path):
    seats, run = {"player_1": "random", "player_2": model}, tmp_path / "against"
    marl_arena.train(GAME, seat=seats, steps=100, eval_episodes=0, out=run, progress=False)
    seen = observations(
        Run.open(run).env.seats["player_2"].observation_space, 50, np.random.default_rng(0)
    )
    model.unlink()
    marl_arena.train(resume=run, steps=200, progress=False)
    kept, own = marl_arena.load(run, "player_2"), marl_arena.load(model.with_suffix(""))
    for _ in range(2):
        assert np.array_equal(*(each.act_batch(seen, np.ones((50, 9))) for each in (kept, own)))


def test_a_model_for_other_spaces_or_a_damaged_one_is_refused_before_play(model):
    with pytest.raises(InputError, match=r"does not fit seat agent_0: it is for Dict.*Discrete\(9"):
        marl_arena.evaluate("CartPole-v1", seat={"*": model})
    model.write_bytes(model.read_bytes()[:5_000])
    with pytest.raises(InputError, match=r"entrant 'a': .*policy\.onnx is damaged"):
        marl_arena.tournament(GAME, {"a": model, "b": "random"}, out=model.parent / "cup")
