import csv
import json
from dataclasses import asdict, replace
from html.parser import HTMLParser

import numpy as np
import pytest

from marl.ratings.games import Forfeit
from marl.ratings.sprt import sequential_test
from marl.ratings.standings import assess
from marl_arena.tournaments import report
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
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), []
        self.feed((folder / "report.html").read_text())
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.words += data.split()


def write(folder, games, format="duel", sides=DUEL, *, entrants=(), steps=None, verdict=None):
    assessment = assess(format, sides, entrants, games)
    report.write(folder, "<i>env", sides, assessment, games, steps=steps or {}, verdict=verdict)
    return assessment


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
    games = play(AWKWARD, 3, np.random.default_rng(0))
    games[0] = replace(games[0], forfeits={sides[0][0]: Forfeit("crashed", "=<script>")})
    steps = {name: ("<u>run", step) for step, name in enumerate(AWKWARD)}
    write(tmp_path / "out", games, format, sides, steps=steps)

    written = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert written == [tmp_path / "out" / name for name in FILES]
    page = Page(tmp_path / "out")
    assert all(text in page.text for text in [*AWKWARD, "=<script>", "<u>run", "<i>env"])
    assert not {"b", "i", "u", "script", "link", "img"} & set(page.tags)
    assert not {"onclick", "src", "href"} & page.attributes
    assert "url(" not in page.text
    for name in ("standings.csv", "games.csv"):
        cells = {cell for row in rows(tmp_path / "out" / name) for cell in row.values()}
        assert {"'+1+1", "<b>x</b>"} <= cells and not {"+1+1", "=<script>"} & cells


def test_the_files_hold_the_assessment_and_every_game(tmp_path):
    games = [*duel("a", "b", [1, 1]), game(DUEL, "ab", None, block=1, size=2, forfeits=[1])]
    verdict = sequential_test(games, DUEL, "a", 0, 5)
    assessment = write(tmp_path, games[::-1], verdict=verdict)

    assert json.loads((tmp_path / "results.json").read_text()) == {
        "version": 1,
        "env": "<i>env",
        "sprt": asdict(verdict),
        **asdict(assessment),
    }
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
    steps = {"run@900": ("run", 900), "run@20000": ("run", 20000)}
    write(tmp_path, duel("run@20000", "run@900", [1, 0.5]), steps=steps)
    plot = Page(tmp_path).text.partition("Strength against training")[2]
    assert 0 < plot.index("run@900:") < plot.index("run@20000:")


@pytest.mark.parametrize("format", ["duel", "free-for-all", "roles", "coop"])
def test_a_tournament_with_no_games_has_a_report(tmp_path, format):
    write(tmp_path, [], format, entrants="ab")
    assert "2 entrants · 0 games" in Page(tmp_path).text
    assert rows(tmp_path / "games.csv") == []
