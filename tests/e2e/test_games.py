"""Two people play whole games in Chromium: one at a desk, and one on a phone."""

import re

import chess
import pytest
from playwright.sync_api import expect

import marl_server
from tests.e2e.conftest import PATIENCE_MS
from tests.server.web.hosting import hosted, lowest

pytestmark = pytest.mark.usefixtures("forked")

DESK = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
EACH_WAY = pytest.mark.parametrize("order", [1, -1], ids=["desk first", "phone first"])


class Person:
    def __init__(self, page, has_touch):
        self.page, self.has_touch = page, has_touch
        page.set_default_timeout(PATIENCE_MS)
        self.title, self.news = page.get_by_role("heading", level=1), page.locator(".news")

    def button(self, name):
        """A square by its name, whatever it holds, or any other by its first words."""
        return self.page.get_by_role("button", name=re.compile(rf"^{name}(?!\d)"))

    def press(self, *names):
        for name in names:
            (self.button(name).tap if self.has_touch else self.button(name).click)()

    def type(self, text):
        expect(self.title).to_have_text("Your move")
        self.page.keyboard.type(text)

    def sees_no_number(self):
        """No button has a digit on it, and nothing is beyond the screen's edge."""
        assert not re.search(r"\d", "".join(self.page.locator(".game button").all_inner_texts()))
        assert self.page.locator(".observation").count() == 0
        width = self.page.evaluate("document.documentElement.scrollWidth")
        assert width <= self.page.viewport_size["width"]


@pytest.fixture(scope="module")
def server():
    with marl_server.serve(web="127.0.0.1:0", envs={"named": "tests.toy_envs:Named"}) as server:
        yield server


@pytest.fixture(scope="module")
def people(browser):
    with browser.new_page(**DESK) as desk, browser.new_page(**PHONE) as phone:
        yield Person(desk, has_touch=False), Person(phone, has_touch=True)


@pytest.fixture
def seated(server, people):
    """Makes a match of one game, and opens a link for each of the two. No page may raise."""
    faults = []

    def seat(env, seats, order=1, bots=(), **kwargs):
        agents = dict.fromkeys(seats) | dict.fromkeys(bots, lowest)
        tickets = host.match(env, agents, kwargs, episodes=1, copies=1, seed=5)
        for person, ticket in zip(people[::order], tickets, strict=True):
            person.page.on("pageerror", lambda error: faults.append(error))
            person.page.goto(f"{server.web_url.rstrip('/')}/#{ticket}")
        return people[::order]

    with hosted(server) as host:
        yield seat
        for person in people:
            person.page.goto("about:blank")
    assert not faults


@EACH_WAY
def test_chess_is_played_on_the_board_with_en_passant_underpromotion_and_castling(seated, order):
    white, black = seated("classic/chess-v6", ["player_0", "player_1"], order)
    moves = "e2e4 a7a6 e4e5 d7d5 e5d6 a6a5 d6c7 a5a4 c7b8n a4a3 g1f3 h7h6 f1c4 h6h5 e1g1 h5h4"
    news = {
        "e5d6": "They played pawn e5×d6 en passant.",
        "c7b8n": "They played pawn c7×b8 and made a knight.",
        "e1g1": "They castled kingside.",
    }
    board = chess.Board()
    for move in f"{moves} f3e5 h4h3 c4f7".split():
        mover = white if board.turn else black
        if mover.has_touch or move in news:
            mover.press(move[:2], move[2:4], *["knight"] * len(move[4:]))
        else:
            mover.type(f"{move}\n")
        board.push_uci(move)
        if move in news:
            expect(black.news).to_have_text(news[move])
    assert board.is_checkmate()
    for person, title, corner in (white, "You won", "a8"), (black, "You lost", "h1"):
        expect(person.title).to_have_text(title)
        expect(person.news).to_contain_text("Checkmate.")
        expect(person.page.locator(".board button").first).to_have_accessible_name(
            re.compile(corner)
        )
        expect(person.button("b8")).to_have_accessible_name("b8, white knight")
        person.sees_no_number()


@EACH_WAY
def test_go_is_played_on_the_board_until_both_pass(seated, order):
    black, white = seated("classic/go-v6", ["black_0", "white_0"], order, board_size=5, komi=0.5)
    black.press("A2")
    white.press("A1")
    black.press("B1")
    expect(white.news).to_have_text("They played B1.")
    expect(black.button("A1")).to_have_accessible_name("A1")  # It is captured.
    expect(white.button("A1")).to_be_disabled()
    expect(white.button("A1").locator("i")).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(white.button("A2").locator("i")).to_have_css("background-color", "rgb(27, 32, 40)")
    white.press("Pass")
    expect(black.news).to_have_text("They passed.")
    black.page.reload()
    black.press("Pass")
    for person, title in (black, "You won"), (white, "You lost"):
        expect(person.title).to_have_text(title)
        expect(person.news).to_have_text("Both passed. Black has 25, and white 0.5 with komi.")
        person.sees_no_number()


def test_a_large_go_board_takes_arrow_keys_and_typing_and_a_finger_must_confirm(seated):
    desk, phone = seated("classic/go-v6", ["black_0", "white_0"])
    expect(desk.title).to_have_text("Your move")
    for key in "ArrowUp", "ArrowUp", "ArrowLeft", "Enter":  # The first goes to the centre.
        desk.page.keyboard.press(key)
    expect(phone.news).to_have_text("They played J11.")
    phone.press("T19", "S19", "S19")
    expect(desk.news).to_have_text("They played S19.")
    expect(desk.button("J11")).to_be_focused()
    desk.type("j11\nd4\n")  # The first is taken.
    expect(phone.news).to_have_text("They played D4.")
    phone.sees_no_number()


@EACH_WAY
def test_leduc_tells_each_person_the_others_bets_and_only_their_own_card(seated, order):
    small, big = seated("classic/leduc_holdem-v4", ["player_0", "player_1"], order)
    small.press("Raise")
    expect(big.news).to_have_text("They raised.")
    big.press("Call")
    expect(small.news).to_have_text("They called.")
    small.press("Check")
    expect(big.news).to_have_text("They checked.")
    big.type("r")
    expect(small.page.locator(".stakes")).to_have_text(
        "You have put in 2 big blinds, and they 4 big blinds."
    )
    small.press("Call")
    expect(small.title).to_have_text("You won 4 big blinds")
    expect(small.news).to_have_text("You called. At the showdown, yours was the better hand.")
    expect(big.title).to_have_text("You lost 4 big blinds")
    expect(big.news).to_have_text("They called. At the showdown, theirs was the better hand.")
    for person, cards in (small, ["K", "Q"]), (big, ["K", "J"]):
        expect(person.page.locator(".felt b")).to_have_text(cards)
        person.sees_no_number()


def test_simple_spread_is_steered_by_arrow_keys_and_by_buttons(seated):
    both = desk, phone = seated("mpe/simple_spread-v4", ["agent_0", "agent_1"], N=2, max_cycles=4)

    def place(person):
        own = person.page.locator("circle.you")
        return [float(own.get_attribute(axis)) for axis in ("cx", "cy")]

    (desk_x, desk_y), (phone_x, phone_y) = map(place, both)
    for _ in range(4):
        expect(desk.title).to_have_text("Your move")
        desk.page.keyboard.press("ArrowUp")
        phone.press("left")
    for person in both:
        expect(person.title).to_contain_text("Your return: ")
        expect(person.page.locator("circle")).to_have_count(4)
        person.sees_no_number()
    assert place(desk)[0] == pytest.approx(desk_x, abs=0.02) and place(desk)[1] < desk_y - 0.1
    assert place(phone)[1] == pytest.approx(phone_y, abs=0.02) and place(phone)[0] < phone_x - 0.1


def test_connect_four_takes_clicks_on_its_columns(seated):
    red, black = seated("classic/connect_four-v3", ["player_0", "player_1"])
    for column in "aba":
        red.press("column d")
        black.press(f"column {column}")
    red.type("d")
    expect(black.news).to_have_text("They played column d. Four in a row.")
    expect(black.page.locator(".won")).to_have_count(4)
    black.sees_no_number()


def test_an_envs_own_names_for_its_actions_are_shown_as_text(seated):
    desk, phone = seated("named", "01", bots="23", names=["<b>left</b>", "up"])
    for person in desk, phone:
        expect(person.page.locator(".moves button")).to_have_text(["<b>left</b>b", "up↑"])
    desk.page.keyboard.press("ArrowUp")
    phone.press("up")
    for person in desk, phone:
        expect(person.page.locator(".tally")).to_contain_text("Return 2")
