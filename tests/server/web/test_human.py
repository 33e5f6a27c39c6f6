"""What the server sends to a person's page. tests/e2e/test_playing.py has the page itself."""

import base64
import io
import json

import pytest
from PIL import Image

import marl_arena
from marl_arena import evaluation
from marl_arena.training import plan
from marl_arena.training.config import TrainOptions
from tests.e2e.commands import wait_until
from tests.server.web import hosting
from tests.server.web.hosting import LEDUC, SECRET, TICTACTOE, Resigning, crashing, lowest
from tests.server.web.test_pages import answer, scene_is, seat
from tests.server.web.visits import streamed

RAISE = 1


@pytest.fixture(scope="module")
def server():
    with hosting.serve() as server:
        yield server


@pytest.fixture
def host(server):
    with hosting.hosted(server) as host:
        yield host


def play(server, ticket, until, *actions, after=None):
    """Returns the view in which the last was played."""
    for action in actions:
        after = until(scene_is("move", after))
        assert answer(server, ticket, after, action).status == 204
    return after


def ended(view):
    return view["ending"]


def record(view):
    (own,) = view["standings"]
    return own["wins"], own["draws"], own["losses"], own["forfeits"]


def counted(host):
    own = host.standing()
    return own.wins, own.draws, own.losses, own.forfeits


def clocks(host):
    """By entrant, in the match that is under way."""
    (tournament,) = (t for t in host.server._state.tournaments if t.settings.name == host.name)
    return {name: p.clock for match in tournament.matches for name, p in match.players.items()}


def test_a_person_keeps_the_game_through_a_reload_and_cannot_move_illegally(server, host):
    (mine,) = host.match(TICTACTOE, {"player_1": None, "player_2": lowest}, episodes=1)
    with seat(server, mine) as until:
        opening = play(server, mine, until, 4)
        before = until(scene_is("move", opening))
    with seat(server, mine) as until:
        view = until()
        assert view == before
        assert view["scene"]["legal"] == [1, 2, 3, 5, 6, 7, 8]
        assert [move["action"] for move in view["scene"]["earlier"]] == [4]
        for wrong in (0, 9, None, 1.5, "1", 10**30):
            assert answer(server, mine, view, wrong).status == 400
        assert answer(server, mine, opening, 1)[:2] == (400, "the game has moved on\n")
        answer(server, mine, view, 3)
        play(server, mine, until, 5, after=view)
        last = until(ended)
    assert (last["scene"]["kind"], last["scene"]["earned"]) == ("result", 1)
    with seat(server, mine) as until:
        assert until() == last


def test_a_person_answers_each_copy_in_turn_and_is_saved_in_training(server, host):
    (ticket,) = host.match("CartPole-v1", {"agent_0": None}, copies=2, steps=4, training=True)
    view, games = None, []
    with seat(server, ticket) as until:
        for action in (0, 1, 1, 0, 0, 0):
            view = play(server, ticket, until, action, after=view)
            games.append(view["game"]["number"])
        assert until(ended)["ending"] == "the match is over"
    assert games == [1, 2] * 3
    assert host.matches.get(host.name).players[0].about["agent"] == "human"


def test_a_seat_that_a_person_cannot_play_is_left_free(server, host):
    (ticket,) = host.match("Pendulum-v1", {"agent_0": None})
    with seat(server, ticket) as until:
        assert "only Discrete actions" in until(ended)["ending"]
    assert not host.matches.get(host.name).players[0].connected


def test_opening_a_bots_ticket_does_not_take_its_seat(server, host):
    ticket, _ = host.match(TICTACTOE, {"player_1": None, "player_2": None})
    host.play(lowest, ticket)
    wait_until(lambda: host.matches.get(host.name).players[0].ready)
    with seat(server, ticket) as until:
        assert "is taken" in until(ended)["ending"]
    assert host.matches.get(host.name).players[0].connected


@pytest.mark.parametrize("hides", [False, True])
def test_a_person_gets_a_picture_only_of_an_env_that_hides_nothing(server, host, hides):
    (ticket,) = host.match("Painted", {"a": None}, {"hides": hides}, episodes=1)
    with seat(server, ticket) as until:
        view = until(scene_is("move", play(server, ticket, until, 0, 0)))
    assert ("picture" in view) != hides
    if not hides:
        picture = Image.open(io.BytesIO(base64.b64decode(view["picture"].partition(",")[2])))
        assert picture.convert("L").getpixel((0, 0)) == pytest.approx(160, abs=2)


def comparable(view):
    """As text, without the scenes' random numbers."""
    return json.dumps(view | {"scene": view["scene"] and view["scene"] | {"number": 0}})


def test_a_page_is_sent_the_same_whatever_the_other_has_chosen_in_secret(server):
    sent = set()
    for choice in range(3):
        with hosting.hosted(server) as host:
            first, second = host.match("classic/rps-v2", {"player_0": None, "player_1": None})
            with seat(server, first) as theirs, seat(server, second) as mine:
                play(server, first, theirs, choice)
                mine(scene_is("move"))
            with seat(server, second) as mine:
                sent.add(comparable(mine()))
    assert len(sent) == 1


def test_a_page_is_sent_the_same_whatever_card_the_other_holds(server):
    sent, held = {}, {}
    for seed in range(12):
        with hosting.hosted(server) as host:
            tickets = host.match(LEDUC, {"player_0": None, "player_1": None}, seed=seed)
            with seat(server, tickets[0]) as one, seat(server, tickets[1]) as other:
                wait_until(lambda: any(p.asked for p in host.matches.get(host.name).players))
                order = 1 if host.matches.get(host.name).players[0].asked else -1
                (first, opener), (_, follower) = [*zip(tickets, (one, other), strict=True)][::order]
                theirs = play(server, first, opener, RAISE)["scene"]
                mine = follower(scene_is("move"))
        key = json.dumps([mine["scene"]["seat"], mine["scene"]["observation"]])
        sent.setdefault(key, set()).add(comparable(mine))
        held.setdefault(key, set()).add(json.dumps(theirs["observation"]))
    assert any(len(cards) > 1 for cards in held.values())
    assert all(len(views) == 1 for views in sent.values())


def sent_until_the_end(server, ticket, action):
    views = []
    with seat(server, ticket) as until:
        while not (views and ended(views[-1])):
            views.append(view := until())
            if view["scene"] and not ended(view):
                answer(server, ticket, view, action)
    return views


@pytest.mark.parametrize(("rival", "action"), [(crashing, 1), (lowest, 4)], ids=["bot", "env"])
@pytest.mark.parametrize("kind", ["match", "tournament"])
def test_no_error_of_the_env_or_of_a_rival_reaches_the_page(server, host, kind, rival, action):
    if kind == "match":
        (mine,) = host.match("Brittle", {"bidder_0": None, "bidder_1": rival}, episodes=1)
    else:
        mine = host.tournament("Brittle", {"rival": rival}, wait=1)
    views = sent_until_the_end(server, mine, action)
    assert any(view["scene"] and view["scene"]["kind"] == "void" for view in views)
    assert SECRET not in json.dumps(views)


@pytest.mark.parametrize(("rules", "mine", "theirs"), [({}, 120, 10), ({"move_time": 50}, 50, 50)])
def test_a_person_has_longer_than_a_bot_unless_a_move_time_is_given(
    server, host, rules, mine, theirs
):
    ticket = host.tournament(TICTACTOE, {"rival": lowest}, **rules)
    with seat(server, ticket) as until:
        assert until(scene_is("move"))["seconds_left"] == pytest.approx(mine, abs=5)
        assert clocks(host)["rival"]._rule.move_seconds == theirs


def test_no_clock_runs_behind_a_result_and_a_reload_does_not_restart_one(server, host):
    mine = host.tournament(TICTACTOE, {"rival": lowest}, blocks=2)
    with seat(server, mine) as until:
        result = until(scene_is("result", play(server, mine, until, 4, 3, 5)))
        wait_until(lambda: clocks(host)["me"].is_unshown)
    with seat(server, mine) as until:
        assert until()["scene"] == result["scene"] and clocks(host)["me"].is_unshown
        answer(server, mine, result)
        left = until(scene_is("move", result))["seconds_left"]
    with seat(server, mine) as until:
        assert until()["seconds_left"] < left


def test_a_countdown_is_set_anew_though_nothing_has_happened(server, host, monkeypatch):
    monkeypatch.setattr("marl_server.web.human._CLOCK_SECONDS", 0.02)
    with seat(server, host.tournament(TICTACTOE, {"rival": lowest})) as until:
        first = until(scene_is("move"))
        later = until(lambda view: view["seconds_left"] < first["seconds_left"] - 0.1)
    assert later["scene"] == first["scene"]


def test_a_hidden_page_is_told_of_its_move_but_gets_no_board_and_starts_no_clock(server, host):
    mine = host.tournament(TICTACTOE, {"rival": None})
    with streamed(server.web_url, "seat", mine, hidden=True) as views:
        host.play(lowest, host.tournaments.status().entrants[1].ticket)
        assert next(view for view in views if view.get("scene", True)) == {"due": True}
        assert clocks(host)["me"].is_unshown
        with seat(server, mine) as until:
            assert until(scene_is("move"))["scene"] == next(views)["scene"]
        assert not clocks(host)["me"].is_unshown


def test_somebody_who_never_goes_on_forfeits_the_rest_and_the_tournament_ends(server, host):
    mine = host.tournament(TICTACTOE, {"rival": lowest}, blocks=2, move_time=2, wait=2)
    with seat(server, mine) as until:
        play(server, mine, until, 4, 3, 5)
        last = until(ended)
    assert record(last) == counted(host) == (1, 0, 3, 3)
    assert last["game"]["forfeits"] == [{"name": None, "fault": "absent"}]
    assert last["unplayed"] == [{"name": None, "fault": "absent", "games": 2}]
    assert [scene["game"]["outcome"] for scene in last["unseen"]] == ["won"]


def test_the_tally_and_the_games_number_last_through_a_resume(server, host):
    mine = host.tournament(TICTACTOE, {"rival": lowest}, blocks=2)
    with seat(server, mine) as until:
        answer(server, mine, won := until(scene_is("result", play(server, mine, until, 4, 3, 5))))
        play(server, mine, until, 4, after=won)
        host.tournaments.stop()
        stopped = until(ended)
    assert (stopped["ending"], stopped["game"]["counts"]) == ("the tournament was stopped", False)
    host.resume({"rival": lowest})
    with seat(server, mine) as until:
        view = until(scene_is("move"))
    assert record(view) == record(stopped) == counted(host) == (1, 0, 0, 0)
    assert (view["game"]["number"], view["total"]) == (2, 4)


def test_a_game_goes_on_while_another_rival_remains_and_the_forfeit_is_told(server, host):
    mine = host.tournament("Bids", {"quitter": Resigning, "rival": lowest})
    with seat(server, mine) as until:
        result = until(scene_is("result", play(server, mine, until, 3)))
    assert (result["game"]["outcome"], result["game"]["forfeited"]) == ("won", False)
    assert result["game"]["forfeits"] == [{"name": "quitter", "fault": "resigned"}]
    assert record(result) == (1, 0, 0, 0)


def test_in_roles_each_side_has_its_own_tally_and_rank(server, host):
    mine = host.tournament("Bids", {"rival": lowest}, {"seats": 2}, format="roles")
    last = sent_until_the_end(server, mine, 3)[-1]
    rows = {s["role"]: (s["wins"], s["draws"], s["rank"], s["of"]) for s in last["standings"]}
    assert rows == dict.fromkeys(["bidder_0", "bidder_1"], (1, 1, 1, 2))


def test_with_a_person_the_seed_is_random_unless_it_is_given(server, monkeypatch, tmp_path):
    class Played(Exception):
        pass

    def stop(connection, env, specs, settings, *rest, **options):
        raise Played(settings.seed)

    def seeds(agent, **given):
        given |= {"seat": {"player_0": agent, "player_1": "random"}, "server": server.address}
        with pytest.raises(Played) as played:
            marl_arena.evaluate(LEDUC, **given)
        with plan.checked(
            TrainOptions.of(given | {"env": LEDUC, "out": str(tmp_path / "run")})
        ) as p:
            assert p.run.settings["seed"] == p.settings.seed
            return played.value.args[0], p.settings.seed

    monkeypatch.setattr(evaluation, "play", stop)
    assert len({*seeds("human"), *seeds("human")}) == 4
    assert seeds("human", seed=0) == seeds("random") == (0, 0)
