"""What a match does with messages that are wrong, or out of order."""

import numpy as np
import pytest

from marl.errors import (
    AccessError,
    ForbiddenError,
    InputError,
    NotFoundError,
    OutOfOrderError,
    TakenError,
)
from marl.v1 import play_pb2 as pb
from marl.v1.tensor_pb2 import DTYPE_INT64, Tensor
from marl.wire.tensors import encode_tensor
from marl_server.matches.registry import MatchParticipant
from tests.server.in_process import ScriptedPlayer, lessons


def tensor(values):
    return encode_tensor(np.array(values))


def actions(values, seat="a", **more):
    return pb.Actions(seat=seat, action=[tensor(values)], **more)


GOOD = actions([1, 1])
SHORT = Tensor(dtype=DTYPE_INT64, shape=[2], data=b"1")
NEGATIVE = pb.Priorities(ids=tensor([0]), values=tensor([-1.0]))
WRONG_ACTS = {
    "the open turn is 1": {"tick": 9, "actions": [GOOD]},
    "has actions for []": {},
    "has actions for ['b']": {"actions": [actions([1, 1], "b")]},
    "has actions for ['a', 'a']": {"actions": [GOOD, GOOD]},
    "has actions for ['a', 'z']": {"actions": [GOOD, pb.Actions(seat="z")]},
    "seat a:": {"actions": [pb.Actions(seat="a")]},
    "the shape (3,)": {"actions": [actions([1, 1, 1])]},
    "copy 1: action 7 is outside": {"actions": [actions([1, 7])]},
    "nan is not an integer": {"actions": [actions([1, np.nan])]},
    "0.5 is not an integer": {"actions": [actions([0.5, 1])]},
    "masked": {"actions": [actions([0, 1])]},
    "needs 16 bytes": {"actions": [pb.Actions(seat="a", action=[SHORT])]},
    "there are 2 rows": {"actions": [actions([1, 1], extras={"odds": tensor([1])})]},
    "table stores ()": {"actions": [actions([1, 1], extras={"odds": tensor([[1], [1]])})]},
    "row 2 of 2 resigns": {"actions": [actions([1, 1], resign=[2])]},
    "even one that resigns": {"actions": [actions([1], resign=[1])]},
    "at least 0": {"actions": [GOOD], "priorities": NEGATIVE},
    "unknown dtype": {"actions": [GOOD], "shared": {"actor": Tensor()}},
}


@pytest.mark.parametrize("reason", WRONG_ACTS)
def test_wrong_act_is_rejected_and_the_turn_stays_open(stage, reason):
    match = stage.create("Turns", copies=2)
    player = stage.seat(wants=lessons(extras={"odds": ()}))
    player.receive()
    player.send(act=pb.Act(**{"tick": 1} | WRONG_ACTS[reason]))
    assert reason in player.receive().rejected.reason
    assert match.status().steps == 0
    player.send(act=player.answer())
    assert player.receive().turn.tick == 2


def test_box_action_is_clipped_but_a_nan_is_rejected(stage):
    stage.create("Echo", {"space": "scalar"})
    player = stage.seat(policy=lambda rows: np.array([np.nan]))
    player.take_turn()
    assert "NaN" in player.receive().rejected.reason
    player.send(act=pb.Act(tick=1, actions=[actions([5], "agent_0")]))
    player.receive()
    assert player.column("observation")[-1] == 1.0


def test_first_accepted_act_stands_and_a_second_ready_changes_nothing(stage):
    stage.create("Counter")
    player = stage.seat()
    player.take_turn()
    player.send(act=pb.Act(tick=1, actions=[actions([2], "agent_0")]))
    player.send(ready=pb.Ready(lessons=lessons()))
    assert not player.receive().turn.HasField("lessons")
    assert player.column("reward") == [0, 1]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"ready": pb.Ready()}, OutOfOrderError),
        ({"act": pb.Act()}, OutOfOrderError),
        ({}, InputError),
        ({"join": pb.Join()}, InputError),
        ({"join": pb.Join(match="other")}, NotFoundError),
        ({"join": pb.Join(match="m", seats=["nobody"])}, NotFoundError),
        ({"join": pb.Join(match="m", seats=["a"])}, TakenError),
        ({"leave": pb.Leave()}, StopAsyncIteration),
    ],
)
def test_stream_ends_unless_it_begins_with_a_good_join(stage, message, error):
    match = stage.create("Turns", players=[["a"]])
    (stranger := ScriptedPlayer(stage)).send(**message)
    with pytest.raises(error):
        stranger.receive()
    assert len(match.status().players) == 1


@pytest.mark.parametrize(
    "message", [{"act": pb.Act(tick=1)}, {"saved": pb.Saved()}, {"join": pb.Join(match="m")}]
)
def test_message_out_of_order_frees_the_seat_before_the_first_tick(stage, message):
    match = stage.create("Counter")
    (player := stage.join()).send(**message)
    with pytest.raises(OutOfOrderError):
        player.receive()
    assert not match.status().players and not match.end


def test_message_out_of_order_ends_a_match_that_has_begun(stage):
    stage.create("Turns")
    other, culprit = stage.seat("a", "b"), stage.seat("c")
    culprit.send(saved=pb.Saved())
    stage.play_out(other)
    assert other.end.detail.startswith("c was refused: a Saved came")


def test_client_that_reads_no_answers_is_cut_off(stage):
    match = stage.create("Counter")
    (player := stage.seat()).receive()
    for _ in range(20):
        player.send(act=pb.Act(tick=1))
    assert "reads no answers" in match.end.detail


def test_ticket_opens_its_own_seats_to_one_client_at_a_time(stage):
    ticket = stage.create("Turns", players=[["a"]]).reserved[0].ticket
    with pytest.raises(ForbiddenError):
        MatchParticipant(stage.matches, stage.matches.holder(ticket)).check_join(
            pb.Join(match="m", seats=["b"])
        )
    first = stage.join(ticket=ticket)
    with pytest.raises(TakenError):
        stage.join(ticket=ticket)
    first.send(leave=pb.Leave())
    assert list(stage.join(ticket=ticket).seats) == ["a"]


def test_ticket_of_a_player_that_gave_up_its_seat_opens_nothing(stage):
    stage.create("Counter")
    first = stage.join()
    late = ScriptedPlayer(stage, first.start.ticket)
    first.send(leave=pb.Leave())
    late.send(join=pb.Join())
    with pytest.raises(AccessError):
        late.receive()


def test_absurd_count_of_updates_does_not_break_the_status(stage):
    match = stage.create("Counter")
    player = stage.seat()
    for _ in range(3):
        player.take_turn(progress=pb.Progress(updates=2**64 - 1))
    assert match.status().players[0].updates == 2**64 - 1
