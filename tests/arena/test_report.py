import csv
import json
import re
from collections import Counter
from dataclasses import asdict, replace
from html.parser import HTMLParser
from urllib.parse import unquote

import numpy as np
import pytest

from marl.ratings.games import Forfeit
from marl.ratings.sprt import sequential_test
from marl.ratings.standings import assess
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl.wire.envs import encode_groups
from marl_arena.console import Warnings
from marl_arena.launch.process import log_of
from marl_arena.tournaments import game_list, report
from marl_arena.tournaments.summary import summarise
from tests.compatibility.storing import STORED
from tests.marl.ratings.results import (
    DUEL,
    TAG,
    TEAM,
    THREE,
    chase,
    cross_play,
    duel,
    free_for_all,
    game,
    hunts,
    round_robin,
)

AWKWARD = {"<b>x</b>": 0, "../x": 0, "+1+1": 0, '" onclick="x': 0}
FILES = ["games.csv", "report.html", "results.json", "standings.csv"]


class Page(HTMLParser):
    def __init__(self, folder, file="report.html"):
        super().__init__()
        self.tags, self.attributes, self.words, self.links, self.ids = [], set(), [], set(), set()
        self.feed((folder / file).read_text())
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}
        self.links |= {value for name, value in attrs if name == "href"}
        self.ids |= {value for name, value in attrs if name == "id"}

    def handle_data(self, data):
        self.words += data.split()


def write(folder, games, format="duel", sides=DUEL, *, entrants=(), sprt=(), left=0):
    """An entrant whose name ends in @STEP is a checkpoint."""
    names = dict.fromkeys([*entrants, *(name for game in games for name in game.seats.values())])
    status = pb.Tournament(
        settings={"env": {"id": "<i>env"}, "format": format, "sprt": sprt, "blocks": 2},
        sides=encode_groups(sides),
        entrants=[{"entrant": {"name": name, "agent": name}} for name in names],
        games_left=left,
        end={"reason": End.REASON_DELETED if left else End.REASON_FINISHED},
    )
    result = summarise(status, games, folder, Warnings(shown=False))
    report.write(result, status, games)
    return result


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("format", "sides", "play"),
    [
        ("duel", DUEL, round_robin),
        ("free-for-all", THREE, free_for_all),
        ("roles", TAG, lambda elo, *rest: hunts(elo, elo, *rest)),
        ("coop", TEAM, cross_play),
    ],
)
def test_awkward_names_stay_text_in_a_page_that_fetches_nothing(tmp_path, format, sides, play):
    games = play(AWKWARD | {"<u>run@1": 0, "<u>run@2": 0}, 2, np.random.default_rng(0))
    games[0] = replace(games[0], forfeits={sides[0][0]: Forfeit("crashed", "=<script>")})
    write(tmp_path / "out", games, format, sides)

    written = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert written == [tmp_path / "out" / name for name in FILES]
    page = Page(tmp_path / "out")
    assert all(text in page.text for text in [*AWKWARD, "=<script>", "<u>run", "<i>env"])
    assert not {"b", "i", "u", "script", "link", "img"} & set(page.tags)
    assert not {"onclick", "src"} & page.attributes
    assert {link for link in page.links if link[1:] not in page.ids} == {"games.csv"}
    assert "url(" not in page.text
    for name in ("standings.csv", "games.csv"):
        cells = {cell for row in rows(tmp_path / "out" / name) for cell in row.values()}
        assert {"'+1+1", "<b>x</b>"} <= cells and not {"+1+1", "=<script>"} & cells


def test_the_files_hold_the_assessment_and_every_game(tmp_path):
    games = [*duel("a", "b", [1, 1]), game(DUEL, "ab", None, block=1, size=2, forfeits=[1])]
    result = write(tmp_path, games[::-1], entrants="ab", sprt=(0, 5))

    assert json.loads((tmp_path / "results.json").read_text()) == {
        "version": 1,
        "env": "<i>env",
        **asdict(assess("duel", DUEL, "ab", games)),
        "warnings": result.warnings,
        "sprt": asdict(sequential_test(games, DUEL, "a", 0, 5)),
        "finished": True,
        "forfeits": [
            {"name": "b", "fault": "crashed", "detail": "ZeroDivisionError"}
            | {"games": [games[2].id], "winners": {"a": 1}}
        ],
        "sha256": {},
    }
    assert "cap of 2 blocks undecided. To go on, add --blocks 4" in result.warnings[-1]
    _, loser = rows(tmp_path / "standings.csv")
    assert (loser["name"], loser["low"], loser["mean_return"]) == ("b", "", "-1.0")
    assert [
        (row["player_1.entrant"], row["player_1.return"], row["player_1.fault"])
        for row in rows(tmp_path / "games.csv")
    ] == [("b", "-1", ""), ("a", "1", ""), ("b", "", "crashed")]
    text = Page(tmp_path).text
    assert "Sequential test: undecided" in text
    assert f"b crashed in 1 game ZeroDivisionError game {games[2].id}" in text


def test_the_page_shows_bounds_warnings_and_groups(tmp_path):
    games = duel("a", "b", [1] * 10) + duel("x", "y", [1, 0.5] * 2, digest=0)
    assessment = write(tmp_path, games, entrants=["idle"])
    text = Page(tmp_path).text
    assert len(assessment.warnings) == 2
    for words in [*assessment.warnings, "above +70", "below −70", "Group 2", "Not compared"]:
        assert words in text
    assert "a · 100 · · · b 0 · · · · x · · · 75 · y · · 25 · ·" in text
    assert "against training" not in text


def test_cross_tables_hold_returns_where_there_is_no_score(tmp_path):
    games = [chase("a", "x", 1, 0), chase("a", "x", 2, 1), chase("b", "x", 0, 0)]
    write(tmp_path, games, "roles", TAG)
    assert "x a 3.00 b 0.00" in Page(tmp_path).text
    assert "a b x −1.50 0.00" in Page(tmp_path).text

    paid = {"aa": 1, "bb": 5, "ab": 2, "ba": 4}
    write(tmp_path, [game(TEAM, names, (x, x)) for names, x in paid.items()], "coop", TEAM)
    assert "b a b 10.0 6.00 a 6.00 2.00" in Page(tmp_path).text


def test_checkpoints_are_plotted_in_the_order_of_their_steps(tmp_path):
    write(tmp_path, duel("run@20000", "run@900", [1, 0.5]))
    plot = Page(tmp_path).text.partition("Strength against training")[2]
    assert 0 < plot.index("run@900:") < plot.index("run@20000:")


@pytest.mark.parametrize("format", ["duel", "free-for-all", "roles", "coop"])
def test_a_tournament_with_no_games_has_a_report(tmp_path, format):
    write(tmp_path, [], format, entrants="ab")
    assert "2 entrants · 0 games" in Page(tmp_path).text
    assert rows(tmp_path / "games.csv") == []


def test_a_stand_ins_win_is_shown_as_a_forfeit_with_its_cause_and_its_winner(tmp_path):
    games = duel("a", "b", [0, 0.5])
    write(tmp_path, [*games, lost := game(DUEL, "ab", (1, -1), block=1, size=2, forfeits=[0])])
    played, drawn, forfeited = rows(tmp_path / "games.csv")
    assert [row["winner"] for row in (played, drawn, forfeited)] == ["b", "", "b"]
    assert (forfeited["player_0.return"], forfeited["player_1.return"]) == ("-1", "")
    causes = {row["name"]: row["forfeit_cause"] for row in rows(tmp_path / "standings.csv")}
    assert causes == {"a": "crashed: ZeroDivisionError", "b": ""}
    assert f"{lost.id} a b b won; a forfeited crashed: ZeroDivisionError" in Page(tmp_path).text


def test_each_entrants_worst_game_is_drawn_and_any_other_has_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr(game_list, "REPLAYS_EACH", 1)
    ab, ac = duel("a", "b", [1] * 7 + [0]), duel("a", "c", [1] * 7 + [0])
    bc = duel("b", "c", [1] * 8, digest="the same moves, with other cards")
    forfeit = game(DUEL, "ac", (1, -1), block=9, size=2, forfeits=[0])
    unplayed = game(DUEL, "ca", None, block=9, size=2, forfeits=[0])
    result = write(tmp_path, games := [forfeit, unplayed, *ab, *ac, *bc])
    for order in (games, games[::-1]):
        assert game_list.worth_watching(result, DUEL, order, None) == [ac[-1], ab[0], bc[0]]
    assert game_list.worth_watching(result, DUEL, games, 4)[3] == ab[-1]

    (tmp_path / "report").mkdir()
    drawn, removed = (f"report/{game_list.replay_name(one)}" for one in (bc[0], ab[0]))
    for file in (drawn, removed):
        (tmp_path / file).touch()
    write(tmp_path, games := [forfeit, unplayed, *bc])
    assert list((tmp_path / "report").iterdir()) == [tmp_path / drawn]
    page = Page(tmp_path)
    assert drawn in page.links and "1 of the 10 games has a replay" in page.text
    commands = re.findall(r"marl watch \. --game (\d+)", page.text)
    assert {*map(int, commands)} == {one.id for one in (forfeit, *bc[1:])}


def test_the_released_columns_keep_their_places(tmp_path):
    write(tmp_path, duel("a", "b", [1, 0]))
    for name in ("standings.csv", "games.csv"):
        released = (STORED / "0.1/cup" / name).read_text().splitlines()[0]
        released = released.replace("player_1", "player_0").replace("player_2", "player_1")
        assert (tmp_path / name).read_text().startswith(f"{released},")


def test_ties_share_a_rank(tmp_path):
    write(tmp_path, duel("a", "b", [1, 0]) + duel("a", "c", [1, 0.5]) + duel("b", "c", [1, 0.5]))
    assert [row["rank"] for row in rows(tmp_path / "standings.csv")] == ["1", "1", "3"]
    assert re.findall(r"(\d) ([abc]) [+−]", Page(tmp_path).text)[:3] == [
        *zip("113", "abc", strict=True)
    ]


def test_an_interrupted_report_says_so(tmp_path):
    write(tmp_path, duel("a", "b", [1, 0]), left=38)
    assert json.loads((tmp_path / "results.json").read_text())["finished"] is False
    text = Page(tmp_path).text
    assert "env (unfinished)" in text and "was interrupted after 2 of 40 games" in text


def test_many_games_are_listed_in_pages_whose_links_all_lead_somewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(game_list, "MOST_LISTED", 30)
    monkeypatch.setattr(game_list, "PAGE_GAMES", 8)
    games = round_robin(AWKWARD, 5, np.random.default_rng(0))
    games[-1] = last = replace(games[-1], forfeits={"player_0": Forfeit("late", "no move")})
    (tmp_path / "logs").mkdir()
    logs = {log_of(tmp_path / "logs", name) for name in AWKWARD}
    for log in logs:
        log.touch()
    write(tmp_path, games)

    pages = {path: Page(path.parent, path.name) for path in tmp_path.rglob("*.html")}
    reached = set()
    for path, page in pages.items():
        for file, _, id in (link.partition("#") for link in page.links):
            reached.add(target := (path.parent / unquote(file)).resolve())
            assert target.is_file() and (not id or id in pages[target].ids)
    assert reached == {*pages, *logs, tmp_path / "games.csv"}
    ids = {id for page in pages.values() for id in page.ids}
    listed = Counter(game.pairing for game in games if f"game-{game.id}" in ids)
    assert (len(pages), list(listed.values())) == (5, [5] * 6) and f"game-{last.id}" in ids
    assert len(rows(tmp_path / "games.csv")) == 60

    write(tmp_path, games[:2])
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "report.html"]
