"""`marl tournament` as a teacher uses it: hand-ins, edits, forfeits, and the report's page."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence
from playwright.sync_api import expect

import marl_arena
from marl.agent import RandomAgent
from tests.e2e import entrants
from tests.e2e.commands import COUNTER
from tests.e2e.test_refused_tournaments import assert_refused
from tests.e2e.test_tournaments import FUNCTIONS, PATIENT, TICTACTOE, by_name, table

pytestmark = pytest.mark.usefixtures("forked", "marl")

LOWEST = "def act(observation, mask):\n    return mask.argmax()\n"
HIGHEST = "def act(observation, mask):\n    return mask.nonzero()[0][-1]\n"
DIARIST = LOWEST + "print('started', file=open('diary.txt', 'a'), flush=True)\n"
LONG = "Maximiliana Wolfeschlegelsteinhausenbergerdorff_2041187_assignsubmission_file_"


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def put_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)


def ids():
    return [int(game["game"]) for game in table("cup/games.csv")]


def test_a_class_is_entered_from_a_folder_and_a_bad_hand_in_is_named(marl):
    put("class/zoe\u0308/bot/bot.py", LOWEST)
    put_zip("class/bob.zip", {"bob\\bot.py": HIGHEST, "__MACOSX/._bot.py": ""})
    put("class/carol.zip", "not a zip")
    put("class/.DS_Store", "")
    first = marl(
        "tournament",
        TICTACTOE,
        "--entrants",
        "class",
        "base=random",
        "--blocks",
        1,
        *PATIENT,
        "--out",
        "first",
        "--json",
    )
    Path("first").rename("cup")
    result = first.json()
    assert {name: s["forfeits"] for name, s in by_name(result).items()} == {
        "zoë": 0,
        "bob": 0,
        "base": 0,
    }
    (left_out,) = [text for text in result["warnings"] if "left out" in text]
    assert left_out.startswith("'carol.zip' is left out: it is not a zip")
    assert first.err.count(f"warning: {left_out}") == 1
    assert sorted(result["sha256"].values()) == sorted(
        p.name for p in Path("cup/submissions").iterdir()
    )

    Path("class").rename("download")
    put_zip("download/bob.zip", {"bot.py": HIGHEST + "\n"})
    put("download/zoe\u0308/other/bot.py", HIGHEST)
    again = marl(
        "tournament", "--resume", "cup", "--entrants", "download", "--remove", "base", "--json"
    ).json()
    assert (set(by_name(again)), ids()) == ({"zoë", "bob"}, [7, 8])
    assert {left_out, "'bob' was handed in anew, so its games are played anew."} <= set(
        again["warnings"]
    )
    assert "'zoë' stays in the tournament, with its earlier bot." in again["warnings"]
    assert_refused("no entrant 'bbo'. Did you mean 'bob'", resume="cup", remove="bbo")
    put("download/dave.py", DIARIST)
    assert_refused("at most", resume="cup", entrants="download", blocks=10**9)


def test_an_edited_bot_is_never_pooled_with_its_old_games_and_one_that_writes_is_not_new():
    put("bot.py", DIARIST)
    put("diary.txt", "tried once\n")
    others = {"high": entrants.highest}
    first = marl_arena.tournament(TICTACTOE, {"a": ".", **others}, blocks=1, out="cup")
    more = marl_arena.tournament(resume="cup", entrants=others, blocks=2)
    assert (ids(), more.sha256) == ([1, 2, 3, 4], first.sha256)
    assert not [text for text in more.warnings if text.startswith("'a'")]

    put("bot.py", HIGHEST)
    done = marl_arena.tournament(resume="cup", entrants=others)
    assert "(bot.py). These results are the old bot's" in done.warnings[0] and ids() == [1, 2, 3, 4]
    edited = marl_arena.tournament(resume="cup", entrants=others, blocks=3)
    assert "'a' has been edited (bot.py), so it is a new bot" in edited.warnings[0]
    assert ids() == list(range(5, 11)) and edited.sha256["a"] != first.sha256["a"]


def test_the_sandbox_and_the_memory_are_kept_through_a_resume(tmp_path):
    put("secret", "the marks")
    sees = f"print('sees:', os.path.exists({str(tmp_path / 'secret')!r}), flush=True)"
    put("class/hog.py", f"import os\n{sees}\nhoard = b'x' * (600 << 20)\n{LOWEST}")
    limits = {"sandbox": True, "memory": "300M", "blocks": 1, "wait": 0, "out": "cup"}
    marl_arena.tournament(TICTACTOE, {"away": "remote", "base": "random"}, **limits)
    assert_refused("keeps its memory", resume="cup", memory="1G")
    assert_refused("on a thread", resume="cup", entrants=FUNCTIONS)
    result = marl_arena.tournament(resume="cup", entrants="class", remove="away")
    assert {s.name: s.forfeits for s in result.standings} == {"base": 0, "hog": 2}
    assert "memory" in result.forfeits[0].detail.lower()
    assert "sees: False" in Path("cup/logs/hog.log").read_text()


def test_a_ladder_is_not_resumed_as_a_tournament():
    put("cup/ladder.json", "{}")
    assert_refused("is a ladder", resume="cup")


def test_a_sequential_test_says_beforehand_that_its_cap_may_come_first():
    def warnings(**rules):
        return marl_arena.tournament(TICTACTOE, FUNCTIONS, move_time=0, **rules).warnings

    before, *_, after = warnings(sprt=(0, 5), blocks=2)
    assert "100% chance of being undecided at its cap of 2. Raise the cap with --blocks" in before
    assert "add --blocks 4 to --resume" in after
    assert not [text for text in warnings(sprt=(0, 200), opening_moves=4) if "sequential" in text]


def test_the_report_of_an_env_that_cannot_draw_says_so():
    players = dict.fromkeys("ab", RandomAgent)
    marl_arena.tournament(COUNTER, players, blocks=1, replays=1, out="cup")
    assert "draws no pictures" in Path("cup/report.html").read_text()


def gives_up(observation, mask):
    """Raises in its second move, when it moves first."""
    if mask.sum() == 7:
        raise RuntimeError("<b>my own mistake")
    return mask.argmax()


@pytest.fixture(scope="module")
def cup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cup")
    players = {LONG: gives_up, "<i>high": entrants.highest}
    marl_arena.tournament(TICTACTOE, players, blocks=1, seed=0, replays=2, out=folder)
    (game,) = [g for g in table(folder / "games.csv") if g["player_1.fault"]]
    return folder, game


def frames(path):
    with Image.open(path) as gif:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def test_a_replay_stops_at_the_forfeit_and_names_its_cause_and_the_winner(marl, cup):
    folder, game = cup
    said = marl("watch", folder, "--game", game["game"], "--out", "game.gif").out
    assert f"<i>high won; {LONG} forfeited (crashed: " in said and "my own mistake" in said
    assert (game["winner"], len(frames("game.gif"))) == ("<i>high", 3)
    (drawn,) = folder.glob(f"report/game-{game['game']}-*.gif")
    assert drawn.read_bytes() == Path("game.gif").read_bytes()


@pytest.mark.parametrize("width", [360, 1280])
def test_the_report_fits_the_screen_and_leads_to_replays_and_logs(browser, cup, width):
    folder, game = cup
    shutil.copytree(folder, "my copy #2")
    with browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.goto(Path("my copy #2/report.html").absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == width
        row = page.locator(f"#game-{game['game']}")
        expect(row).to_contain_text("<i>high won; Maximiliana …ission_file_ forfeited crashed")
        row.get_by_role("link", name="replay").click()
        expect(page.locator("img")).to_be_visible()
        page.go_back()
        row.get_by_role("link", name="log").click()
        expect(page.locator("body")).to_contain_text("RuntimeError: <b>my own mistake")
