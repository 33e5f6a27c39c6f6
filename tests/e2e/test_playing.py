"""The flow of a person's games, in headless Chromium. test_games.py has the boards."""

import re
import time

import pytest
from playwright.sync_api import expect

from marl_server.server import _loop
from tests.e2e.commands import ROOT, Command, link
from tests.server.web import hosting
from tests.server.web.hosting import LEDUC, TICTACTOE, Resigning, crashing_once_begun, lowest

pytestmark = pytest.mark.usefixtures("forked")

WIN, LOSS, DRAW = (4, 3, 5), (4, 3), (4, 2, 3, 7, 8)
"""Against `lowest` in tic-tac-toe. In the loss it begins, and in the others the person does."""
FOLD = 2
LOWEST = ROOT / "examples/bots/lowest.py"


@pytest.fixture(scope="module")
def server():
    with hosting.serve() as server:
        yield server


@pytest.fixture
def host(server):
    with hosting.hosted(server) as host:
        yield host


def sit(page, host, ticket):
    page.goto(f"{host.server.web_url}#{ticket}")


def move(page, action):
    return page.locator(f'.game button[data-action="{action}"]:not([aria-disabled])')


def play(page, *actions):
    for action in actions:
        move(page, action).click()


def says(page, headline, *words):
    """It does so within sight, on a phone and on a desktop."""
    expect(page.locator("#seat h1")).to_have_text(headline)
    for width, height in ((360, 700), (1200, 800)):
        page.set_viewport_size({"width": width, "height": height})
        for each in words:
            expect(page.locator("#seat").get_by_text(each).first).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def go_on(page):
    page.get_by_role("button", name="Next").click()


def test_a_win_a_draw_and_two_losses_are_told_with_the_tally_and_at_last_the_rank(page, host):
    sit(page, host, host.tournament(TICTACTOE, {"<i>rival</i>": lowest}, blocks=2))
    says(page, "Your move", "Game 1 of 4 · you are O · against <i>rival</i>", "They took the top")
    expect(page.get_by_role("timer")).to_have_text(re.compile("1:[0-5]"))
    for losses in (1, 2):
        play(page, *LOSS)
        says(page, "You lost", f"0 won, 0 drawn, {losses} lost", "Your clock is stopped")
        expect(page.get_by_role("timer")).to_be_empty()
        page.keyboard.press("Enter")
    play(page, *DRAW)
    page.reload()
    says(page, "A draw", "Game 3 of 4 · you are X", "0 won, 1 drawn, 2 lost")
    go_on(page)
    play(page, *WIN)
    last = ("1 won, 1 drawn, 2 lost", "The tournament is over.", "You finished 2nd of 2.")
    says(page, "You won", *last)
    page.reload()
    says(page, "You won", *last)
    standing = host.standing()
    assert (standing.wins, standing.draws, standing.losses, standing.rank) == (1, 1, 2, 2)


def test_running_out_of_time_loses_one_game_and_the_next_waits(page, host):
    sit(page, host, host.tournament(TICTACTOE, {"rival": lowest}, blocks=2, move_time=1.5))
    tally = "0 won, 0 drawn, 1 lost (1 forfeited)"
    says(page, "You lost by forfeit", "You ran out of time.", tally, "waits up to 5 minutes")
    assert not host.tournaments.status().entrants[0].connected
    assert host.standing().games == 1
    go_on(page)
    expect(page.get_by_text("Game 2 of 4")).to_be_visible()


def test_a_rivals_forfeit_ends_the_game_as_a_win_and_so_do_those_never_begun(page, host):
    sit(page, host, host.tournament(TICTACTOE, {"rival": crashing_once_begun}, blocks=2))
    play(page, 4, 3)
    says(page, "You won by forfeit", "rival crashed.", "1 won, 0 drawn, 0 lost")
    expect(page.locator(".game").get_by_text("O", exact=True)).to_have_count(1)  # No stand-in's.
    go_on(page)
    says(page, "Waiting for the others")
    host.tournaments.withdraw("rival", "it is broken")
    unplayed = "rival crashed, and forfeited 3 games unplayed."
    says(page, "The tournament is over", unplayed, "4 won, 0 drawn, 0 lost", "finished 1st of 2")
    assert host.standing().wins == 4


def test_a_partners_forfeit_is_no_result(page, host):
    sit(page, host, host.tournament("Brittle", {"pal": Resigning}, format="coop"))
    play(page, 3, 2)  # First a game with oneself, in both seats.
    says(page, "Your return: 3", "1 played", "you play every seat")
    go_on(page)
    says(page, "Your return: 2")
    go_on(page)
    play(page, 1)
    says(page, "Your partner forfeited", "pal resigned.", "with pal")


def test_a_void_game_and_one_that_is_stopped_do_not_count(page, host):
    sit(page, host, host.tournament("Brittle", {"rival": lowest}))
    play(page, 4)
    says(page, "This game does not count", "It could not be finished.", "Game 1 of 2")
    go_on(page)
    says(page, "Your move", "Game 1 of 2")
    host.tournaments.stop()
    says(page, "This game does not count", "The tournament was stopped.")
    expect(page.locator(".tally")).to_be_empty()
    expect(page.get_by_role("timer")).to_be_empty()


@pytest.mark.parametrize("whose", ["mine", "theirs"])
def test_a_forfeit_after_a_stall_of_the_server_does_not_count(page, host, monkeypatch, whose):
    monkeypatch.setattr("marl_server.tournaments.tournament.LONG_STALL_SECONDS", 0)
    monkeypatch.setattr("marl_server.tournaments.entrant.RECOVERY_SECONDS", 600)
    rival, seconds = (lowest, 1.5) if whose == "mine" else (crashing_once_begun, 60)
    mine = host.tournament(TICTACTOE, {"rival": rival}, move_time=seconds)
    _loop().call_soon_threadsafe(time.sleep, 0.6)
    sit(page, host, mine)
    if whose == "theirs":
        play(page, 4, 3)
    says(page, "This game does not count", "Game 1 of 2")
    expect(page.locator(".tally")).to_be_empty()
    assert host.tournaments.status().games == 0


def test_after_an_opening_that_was_not_seen_no_move_or_stake_is_made_up(page, server):
    for env, moves in (TICTACTOE, 4), (LEDUC, 1):
        with hosting.hosted(server) as host:
            sit(page, host, host.tournament(env, {"rival": lowest}, opening_moves=moves, seed=0))
            expect(
                page.locator(f".game.{'poker' if env == LEDUC else 'tictactoe'}")
            ).to_be_visible()
            assert not page.locator(".news").inner_text()
            assert page.locator(".stakes, .last").count() == 0


def test_a_typed_move_and_its_refusal_are_in_sight_above_a_large_board(page, host):
    sit(page, host, *host.match("classic/go-v6", {"black_0": None, "white_0": lowest}))
    says(page, "Your move")
    page.keyboard.type("z99")
    says(page, "Your move", "z99")
    page.keyboard.press("Enter")
    says(page, "Your move", "“z99” is not a legal move.")
    page.keyboard.type("d4\n")
    says(page, "Your move", "They played A19.")
    expect(page.locator(".problem")).to_be_empty()


def test_a_match_tells_of_a_step_limit_of_a_stand_in_and_of_its_stop(page, host):
    seats = {"player_1": None, "player_2": Resigning}
    sit(page, host, *host.match(TICTACTOE, seats, max_episode_steps=3, episodes=3))
    play(page, 4)
    says(page, "Your move", "Resigning resigned, and a random stand-in plays on for them.")
    page.locator(".game button:not([aria-disabled])").first.click()
    says(page, "A draw", "The game reached its step limit.", "Game 1 of 3", "0 won, 1 drawn")
    host.matches.delete(host.name)
    says(page, "This game does not count", "Game 1: A draw.", "The match was stopped.")


def test_a_double_click_plays_once_a_lost_move_says_so_and_the_focus_stays(page, host):
    seats = {"player_0": None, "player_1": lowest}
    sit(page, host, *host.match("classic/connect_four-v3", seats, episodes=2))
    move(page, 3).first.hover()
    for count in (1, 2):  # The bot has answered between the two clicks.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator(".news")).to_contain_text("They")
    page.route("**/api/answer", lambda route: route.abort(), times=1)
    page.keyboard.press("Enter")
    says(page, "Your move", "Your move was not sent: the server could not be reached.")
    assert host.matches.get(host.name).steps == 2
    for _ in range(3):
        expect(page.locator("button:focus:not([aria-disabled])")).to_have_attribute(
            "data-action", "3"
        )
        page.keyboard.press("Enter")
    says(page, "You won")
    expect(page.locator(".problem")).to_be_empty()
    go_on(page)
    expect(page.locator(".game button:focus")).to_have_attribute("data-action", "3")


def test_one_who_waits_in_poker_sees_no_card_of_the_last_hand(page, browser, host):
    tickets = host.match(LEDUC, {"player_0": None, "player_1": None}, seed=0)
    with browser.new_page() as other:
        for each, ticket in zip((page, other), tickets, strict=True):
            sit(each, host, ticket)
        for game in (1, 2):
            expect(page.get_by_text(f"Game {game}")).to_be_visible()
            first = host.matches.get(host.name).players[0].asked
            opener, waiter = (page, other) if first else (other, page)
            says(waiter, "Waiting for a person", f"Game {game}")
            expect(waiter.locator(".game")).to_have_count(0)
            play(opener, FOLD)
            says(opener, "You lost 0.5 big blinds", "You folded.")
            says(waiter, "You won 0.5 big blinds", "They folded.")
            go_on(waiter)
            go_on(opener)


def test_the_command_prints_a_link_and_the_result_outlasts_it(page):
    seats = ("--seat", "player_1=human", "--seat", f"player_2={LOWEST}")
    with Command("eval", TICTACTOE, *seats, "--episodes", 1, "--json") as evaluation:
        page.goto(link(evaluation))
        play(page, *WIN)
        assert "#" not in page.url
        assert evaluation.result().json()["returns"]["player_1"]["mean"] == 1
    says(page, "You won", "against lowest.py", "The match is over.")


def test_a_person_enters_a_tournament_whose_standings_show_names_as_text(page, browser, tmp_path):
    (token := tmp_path / "token").write_text("the-operators-token")
    entrants = ("me=human", f"<i>bot</i>&amp;={LOWEST}", "--blocks", 1, "--move-time", 0)
    site = ("--web", "127.0.0.1:0", "--token-file", token)
    with Command("tournament", TICTACTOE, *entrants, *site, "--json", cwd=tmp_path) as tournament:
        address = link(tournament)
        assert "#" not in address
        page.goto(link(tournament))
        play(page, *LOSS)
        with browser.new_page() as operator:
            operator.goto(address)
            operator.locator("#secret").fill("a wrong one")
            operator.keyboard.press("Enter")
            expect(operator.get_by_role("alert")).to_contain_text("neither this server's token")
            expect(operator.locator("#overview")).to_be_hidden()
            operator.locator("#secret").fill(token.read_text())
            operator.keyboard.press("Enter")
            rows = operator.locator(".standings tbody tr")
            expect(rows.filter(has_text="<i>bot</i>&amp;")).to_contain_text("1–0–0")
        go_on(page)
        play(page, *WIN)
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
        expect(page.locator("[data-scene]")).to_be_visible()
        assert page.locator("#seat img").count() == 0
        while not page.get_by_text("The match is over").is_visible():
            for key in ("c", "k", "Enter"):
                page.keyboard.press(key)
        assert training.result().json()["evaluation"] is None
    assert "player_0 was a person. Name it again" in marl("eval", "run").err


def test_a_person_is_refused_where_there_could_be_no_buttons(marl):
    result = marl("eval", "Pendulum-v1", "--seat", "agent_0=human")
    assert result.status == 2
    assert "only Discrete actions, and seat agent_0 has Box" in result.err
