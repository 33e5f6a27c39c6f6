"""Who is charged when something goes wrong, and that the tournament goes on."""

import asyncio
from contextlib import closing

import numpy as np
import pytest

from marl.agent import Decision
from marl.v1 import play_pb2 as pb
from marl_server.sessions.session import Session
from tests.server.in_process import InProcessServer
from tests.server.tournaments.field import (
    TICTACTOE,
    Bot,
    Drop,
    Field,
    Silence,
    always,
    faults,
    highest,
    lowest,
    raising,
    records,
)

BRIEF = 0.02


def resigns(rows):
    return Decision(lowest(rows), resign=np.ones(len(rows), bool))


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(
    ("policy", "fault"),
    [
        (raising(Silence), "late"),
        (raising(Drop), "crashed"),
        (always(9), "illegal"),
        (always(np.nan), "illegal"),
        (lambda rows: np.zeros((1, 2), int), "illegal"),
        (resigns, "resigned"),
    ],
)
def test_a_fault_forfeits_each_game_in_which_it_is_committed(field, policy, fault, supervised):
    bots = {"bad": Bot(policy, supervised), "good": Bot()}
    played = field.play(TICTACTOE, bots, move_seconds=BRIEF)
    assert faults(played) == [("bad", fault)] * 4
    assert len(played.games) == 4
    assert not any(rows.void.any() for rows in bots["good"].rows)


def test_a_late_answer_costs_a_remote_entrant_one_game_and_not_its_stream(field):
    policies = iter([raising(Silence)])
    bots = {"slow": Bot(lambda rows: next(policies, lowest)(rows)), "good": Bot()}
    played = field.play(TICTACTOE, bots, move_seconds=BRIEF)
    assert faults(played) == [("slow", "late")]
    assert (len(played.games), played.entrants["slow"].joins) == (4, 1)


def test_among_many_copies_only_the_games_with_a_wrong_action_are_forfeited(field):
    def sloppy(rows):
        return np.where(rows.episode % 3 == 1, 9, lowest(rows))

    played = field.play(TICTACTOE, {"a": Bot(sloppy), "b": Bot(highest)}, blocks=12, copies=5)
    assert sorted(game.block for game in played.games if game.forfeits) == sorted([1, 4, 7, 10] * 2)
    assert (set(faults(played)), len(played.games)) == ({("a", "illegal")}, 24)


def test_a_crash_among_many_copies_forfeits_only_the_games_under_way(field):
    policies = iter([raising(Drop)])
    bots = {"a": Bot(lambda rows: next(policies, lowest)(rows)), "b": Bot()}
    played = field.play(TICTACTOE, bots, blocks=12, copies=5)
    assert (faults(played), len(played.games)) == ([("a", "crashed")] * 5, 24)


def test_a_fault_is_charged_to_the_entrants_whole_side_and_to_no_partner(field):
    def one_wrong_seat(rows):
        return np.full(len(rows), 9 if rows.seat == "unit_0" else 1)

    bots = {"bad": Bot(one_wrong_seat, only=["unit_0"]), "good": Bot(always(1), only=["unit_2"])}
    (game,) = field.play("Squads", bots, blocks=1).games
    assert list(game.forfeits) == ["unit_0", "unit_1"]
    bots = {"bad": Bot(always(9)), "good": Bot(always(1))}
    assert set(faults(field.play("Bids", bots, name="u", format="coop"))) == {("bad", "illegal")}


def test_an_entrant_that_never_loads_is_soon_charged_a_match_at_a_time(field):
    bots = {"stuck": Bot(loads=False, supervised=True), "good": Bot()}
    played = field.play(TICTACTOE, bots, blocks=20, startup_seconds=BRIEF)
    assert faults(played) == [("stuck", "late")] * 40
    assert sum(response.HasField("start") for response in bots["stuck"].received) == 4


def test_an_absent_entrants_games_are_put_off_and_forfeited_last(field):
    bots = {"away": Bot(None), "a": Bot(supervised=True), "b": Bot(supervised=True)}
    played = field.play(TICTACTOE, bots, wait_seconds=0)
    assert [bool(game.forfeits) for game in played.games] == [False] * 4 + [True] * 8
    assert set(faults(played)) == {("away", "absent")}


def test_an_entrant_that_comes_within_the_wait_plays_all_its_games(field):
    bots = {"tardy": Bot(), "a": Bot(), "b": Bot()}
    tournament = field.create(TICTACTOE, bots)
    early = {name: bots[name] for name in "ab"}
    field.finish(tournament, early, until=lambda: len(tournament.games) == 4)
    field.finish(tournament, {"tardy": bots["tardy"]})
    assert (len(tournament.games), faults(tournament)) == (12, [])


def test_an_absent_entrant_wins_nothing_from_one_whose_time_was_up_first(field):
    tournament = field.create(TICTACTOE, {"a": Bot(), "b": Bot(), "c": Bot()})
    tournament.entrants["a"].absent_since -= 1e7
    field.finish(tournament, {"c": Bot()}, until=lambda: tournament.games)
    assert {game.pairing for game in tournament.games} == {("a", "c")}
    tournament.entrants["b"].absent_since -= 1e7
    field.stage.call(tournament.withdraw, "c", "to wake the schedule")
    field.finish(tournament, {})
    assert [len(game.forfeits) for game in tournament.games if "b" in game.pairing] == [2] * 8


def test_programs_that_only_join_and_drop_are_given_up(field):
    tournament = field.create(TICTACTOE, {name: Bot(supervised=True) for name in "ab"})
    for entrant in [*tournament.entrants.values()] * 3:
        session = Session(entrant)
        field.stage.call(session.receive, pb.PlayRequest(join=pb.Join()))
        field.stage.call(session.close, "lost its connection")
    assert faults(field.finish(tournament, {})) == [("a", "crashed")] * 4


@pytest.mark.parametrize("operator_lives", [True, False])
def test_an_entrant_that_died_with_its_operator_is_not_charged(field, operator_lives):
    bots = {"a": Bot(raising(Drop), supervised=True, rejoins=False), "b": Bot()}
    tournament = field.create(TICTACTOE, bots)
    field.finish(tournament, bots, until=lambda: bots["a"].rows)
    if operator_lives:
        field.stage.call(tournament.mark_operator_alive)
        field.finish(tournament, {}, until=lambda: tournament.games)
    else:
        field.stage.wait(asyncio.sleep(0.2))  # For the stand-in to finish the game.
    assert faults(field.resume({})) == [("a", "crashed")] * operator_lives


def test_a_slow_reader_with_many_final_rows_on_their_way_is_not_refused(field):
    tournament = field.create(TICTACTOE, {"a": Bot(), "b": Bot()})
    session = Session(tournament.entrants["a"])
    field.stage.call(session.receive, pb.PlayRequest(join=pb.Join()))
    for tick in range(1, 40):
        session.send(pb.PlayResponse(turn=pb.Turn(tick=tick)))
    first = field.stage.wait(anext(responses := session.responses()))
    field.stage.call(session.receive, pb.PlayRequest(act=pb.Act(tick=first.turn.tick)))
    assert not session.closed
    field.stage.wait(responses.aclose())


def test_a_game_that_the_env_spoils_is_dealt_anew_and_nobody_is_charged_or_told_why(field):
    bids = iter([4])
    bots = {"a": Bot(lambda rows: np.array([next(bids, 1)])), "b": Bot(always(1))}
    played = field.play("Brittle", bots)
    assert (len(played.games), faults(played), played.status().voided) == (4, [], 1)
    assert "is an ace" in played.status().void_reason
    assert not any("ace" in response.end.detail for response in bots["a"].received)
    deals = [deal for rows in bots["a"].rows for deal in rows.observation[rows.acts].tolist()]
    assert len(deals) == len(set(deals)) == 5


def test_a_game_is_tried_three_times_and_the_others_are_played(field):
    bots = {"a": Bot(always(1)), "b": Bot(always(2)), "jinx": Bot(always(4))}
    played = field.play("Brittle", bots, blocks=1)
    assert played.end.reason == pb.End.REASON_FINISHED
    assert ({game.pairing for game in played.games}, played.status().voided) == ({("a", "b")}, 12)


@pytest.mark.parametrize(("blocks", "voids"), [(1, 6), (1000, 15)])
def test_an_env_that_always_fails_ends_the_tournament(field, blocks, voids):
    bots = {"a": Bot(always(4)), "b": Bot(always(4))}
    played = field.play("Brittle", bots, blocks=blocks)
    assert (played.end.reason, played.status().voided) == (pb.End.REASON_FAILED, voids)
    assert "is an ace" in played.end.detail
    assert not any("ace" in response.end.detail for response in bots["a"].received)


def test_on_a_full_server_games_wait_for_a_worker_and_a_hung_one_is_dealt_anew():
    with (
        closing(InProcessServer(workers=1, step_seconds=2)) as stage,
        closing(Field(stage)) as field,
    ):
        bids = iter([3])
        bots = {
            "a": Bot(lambda rows: np.full(len(rows), next(bids, 1))),
            "b": Bot(always(1)),
        }
        tournament = field.create("Sticky", bots, blocks=1)
        stage.create("Counter")
        field.finish(tournament, bots, until=lambda: bots["a"].received and bots["b"].received)
        stage.clear()
        status = field.finish(tournament, dict.fromkeys(bots, Bot(None))).status()
    assert (status.games, status.voided, status.end.reason) == (2, 1, pb.End.REASON_FINISHED)
    assert "over the limit step_seconds" in status.void_reason


@pytest.mark.parametrize("opening", [0, 1, 2])
def test_a_record_has_the_winner_and_says_why_and_when_a_stand_in_took_over(field, opening):
    def wrong_at_second_move(rows):
        return np.where(rows.move == 1, 99, lowest(rows))

    bots = {"a": Bot(wrong_at_second_move), "b": Bot(highest)}
    for game, record in records(field.play(TICTACTOE, bots, opening_moves=opening)):
        ((seat, forfeit),) = game.forfeits.items()
        first_move = opening + (opening + (seat == "player_2")) % 2
        assert (record["entrants"], record["winner"]) == (game.seats, "b")
        assert record["forfeits"] == {
            seat: {"fault": "illegal", "detail": forfeit.detail, "step": first_move + 2}
        }


@pytest.mark.parametrize(
    ("cause", "detail"), [("it ran out of memory",) * 2, ("", "it lost its connection")]
)
def test_a_dropped_game_waits_for_the_cause_that_the_operator_has_promised(field, cause, detail):
    bots = {"a": Bot(raising(Drop), supervised=True, rejoins=False), "b": Bot()}
    tournament = field.create(TICTACTOE, bots)
    tournament.exits_are_reported = True
    field.finish(tournament, bots, until=lambda: any(m.ticks.episodes for m in tournament.matches))
    field.stage.call(tournament.mark_operator_alive)
    field.stage.call(tournament.exited, "a", cause)
    ((game, record),) = field.stage.call(
        records, field.finish(tournament, {}, until=lambda: tournament.games)
    )
    assert game.forfeits["player_1"].detail == record["forfeits"]["player_1"]["detail"] == detail
