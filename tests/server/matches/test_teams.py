import numpy as np
import pytest

from marl.agent import Decision
from marl.errors import AccessError, InputError, LimitError
from marl.v1 import play_pb2 as pb
from marl.wire.parts import Joiner, split
from marl.wire.tensors import decode_tensor, decode_tensors, encode_tensor
from tests.server.in_process import lessons, ones

UNITS = ("unit_0", "unit_1", "unit_2")


def teams(match):
    return [list(team.seats) for team in match.status().teams]


def seat_units(stage, *wants):
    return [stage.seat(unit, wants=wanted) for unit, wanted in zip(UNITS, wants, strict=True)]


def test_member_is_given_its_teammates_experience_and_none_of_an_opponents(stage):
    stage.create("Squads", steps=12)
    first, second, opponent = units = seat_units(stage, lessons(), lessons(), lessons())
    stage.play_out(*units)
    assert set(first.column("observation")) == {0}
    assert set(first.taught("observation")) == set(second.taught("observation")) == {0, 1}
    assert set(opponent.taught("observation")) == {2}
    assert (first.taught("seat") == first.taught("observation")).all()
    assert (first.taught("seat") != second.taught("seat")).any()


def test_default_team_is_one_role_on_one_side(stage):
    match = stage.create("Squads", {"referee": True})
    assert teams(match) == [["unit_0", "unit_1"], ["unit_2"], ["referee"]]
    assert [seat.name for seat in stage.join("unit_1").start.teammates] == ["unit_0"]


def test_named_team_may_span_sides(stage):
    match = stage.create("Squads", teams=[["unit_[12]"]])
    assert teams(match) == [["unit_0"], ["unit_1", "unit_2"]]


def test_seat_cannot_be_in_two_teams(stage):
    with pytest.raises(InputError, match="unit_1 is in two teams"):
        stage.create("Squads", teams=[["unit_[01]"], ["unit_[12]"]])


def test_player_with_seats_in_two_teams_merges_them(stage):
    match = stage.create("Squads", steps=9)
    both, other = stage.seat("unit_1", "unit_2"), stage.seat("unit_0", wants=lessons())
    stage.play_out(both, other)
    assert teams(match) == [list(UNITS)]
    assert set(other.taught("seat")) == {0, 1, 2}


def test_member_without_lessons_feeds_its_teammate(stage):
    match = stage.create("Squads", steps=6)
    learner, feeder, _ = units = seat_units(stage, lessons(), None, None)
    stage.play_out(*units)
    assert set(learner.taught("seat")) == {0, 1}
    assert not any(turn.HasField("lessons") for turn in feeder.turns)
    assert [team.rows for team in match.status().teams] == [12, 0]
    assert list(stage.tables.list()) == ["m/unit_0"]


@pytest.mark.parametrize(
    ("rate", "warmup", "counts"),
    [
        (1, 0, [0, 1, 1, 1, 1, 1, 1]),
        (0.4, 0, [0, 0, 0, 1, 0, 1, 0]),
        (1.5, 2, [0, 0, 0, 1, 2, 1, 2]),
    ],
)
def test_lessons_are_earned_past_the_warmup_and_fractions_carry_over(stage, rate, warmup, counts):
    stage.create("Counter", steps=6)
    stage.play_out(player := stage.seat(wants=lessons(rate=rate, warmup=warmup)))
    assert [turn.lessons.count for turn in player.turns] == [*counts, 0]
    assert len(player.taught("reward")) == 16 * sum(counts)


@pytest.mark.parametrize("copies", [1, 4])
def test_transitions_within_the_warmup_earn_nothing_whatever_the_copies(stage, copies):
    stage.create("Squads", steps=12, copies=copies)
    stage.play_out(*(units := seat_units(stage, lessons(warmup=10), lessons(warmup=10), None)))
    assert [sum(turn.lessons.count for turn in unit.turns) for unit in units] == [7, 7, 0]


def test_extra_is_nan_where_a_teammate_gave_none(stage):
    stage.create("Squads", steps=6)
    giver, *_ = units = seat_units(stage, lessons(extras={"odds": (2,)}), None, None)
    giver.policy = lambda rows: Decision(ones(rows), {"odds": np.full((len(rows), 2), 0.5)})
    stage.play_out(*units)
    odds, own = giver.taught("extras/odds"), giver.taught("seat") == 0
    assert own.any() and not own.all()
    assert (odds[own] == 0.5).all() and np.isnan(odds[~own]).all()


def test_priorities_steer_the_next_lessons(stage):
    stage.create("Counter")
    player = stage.seat(wants=lessons(priority_exponent=1, batch_size=200))
    player.take_turn(), player.take_turn()
    ids, values = encode_tensor(np.array([0, 1, 999])), encode_tensor(np.array([0.0, 5.0, 1.0]))
    player.take_turn(priorities=pb.Priorities(ids=ids, values=values))
    drawn = player.take_turn().lessons
    assert set(decode_tensor(drawn.ids)) == {1, 2}
    assert decode_tensor(drawn.probabilities) == pytest.approx(0.5, abs=0.01)


def test_shared_tensors_reach_only_teammates_and_only_once(stage):
    stage.create("Squads")
    giver, *others = units = seat_units(stage, None, None, None)
    giver.take_turn(shared={"actor": encode_tensor(np.arange(3))})
    for unit in [*others, *units, *units]:
        unit.take_turn()
    counts = [[len(turn.shared) for turn in unit.turns] for unit in units]
    assert counts == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    (shared,) = others[0].turns[1].shared
    assert (shared.seat, decode_tensors(shared.tensors)["actor"].tolist()) == ("unit_0", [0, 1, 2])


def test_a_player_that_starts_anew_is_sent_what_its_teammates_last_shared(stage):
    match = stage.create("Squads")
    giver, heir, _ = units = seat_units(stage, None, None, None)
    giver.take_turn(shared={"actor": encode_tensor(np.arange(3))})
    for unit in [*units[1:], *units]:
        unit.take_turn()
    heir.receive()
    match.roster.players[1].joins += 1
    heir.send(ready=pb.Ready())
    heir.send(act=heir.answer())
    for unit in [giver, units[2], heir]:
        unit.take_turn()
    assert [len(turn.shared) for turn in heir.turns] == [0, 1, 0, 1]


def test_results_do_not_depend_on_who_answers_first(stage):
    def turns(order):
        stage.create("Squads", copies=2)
        units = {u: stage.seat(u, wants=lessons(priority_exponent=1)) for u in UNITS[::order]}
        for _ in range(6):
            for name, unit in units.items():
                value = encode_tensor(np.array([UNITS.index(name) * 9 + 1.0]))
                ids = encode_tensor(np.array([0]))
                unit.take_turn(priorities=pb.Priorities(ids=ids, values=value))
        stage.clear()
        return {name: unit.turns for name, unit in units.items()}

    assert turns(1) == turns(-1)


def with_n_step():
    wanted = lessons()
    wanted.table.n_step = 3
    return wanted


@pytest.mark.parametrize(
    ("wanted", "error", "reason"),
    [
        (lessons(capacity=7), InputError, "capacity=100 and the other capacity=7"),
        (lessons(warmup=7), InputError, "warmup=7"),
        (lessons(capacity=7, warmup=7), InputError, "the other capacity=7, warmup=7. Give"),
        (lessons(priority_exponent=0.5), InputError, "priority_exponent=0.5"),
        (lessons(extras={"odds": (3,)}), InputError, "extra 'odds'"),
        (lessons(extras={"wide": (2**31, 2**31)}), InputError, "extra 'wide'.* at most"),
        (lessons(extras={"deep": (1,) * 99}), InputError, "extra 'deep'.* at most"),
        (lessons(batch_size=0), InputError, "batch_size"),
        (lessons(rate=float("nan")), InputError, "rate nan"),
        (
            lessons(batch_size=2**31),
            LimitError,
            "lessons in one turn .* over the limit lesson_bytes",
        ),
        (lessons(sequence_length=4, burn_in=2), InputError, "other sequence_length=4, burn_in=2"),
        (with_n_step(), InputError, "n_step=1 and the other n_step=3"),
    ],
)
def test_refused_ready_frees_the_seat(stage, wanted, error, reason):
    stage.create("Squads", steps=3)
    first = stage.seat("unit_0", wants=lessons(extras={"odds": (2,)}))
    with pytest.raises(error, match=reason):
        stage.seat("unit_1", wants=wanted).receive()
    stage.play_out(first, stage.seat("unit_1", wants=lessons()), stage.seat("unit_2"))
    assert first.end.reason == pb.End.REASON_FINISHED


@pytest.mark.parametrize("wish", [{"extras": {"x": (2**24,)}}, {"n_step": 2**31, "gamma": 0.5}])
def test_a_small_table_is_no_way_round_the_limit_on_its_memory(stage, wish):
    stage.create("CartPole-v1", copies=65_536)
    wants = lessons(capacity=1, batch_size=1, rate=0, **wish)
    with pytest.raises(LimitError, match=r"on their way .* over the limit transit_bytes"):
        stage.seat(wants=wants).receive()


def test_player_that_merges_unequal_spaces_is_refused_and_no_bystander_is(stage):
    match = stage.create("Squads", {"referee": True})
    stage.seat("unit_0", wants=lessons())
    merger = stage.join("unit_1", "referee")
    stage.seat("unit_2")
    merger.send(ready=pb.Ready())
    with pytest.raises(InputError, match="unequal spaces"):
        merger.receive()
    assert [(p.seats, p.ready) for p in match.status().players] == [
        (["unit_0"], True),
        (["unit_2"], True),
    ]


def test_match_that_is_not_training_has_no_lessons_and_no_save(stage):
    stage.create("Counter", steps=4, training=False)
    stage.play_out(player := stage.seat(wants=lessons()))
    assert not any(turn.HasField("lessons") for turn in player.turns)
    assert "save" not in player.kinds


def test_a_member_that_asks_for_its_teammates_table_is_still_checked_by_itself(stage):
    stage.create("Squads")
    stage.seat("unit_0", wants=lessons())
    with pytest.raises(LimitError, match=r"unit_1's lessons .* over the limit lesson_bytes"):
        stage.seat("unit_1", wants=lessons(batch_size=2**31)).receive()


def test_a_request_that_left_with_its_player_vouches_for_nobody(stage):
    stage.create("Squads")
    stage.seat("unit_0", wants=lessons()).send(leave=pb.Leave())
    stage.seat("unit_0", wants=lessons(capacity=5))
    with pytest.raises(InputError, match="share a table"):
        stage.seat("unit_1", wants=lessons()).receive()


def test_teams_that_a_player_merged_come_apart_when_it_leaves(stage):
    match = stage.create("Squads")
    player = stage.join("unit_2", "unit_1")
    assert [len(team.seats) for team in match.status().teams] == [3]
    player.send(leave=pb.Leave())
    assert [len(team.seats) for team in match.status().teams] == [2, 1]


def test_a_ticket_is_valid_from_the_join_until_its_seats_or_its_match_go(stage):
    match = stage.create("Squads", players=[["unit_0"]])
    first, second = stage.join("unit_1"), stage.join("unit_2")
    tickets = [first.start.ticket, second.start.ticket, match.reserved[0].ticket]
    assert [stage.matches.holder(t)[1].name for t in tickets] == ["unit_1", "unit_2", "unit_0"]
    first.send(leave=pb.Leave())
    with pytest.raises(AccessError):
        stage.matches.holder(tickets[0])
    stage.clear()
    for ticket in tickets:
        with pytest.raises(AccessError):
            stage.matches.holder(ticket)


def test_large_lessons_and_shared_tensors_can_be_sent_again_until_the_turn_is_answered(stage):
    def received(player):
        joiner, turn = Joiner(), player.receive().turn
        first, again = ([*map(joiner.add, split(pb.PlayResponse(turn=turn)))][-1] for _ in "12")
        assert turn.ByteSize() < 10_000 and first == again
        return first.turn

    match, weights = stage.create("Squads"), np.arange(500_000)
    giver, taker = stage.seat("unit_0"), stage.seat("unit_1", wants=lessons(batch_size=50_000))
    other = stage.seat("unit_2")
    giver.take_turn(shared={"weights": encode_tensor(weights)})
    for player in taker, other:
        player.take_turn()
    turn = received(taker)
    assert (decode_tensor(turn.shared[0].tensors["weights"]) == weights).all()
    assert set(decode_tensor(turn.lessons.ids)) == {0, 1}
    taker.send(act=taker.answer())
    assert not match.roster.players[1].held
