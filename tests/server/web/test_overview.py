"""What outlasts a match or a server on the page. tests/e2e/test_watching.py has the page itself."""

from contextlib import ExitStack

import pytest

import marl_arena
import marl_client
import marl_server
from marl.v1.page_pb2 import AnnotateRequest
from marl.v1.page_pb2_grpc import PageServiceStub
from marl_client.connection import Connection
from tests.server.web.conftest import TOKEN
from tests.server.web.visits import streamed


@pytest.fixture
def annotate(server):
    connection = Connection(server.address, TOKEN)
    yield lambda **fields: PageServiceStub(connection.channel).Annotate(AnnotateRequest(**fields))
    connection.channel.close()


def listed(report, name):
    return next(each for each in report["subjects"] if each["name"] == name)


def test_a_deleted_match_stays_with_its_outcome_and_a_hidden_page_is_told(
    server, client, matches, annotate
):
    client.create_match("CartPole-v1", name="pole", episodes=3)
    annotate(match="pole", folder="/runs/first")
    with streamed(server.web_url, "reports?of=match/pole", TOKEN, hidden=True) as reports:
        client.play(lambda observation, mask: 0, "pole")
        matches.delete("pole")
        annotate(match="pole", folder="/runs/first", outcome="OUTCOME_FAILED", detail="ab" * 10**5)
        report = next(each for each in reports if listed(each, "pole")["state"] == "failed")
    assert listed(report, "pole")["title"] == "first"
    assert len(listed(report, "pole")["ending"]) < 9000
    assert report["details"]["episodes"] == 3


def test_earlier_curves_are_drawn_only_for_seats_and_metrics_that_the_match_has(
    server, reserve, annotate
):
    reserve("CartPole-v1", "agent_0")
    curves = [
        {"name": "return", "seat": "agent_0", "steps": [5, 9, 12], "values": [1, float("nan")]},
        {"name": "return", "seat": "nobody", "steps": [1], "values": [7]},
        {"name": "an info", "seat": "agent_0", "steps": [1], "values": [7]},
    ]
    annotate(match="m", earlier=curves)
    annotate(tournament="m", earlier=curves)
    with streamed(server.web_url, "reports?of=match/m", TOKEN) as reports:
        (chart,) = next(reports)["details"]["charts"]
    assert chart["lines"] == [{"name": "agent_0", "colour": 0, "points": [[5, 1]]}]


def test_a_finished_tournament_is_listed_by_its_folders_name_after_a_restart(tmp_path):
    entrants = dict.fromkeys("ab", lambda observation, mask: mask.argmax())
    with marl_server.serve(data=(data := tmp_path / "data")) as server:
        options = {"blocks": 1, "out": tmp_path / "spring cup", "server": server.address}
        marl_arena.tournament("classic/tictactoe-v3", entrants, **options, progress=False)
    (data / "broken.sqlite").write_text("not a database")
    with marl_server.serve(data=data, web="127.0.0.1:0") as server:
        with streamed(server.web_url, "reports") as reports:
            cup, broken = next(reports)["subjects"]
        assert (cup["title"], cup["state"], cup["entrants"]) == ("spring-cup", "finished", "a, b")
        assert broken["state"] == "failed" and "is damaged" in broken["ending"]
        with streamed(server.web_url, f"reports?of={cup['id']}") as reports:
            rows = next(filter(None, (report["details"]["standings"] for report in reports)))
    assert [(row["rank"], row["wins"]) for row in rows] == [(1, 1), (1, 1)]


def test_a_server_that_is_stopped_says_so_of_what_was_playing():
    with ExitStack() as page:
        with marl_server.serve(web="127.0.0.1:0") as server:
            with marl_client.connect(server.address) as client:
                client.create_match("CartPole-v1", name="pole")
            reports = page.enter_context(streamed(server.web_url, "reports", hidden=True))
        *_, last = reports
    assert last["last"] and listed(last, "pole")["ending"] == "the server was stopped"
