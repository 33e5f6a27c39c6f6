"""The UCI bot's reading of observations and writing of actions, against PettingZoo's own board."""

import runpy

import chess
import pettingzoo
import pytest
from pettingzoo.classic.chess.chess_utils import action_to_move

from tests.e2e.commands import ROOT

UCI = runpy.run_path(str(ROOT / "examples/bots/uci.py"))
GAMES = {
    "en passant by each": "e2e4 a7a5 e4e5 d7d5 e5d6 a5a4 b2b4 a4b3 g1f3 h7h5 f3g1",
    "castling": "e2e4 d7d5 g1f3 b8c6 f1e2 c8e6 a2a3 d8d7 e1g1 e8c8 f1e1 c8b8 e1f1",
    "lost rights": "a2a4 h7h5 a1a3 h8h6 g1f3 b8c6 e2e4 d7d5 f1d3 c8e6 b1c3 d8d7 e1e2 e8d8",
    "promotion": "a2a4 h7h5 a4a5 h5h4 a5a6 h4h3 a6b7 h3g2 g1f3 b8c6 b7a8n g2g1q a8c7 d8c7",
}


@pytest.mark.parametrize("game", GAMES)
def test_every_position_and_every_legal_move_is_read_as_the_env_means_it(game):
    env = pettingzoo.make("aec", "classic/chess-v6")
    env.reset()
    for played in map(chess.Move.from_uci, GAMES[game].split()):
        real, is_black = env.unwrapped.board, env.agent_selection == "player_1"
        seen = env.observe(env.agent_selection)
        board = UCI["position"](seen["observation"].tolist(), is_black)
        expected = real.mirror() if is_black else real
        assert board.epd(en_passant="fen") == expected.epd(en_passant="fen")
        assert board.halfmove_clock == real.halfmove_clock // 2 * 2

        actions = {UCI["action"](move): move for move in board.legal_moves}
        assert sorted(actions) == seen["action_mask"].nonzero()[0].tolist()
        meant = {action_to_move(real, action, is_black): action for action in actions}
        flip = 56 * is_black
        for move, action in meant.items():
            turned = chess.Move(move.from_square ^ flip, move.to_square ^ flip, move.promotion)
            assert actions[action] == turned
        env.step(meant[played])
