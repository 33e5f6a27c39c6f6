"""What the server sends to pages. tests/e2e/test_web.py has the page itself."""

import base64
import io
import json
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pettingzoo
import pytest
from PIL import Image

import marl_client
from marl import ArenaError
from tests.e2e.commands import wait_until
from tests.server.web.conftest import TOKEN
from tests.server.web.visits import ask, streamed

TICTACTOE = "classic/tictactoe-v3"


@contextmanager
def page(server, path, secret):
    """Gives a function that waits for the next item of which a condition holds."""
    with streamed(server.web_url, path, secret) as items:
        yield lambda holds=lambda _: True: next(filter(holds, items))


def seat(server, ticket):
    return page(server, "seat", ticket)


def answer(server, ticket, view, action=None):
    body = {"scene": view["scene"]["number"], "action": action}
    return ask(server.web_url, "/api/answer", ticket, body=body)


def scene_is(kind, after=None):
    least = after["scene"]["number"] if after else 0
    return lambda view: (
        (scene := view["scene"]) and scene["kind"] == kind and scene["number"] > least
    )


def lowest(server, ticket):
    """A bot that plays the lowest legal action, until the match is over."""

    def play():
        with marl_client.connect(server.address) as client, suppress(ArenaError):
            client.play(lambda observation, mask: mask.argmax(), ticket=ticket)

    threading.Thread(target=play, daemon=True).start()


def shows(url, moves):
    """Whether the picture is upstream's, after these moves of tic-tac-toe."""
    env = pettingzoo.make("aec", TICTACTOE, render_mode="rgb_array")
    env.reset(seed=0)
    for move in moves:
        env.step(move)
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    upstream = Image.fromarray(env.render()).resize(picture.size)
    return np.abs(np.array(picture, int) - np.array(upstream, int)).mean() < 3


def test_a_ticket_opens_only_its_seat_and_the_token_takes_none(server, reserve):
    ticket, _ = reserve(TICTACTOE, "player_1", "player_2")

    def refusal(path, secret):
        if path == "answer":
            return ask(server.web_url, "/api/answer", secret, body={"scene": 1}).status
        with page(server, path, secret) as until:
            return until()["status"]

    for path, wrong in [
        ("reports?of=match/m", ticket),
        ("frames?of=match/m", ticket),
        ("seat", TOKEN),
        ("answer", TOKEN),
    ]:
        assert [refusal(path, s) for s in (None, "x", wrong)] == [401, 401, 403], path


def test_a_report_has_seats_and_curves_but_no_ticket_or_seed(server, reserve):
    tickets = reserve(TICTACTOE, "player_1", "player_2", episodes=4, seed=987654321)
    lowest(server, tickets[0])
    lowest(server, tickets[1])
    with page(server, "reports?of=match/m", TOKEN) as until:
        report = until(lambda report: report["details"]["episodes"] == 4)
    assert [seat["name"] for seat in report["details"]["seats"]] == ["player_1", "player_2"]
    assert [line["points"] for line in report["details"]["charts"][0]["lines"]] == [
        [[step, value] for step in (7, 14, 21, 28)] for value in (1, -1)
    ]
    assert not any(secret in json.dumps(report) for secret in (*tickets, "987654321"))


def test_a_fast_form_is_drawn_as_upstream_draws_it_from_the_next_whole_episode(server, reserve):
    first, second = reserve(TICTACTOE, "player_1", "player_2", copies=4)
    (match,) = server._state.matches
    assert match.env.fast
    lowest(server, first)
    lowest(server, second)
    wait_until(lambda: match.ticks.episodes)
    with page(server, "frames?of=match/m", TOKEN) as until:
        frame = until(lambda frame: frame.get("step", 0) >= 2)
    assert frame["episode"] > 0 == frame["episode"] % 4
    assert shows(frame["picture"], range(frame["step"]))
    assert not shows(frame["picture"], range(frame["step"] - 1))
    wait_until(lambda: not match.ticks.action_log._listeners)  # Nobody looks, so nothing is kept.


@pytest.mark.parametrize("record", [False, True])
def test_a_page_that_opens_during_a_slow_game_has_a_picture_at_once(server, reserve, record):
    mine, theirs = reserve(TICTACTOE, "player_1", "player_2", copies=2, record=record)
    lowest(server, theirs)
    with seat(server, mine) as until:
        answer(server, mine, view := until(scene_is("move")), 4)
        answer(server, mine, view := until(scene_is("move", view)), 8)
        until(scene_is("move", view))
        moves = [4, 0] if record else []
        with page(server, "frames?of=match/m", TOKEN) as frames:
            frame = frames(lambda frame: frame.get("step") == len(moves))
    assert (frame["episode"], frame["still"]) == (0, not record)
    assert shows(frame["picture"], moves)


def test_the_picture_comes_back_after_its_worker_has_died(server, reserve, monkeypatch):
    monkeypatch.setattr("marl_server.web.frames._RETRY_SECONDS", 0)
    mine, theirs = reserve(TICTACTOE, "player_1", "player_2")
    lowest(server, theirs)
    with page(server, "frames?of=match/m", TOKEN) as frames, seat(server, mine) as until:
        frames(lambda frame: "picture" in frame)
        view = until(scene_is("move"))
        for worker in [*server._state.pool._all]:  # The match steps in the server.
            worker._process.kill()
        answer(server, mine, view, 4)
        assert "episode 0 cannot be drawn" in frames(lambda frame: "problem" in frame)["problem"]
        for action in (3, 5):
            answer(server, mine, view := until(scene_is("move", view)), action)
        answer(server, mine, until(scene_is("result", view)))
        until(scene_is("move", view))
        assert frames(lambda frame: "picture" in frame)["episode"] == 1


@pytest.mark.parametrize("path", ["/", "/page.js", "/api/role"])
def test_every_answer_forbids_what_comes_from_elsewhere(server, path):
    policy = ask(server.web_url, path).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy
