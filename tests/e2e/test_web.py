"""The live page, in headless Chromium."""

import re
import signal

from playwright.sync_api import expect

from tests.e2e.commands import ROOT, Command, wait_until

LOWEST = ROOT / "examples/bots/lowest.py"
TICTACTOE = "classic/tictactoe-v3"
SOME_POINTS = re.compile(r"([\d.]+,[\d.]+ ){2}")
DASHES_OF_TWO_EQUAL_LINES_AND_ANOTHER = """async () => {
    const { chart } = await import("./chart.js");
    const lines = [1, 1, 2].map((y, colour) => ({ name: "", colour, points: [[0, y], [9, y]] }));
    const drawn = chart({ name: "", lines }, 9).querySelectorAll("polyline");
    return [...drawn].map((line) => line.getAttribute("stroke-dasharray"));
}"""


def link(command):
    """The next one that it prints."""
    return next(filter(None, (re.search(r'http://[^\s"]+', line) for line in command.stderr)))[0]


def play(page, *moves):
    for move in moves:
        page.get_by_role("button", name=str(move), exact=True).click()


def play_to_the_end(page):
    """Against LOWEST, whoever begins wins: the person needs 4, 3 and 5, and the bot 0, 1 and 2."""
    expect(page.get_by_role("heading")).to_have_text("Your move")
    expect(page.get_by_alt_text("The game")).to_be_visible()
    begins = page.get_by_text("You are player_1").is_visible()
    play(page, *((4, 3, 5) if begins else (4, 3)))
    expect(page.get_by_role("heading")).to_have_text("You won" if begins else "You lost")


def end_of(page, chart):
    """The last step of a chart's curves."""
    label = page.locator(f"[data-name={chart}] [role=img]").get_attribute("aria-label")
    return int(label.split()[-1])


def test_curves_grow_during_training_beside_the_seats_the_table_and_the_picture(page, tmp_path):
    agent = f"agent_0={ROOT}/examples/q_learner.py:QLearner"
    train = ("train", "FrozenLake-v1", "--seat", agent, "--steps", 10**9, "--web", "127.0.0.1:0")
    with Command(*train, cwd=tmp_path) as training:
        page.goto(link(training))
        returns, errors = end_of(page, "return"), end_of(page, "error")
        wait_until(lambda: end_of(page, "return") > returns and end_of(page, "error") > errors)
        expect(page.locator("[data-name=return] polyline")).to_have_attribute("points", SOME_POINTS)
        expect(page.locator(".seats")).to_contain_text("QLearner")
        expect(page.locator("aside")).to_contain_text(re.compile(r"[1-9][\d,]* of [\d,]+ rows"))
        expect(page.locator(".screen img")).to_have_js_property("naturalWidth", 256)
        assert page.evaluate(DASHES_OF_TWO_EQUAL_LINES_AND_ANOTHER) == [None, "7 7", None]
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        training.stop(signal.SIGINT)
    expect(page.get_by_role("status")).to_have_text("the server is gone")


def test_a_person_plays_a_whole_game_against_a_bot_by_buttons_and_keys_through_a_reload(page):
    seats = ("--seat", "player_1=human", "--seat", f"player_2={LOWEST}")
    with Command("eval", TICTACTOE, *seats, "--episodes", 1, "--json") as evaluation:
        page.goto(link(evaluation))
        play(page, 4, 3)
        legal = page.locator(".moves button:enabled")
        expect(legal).to_have_text(["2", "5", "6", "7", "8"])
        assert "#" not in page.url
        page.reload()
        expect(legal).to_have_text(["2", "5", "6", "7", "8"])
        page.keyboard.press("0")  # It is taken, so nothing happens.
        page.keyboard.press("5")
        assert evaluation.result().json()["returns"]["player_1"]["mean"] == 1
    expect(page.get_by_role("heading")).to_have_text("You won")
    expect(page.get_by_alt_text("The game")).to_be_visible()


def test_a_person_enters_a_tournament_whose_standings_show_names_as_text(page, browser, tmp_path):
    (token := tmp_path / "token").write_text("the-operators-token")
    entrants = ("me=human", f"<i>bot</i>&amp;={LOWEST}", "--blocks", 1, "--move-time", 0)
    site = ("--web", "127.0.0.1:0", "--token-file", token)
    with Command("tournament", TICTACTOE, *entrants, *site, "--json", cwd=tmp_path) as tournament:
        address = link(tournament)
        assert "#" not in address
        page.goto(link(tournament))
        play_to_the_end(page)
        with browser.new_page() as operator:
            operator.goto(address)
            operator.locator("#secret").fill("a wrong one")
            operator.keyboard.press("Enter")
            expect(operator.get_by_role("alert")).to_contain_text("neither this server's token")
            expect(operator.locator("#overview")).to_be_hidden()
            operator.locator("#secret").fill(token.read_text())
            operator.keyboard.press("Enter")
            rows = operator.locator(".standings tbody tr")
            expect(rows.filter(has_text="<i>bot</i>&amp;")).to_contain_text(
                re.compile("1–0–0|0–0–1")
            )
        page.keyboard.press("Enter")
        play_to_the_end(page)
        result = tournament.result()
    assert [(s["wins"], s["losses"], s["forfeits"]) for s in result.json()["standings"]] == [
        (1, 1, 0)
    ] * 2
    assert token.read_text() not in result.err
    expect(page.get_by_text("1 won, 0 drawn, 1 lost")).to_be_visible()


def test_a_run_that_trained_with_a_person_asks_for_that_seat_again(page, marl, tmp_path):
    seats = ("--seat", "player_0=human", "--seat", "player_1=random", "--out", tmp_path / "run")
    with Command("train", "classic/leduc_holdem-v4", *seats, "--steps", 3, "--json") as training:
        page.goto(link(training))
        expect(page.get_by_text("In your hand: ")).to_be_visible()
        assert page.locator("#seat img").count() == 0
        while not page.get_by_text("The match is over").is_visible():
            page.keyboard.press("1")
            page.keyboard.press("0")
            page.keyboard.press("Enter")
        assert training.result().json()["evaluation"] is None
    assert "player_0 was a person. Name it again" in marl("eval", "run").err


def test_a_person_is_refused_where_there_could_be_no_buttons(marl):
    result = marl("eval", "Pendulum-v1", "--seat", "agent_0=human")
    assert result.status == 2
    assert "only Discrete actions, and seat agent_0 has Box" in result.err
