"""A ladder on real workers: entrants come and go while it plays."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from marl.errors import InputError, NotFoundError, TakenError
from marl.v1 import play_pb2 as pb
from marl_server.sessions.session import Session
from marl_server.tournaments.ladder import MOST_IDLE
from tests.server.tournaments.field import TICTACTOE, Bot, Field, always, faults, highest, lowest

BIDS = {"seats": 2}


def bidder(seed=0):
    generator = np.random.default_rng(seed)
    return Bot(lambda rows: generator.integers(0, 4, len(rows)), supervised=True)


def rest(field, ladder, bots):
    return field.finish(ladder, bots, until=lambda: not ladder.status().games_left)


def needed(field, ladder):
    return {p.entrant.name for p in field.stage.call(ladder.status).entrants if p.needed}


def test_a_ladder_begins_empty_plays_those_who_come_and_rests_without_ending(field):
    ladder = field.create(TICTACTOE, {}, ladder=True, blocks=20)
    bots = {"a": Bot(lowest, supervised=True), "b": Bot(highest, supervised=True)}
    assert not needed(field, field.update({"a": bots["a"]}))
    assert needed(field, field.update(bots)) == {"a", "b"}
    assert field.tournaments.holder(ladder.entrants["b"].ticket) is ladder.entrants["b"]
    rest(field, ladder, bots)
    assert [game.block for game in ladder.games] == [0, 0, 1, 1, 2, 2]
    assert not (ladder.end or needed(field, ladder) or faults(ladder))


def test_a_retired_entrant_finishes_its_game_is_let_go_and_keeps_its_games(field):
    def retire_and_bid(rows):
        ladder.update([], ["a"])
        return np.array([1])

    bots = {"a": Bot(retire_and_bid, supervised=True), "b": bidder()}
    ladder = field.create("Bids", bots, BIDS, ladder=True)
    field.finish(ladder, bots, until=lambda: ladder.games and not ladder.entrants["a"].present)
    rest(field, field.update(later := {"c": bidder(1)}), later)
    assert [game.pairing for game in ladder.games] == [("a", "b"), *[("b", "c")] * 4]
    assert not (faults(ladder) or bots["a"].received[-1].end.more)


def test_an_update_is_done_whole_or_not_at_all_and_may_be_repeated(field):
    ladder = field.create("Bids", {"a": Bot(sha256="1")}, BIDS, ladder=True)
    with pytest.raises(TakenError, match="'a' already, with other files"):
        field.update({"b": Bot(), "a": Bot(sha256="2")})
    with pytest.raises(NotFoundError, match="no entrant 'z'"):
        field.update({"b": Bot()}, retire=["z"])
    assert list(ladder.entrants) == ["a"]
    stored = []
    for _ in range(2):
        field.update({"a": Bot(sha256="1"), "b": Bot(sha256="2")}, retire=["a"])
        stored.append(field.stage.call(ladder.store.load))
    assert stored[0] == stored[1]
    entrants = stored[0].entrants.values()
    assert [(e.name, e.sha256, e.retired) for e in entrants] == [
        ("a", "1", True),
        ("b", "2", False),
    ]


def test_only_a_running_ladder_is_updated(field):
    field.create(TICTACTOE, {"a": Bot(), "b": Bot()})
    with pytest.raises(InputError, match="not a ladder"):
        field.update({"c": Bot()})
    stopped = field.create(TICTACTOE, {}, ladder=True, name="u")
    field.stage.wait(stopped.stop("it was stopped"))
    with pytest.raises(InputError, match="has ended, since it was stopped"):
        field.stage.call(stopped.update, [], [])


def test_a_ladder_goes_on_from_the_files_that_a_kill_leaves(field, tmp_path_factory, tmp_path):
    copy = tmp_path_factory.mktemp("killed")

    def copy_and_bid(rows):
        if len(ladder.games) == 3:
            shutil.copytree(tmp_path, copy, dirs_exist_ok=True)
        return np.array([len(ladder.games) % 3])

    ladder = field.create("Bids", {"gone": bidder()}, BIDS, ladder=True, blocks=4)
    bots = {"a": Bot(copy_and_bid, supervised=True), "b": bidder()}
    rest(field, field.update(bots, retire=["gone"]), bots)
    with closing(Field(field.stage, copy)) as later:
        field.stage.wait(later.tournaments.revive())
        (revived,) = later.tournaments
        assert revived.games == ladder.games[:3]
        assert revived.entrants["a"].ticket == ladder.entrants["a"].ticket
        rest(later, revived, {"a": bidder(), "b": bidder()})
    assert [(g.block, g.seats) for g in revived.games] == [(g.block, g.seats) for g in ladder.games]


def test_few_are_needed_at_once_and_the_idle_beyond_a_limit_are_let_go(field):
    bots = {str(number): bidder() for number in range(MOST_IDLE + 10)}
    ladder = field.create("Bids", bots, BIDS, ladder=True)
    playing = needed(field, ladder)
    assert len(playing) == 4
    idle = [entrant for name, entrant in ladder.entrants.items() if name not in playing]
    for entrant in idle:
        field.stage.call(Session(entrant).receive, pb.PlayRequest(join=pb.Join()))
    field.finish(ladder, {}, until=lambda: sum(entrant.present for entrant in idle) == MOST_IDLE)
    assert needed(field, ladder) == playing


def test_an_entrant_that_cannot_start_forfeits_a_few_games_and_holds_nobody_up(field):
    bots = {"broken": Bot(None, supervised=True), "a": bidder(), "b": bidder(1)}
    ladder = field.create("Bids", bots, BIDS, ladder=True, blocks=4)
    field.stage.call(ladder.withdraw, "broken", "it exited before it joined")
    rest(field, ladder, bots)
    assert faults(ladder) == [("broken", "crashed")] * 12
    assert len(ladder.games) == 12 + 8


def test_a_remote_entrant_is_booked_only_while_it_is_connected(field):
    bots = {"away": Bot(None), "a": Bot(highest), "b": Bot(supervised=True)}
    ladder = field.create(TICTACTOE, bots, ladder=True, wait_seconds=0)
    field.finish(ladder, bots, until=lambda: len(ladder.games) == 4)
    assert {game.pairing for game in rest(field, ladder, {}).games} == {("a", "b")}


def test_an_entrant_that_breaks_the_env_does_not_end_the_ladder(field):
    bots = {"vandal": Bot(always(4), supervised=True), "a": bidder()}
    ladder = rest(field, field.create("Brittle", bots, ladder=True), bots)
    assert (ladder.end, ladder.games, field.stage.call(ladder.status).voided) == (None, [], 6)
