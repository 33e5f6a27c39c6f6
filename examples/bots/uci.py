"""Plays PettingZoo's chess through any UCI engine, as `stdio:python uci.py ENGINE [NODES]`.

Each seat sees itself as white, at the bottom of the board, and its actions are laid out for that
view. So the engine is always asked for white's move.
"""

import json
import sys

import chess
import chess.engine

CASTLING, CLOCK, PIECES = slice(0, 4), 5, 7  # Planes of the observation.
DIRECTIONS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]
JUMPS = [(x, y) for x in range(-2, 3) for y in range(-2, 3) if abs(x * y) == 2]


def position(planes, is_black):
    board = chess.Board(None)
    for square in chess.SQUARES:
        file, rank = chess.square_file(square), chess.square_rank(square)
        for index, is_there in enumerate(planes[7 - rank][file][PIECES : PIECES + 12]):
            if is_there:
                piece, at = chess.Piece(index % 6 + 1, index < 6), square
                # A pawn that has just made a double step is shown on its own back rank.
                if piece == chess.Piece(chess.PAWN, chess.BLACK) and rank == 7:
                    at, board.ep_square = chess.square(file, 4), chess.square(file, 5)
                board.set_piece_at(at, piece)
        # This plane has half the moves since a capture or a pawn's move. Black's is upside down.
        if planes[rank if is_black else 7 - rank][file][CLOCK]:
            board.halfmove_clock = 2 * square
    if not board.occupied:  # No piece is shown before the first move.
        return chess.Board()
    rights = (right for right, has in zip("KQkq", planes[0][0][CASTLING], strict=True) if has)
    board.set_castling_fen("".join(rights))
    return board


def action(move):
    """AlphaZero's: 73 for each square, of which 56 slide, 8 jump, and 9 promote to no queen."""
    file, rank = chess.square_file(move.from_square), chess.square_rank(move.from_square)
    x, y = chess.square_file(move.to_square) - file, chess.square_rank(move.to_square) - rank
    if move.promotion in (chess.KNIGHT, chess.BISHOP, chess.ROOK):
        plane = 64 + 3 * (x + 1) + move.promotion - chess.KNIGHT
    elif (x, y) in JUMPS:
        plane = 56 + JUMPS.index((x, y))
    else:
        steps = max(abs(x), abs(y))
        plane = 8 * (steps - 1) + DIRECTIONS.index((x // steps, y // steps))
    return 73 * (8 * file + rank) + plane


def main(program, nodes=20_000):
    """A number of nodes, unlike a time, gives the same game on every machine."""
    with chess.engine.SimpleEngine.popen_uci(program, timeout=None) as engine:
        for line in map(json.loads, sys.stdin):
            board = position(line["observation"]["observation"], line["seat"] == "player_1")
            limit = chess.engine.Limit(nodes=int(nodes))
            print(action(engine.play(board, limit, game=line["episode"]).move), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
