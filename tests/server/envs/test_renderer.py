import numpy as np
import pettingzoo
import pytest

from marl.envs.adapters import adapt
from marl.errors import ArenaError
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from marl_server.envs.renderer import Renderer

BOARD = "classic/tictactoe-v3"
WIN = [{f"player_{1 + move % 2}": cell} for move, cell in enumerate([0, 3, 1, 4, 2])]


@pytest.fixture
def board():
    return pettingzoo.make("aec", BOARD, render_mode="rgb_array")


def replayed(env, steps):
    renderer = Renderer(describe(EnvConfig(BOARD)), lambda kwargs: adapt(env))
    renderer.reset(0)
    for step in steps:
        renderer.step(step)
    return renderer


def test_steps_after_the_episodes_end_change_nothing(board):
    frame = (renderer := replayed(board, WIN)).render()
    renderer.step({"player_2": 5})
    assert renderer.returns == {"player_1": 1, "player_2": -1}
    np.testing.assert_array_equal(renderer.render(), frame)


def test_a_move_out_of_turn_is_refused(board):
    with pytest.raises(KeyError, match="player_2"):
        replayed(board, [{"player_2": 0}])


def test_a_failure_to_draw_the_last_frame_is_not_the_steps(board):
    def render():
        raise ValueError("no font")

    board.render = render
    renderer = replayed(board, WIN)
    with pytest.raises(ValueError, match="no font"):
        renderer.render()


def test_an_env_that_breaks_when_asked_to_render_shows_its_error():
    def build(kwargs):
        assert "render_mode" in kwargs, "it must not be built without"
        raise ArenaError("no font")

    with pytest.raises(ArenaError, match="no font"):
        Renderer(describe(EnvConfig(BOARD)), build)
