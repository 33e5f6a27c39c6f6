"""A tournament's games to and from messages."""

from typing import cast

from marl.ratings.games import Fault, Forfeit, Game
from marl.v1 import tournament_pb2 as pb


def encode_game(game: Game, record: str) -> pb.Game:
    return pb.Game(
        id=game.id,
        pairing=game.pairing,
        block=game.block,
        block_size=game.block_size,
        seats=game.seats.keys(),
        entrants=game.seats.values(),
        returns=[game.returns[seat] for seat in game.seats if game.returns],
        forfeits={
            seat: pb.Game.Forfeit(fault=forfeit.fault, detail=forfeit.detail)
            for seat, forfeit in game.forfeits.items()
        },
        digest=game.digest,
        rounding=game.rounding,
        record=record,
    )


def decode_game(message: pb.Game) -> Game:
    forfeits = {seat: message.forfeits[seat] for seat in message.seats if seat in message.forfeits}
    return Game(
        id=message.id,
        pairing=tuple(message.pairing),
        block=message.block,
        block_size=message.block_size,
        seats=dict(zip(message.seats, message.entrants, strict=True)),
        returns=dict(zip(message.seats, message.returns, strict=False)),
        forfeits={s: Forfeit(cast(Fault, why.fault), why.detail) for s, why in forfeits.items()},
        digest=message.digest,
        rounding=message.rounding,
    )
