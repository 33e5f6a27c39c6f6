"""What the live page says of how things end, and of its link to the server. In Chromium."""

import queue
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import marl_arena
import marl_server
from marl import ArenaError
from marl_arena import console
from marl_server.tournaments.database import StoreError
from tests.e2e.commands import BOTS, ROOT, Command, link

pytestmark = pytest.mark.usefixtures("forked")

TICTACTOE, ANY_PORT = "classic/tictactoe-v3", "127.0.0.1:0"
POLE = ("train", "CartPole-v1", "--out", "pole", "--web", ANY_PORT, "--seat")
LOWEST = ROOT / "examples/bots/lowest.py"
HIDE = 'Object.defineProperty(document, "hidden", { value: true })'
LABELS = """async (ranges) => {
    const { chart } = await import("./chart.js");
    return ranges.map((range) => {
        const lines = [{ name: "", colour: 0, points: [...range.entries()] }];
        const labels = chart({ name: "", lines }, 1).querySelectorAll(".level");
        return [...labels].map((label) => label.textContent);
    });
}"""
STANDINGS = """async (rows) => {
    const { standings } = await import("./standings.js");
    const record = { role: null, wins: 1, draws: 0, losses: 1, forfeits: 0 };
    const fields = ["name", "group", "rank", "rating", "low", "high"];
    const named = (row) => Object.fromEntries(fields.map((field, n) => [field, row[n]]));
    const all = rows.map((row) => ({ ...record, ...named(row) }));
    const shown = standings({ format: "duel", intervals: true, standings: all });
    document.body.append(shown);
    return [...shown.querySelectorAll("h3, tbody tr")].map((line) => line.innerText);
}"""


@pytest.fixture
def tabs(page, browser):
    """Opens an address in a tab that is shown and one that is hidden, once something plays."""

    def open(address):
        hidden = stack.enter_context(browser.new_page())
        hidden.add_init_script(HIDE)
        for tab in (page, hidden):
            tab.goto(address)
            expect(tab).to_have_title(re.compile("(playing|waiting) · (pole|cup) ·"))
        return page, hidden

    with ExitStack() as stack:
        yield open


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs a command's function on a thread, with a page. Returns its future and the address."""

    def run(function, *arguments, **options):
        said = queue.SimpleQueue()
        monkeypatch.setattr(console, "say", said.put)
        future = threads.submit(function, *arguments, **options, web=ANY_PORT, progress=False)
        future.add_done_callback(lambda _: said.put(repr(future.exception())))
        return future, said.get().removeprefix("the live page is at ")

    monkeypatch.chdir(tmp_path)
    threads = ThreadPoolExecutor()
    yield run
    threads.shutdown(wait=False)


def ends_with(tabs, header, state, *words):
    for tab in tabs:
        expect(tab.get_by_role("status")).to_have_text(header)
        assert tab.locator(".title .badge").inner_text() == state
        assert tab.title().startswith(state)
        for text in words:
            assert str(text) in tab.locator(".outcome").inner_text()


def test_a_run_ends_with_its_score_and_when_resumed_with_its_error(tabs, start, tmp_path):
    gate = tmp_path / "gate"
    bot = {"seat": {"agent_0": f"{BOTS}:Gated"}, "set": {"gate": str(gate), "at": 500}}
    small = {"steps": 320, "copies": 1, "eval_episodes": 4, "out": "pole"}
    training, address = start(marl_arena.train, "CartPole-v1", **bot, **small)
    both = tabs(address)
    gate.touch()
    score = console.significant(training.result().evaluation.total.mean)
    ends_with(both, "the server has stopped", "finished", f"agent_0: {score} (", tmp_path / "pole")

    gate.unlink()
    training, address = start(marl_arena.train, resume="pole", steps=10**6, trust=True)
    page, _ = both = tabs(address)
    expect(page.locator(".title")).to_contain_text("resumed at step 320")
    expect(page.locator(".figures > div", has_text="steps a second").locator("dd")).to_have_text(
        "0"
    )
    expect(page.locator("[data-name=return] polyline")).to_have_count(1)  # Nothing has been played.
    gate.touch()
    with pytest.raises(ArenaError):
        training.result()
    ends_with(both, "the server has stopped", "failed", "it is past its step", tmp_path / "pole")
    loss = page.locator("[data-name=loss] polyline").get_attribute("points")
    assert float(loss.split(",")[0]) < 50  # Per cent of the way, so before step 320.


def test_a_run_that_is_interrupted_before_a_checkpoint_says_so(tabs, tmp_path):
    with Command(*POLE, "agent_0=remote", cwd=tmp_path) as training:
        both = tabs(link(training))
        training.stop(signal.SIGINT)
    ends_with(both, "the server has stopped", "interrupted", "Nothing was saved")


def test_a_run_whose_server_is_killed_is_not_said_to_play_on(tabs, browser, tmp_path):
    with browser.new_page() as seat:
        with Command(*POLE, "agent_0=human", cwd=tmp_path) as training:
            both = tabs(address := link(training))
            seat.goto(link(training))
            expect(seat.get_by_role("status")).to_have_text("live")
        words = ("This is how things stood at", tmp_path / "pole")
        ends_with(both, "the server is gone", "unknown", *words)
        with marl_server.serve(web=urlsplit(address).netloc, token="new"):
            expect(seat.locator("#secret")).to_be_visible()


def test_a_tournament_whose_server_is_killed_is_not_said_to_play_on(tabs, tmp_path):
    command = ("tournament", TICTACTOE, "away=remote", f"bot={LOWEST}", "--out", "cup")
    with Command(*command, "--web", ANY_PORT, cwd=tmp_path) as tournament:
        both = tabs(link(tournament))
    ends_with(
        both, "the server is gone", "unknown", "This is how things stood at", tmp_path / "cup"
    )


@pytest.mark.parametrize("fails", [False, True])
def test_a_tournament_ends_with_its_standings_or_its_error(tabs, start, monkeypatch, fails):
    def gated(observation, mask):
        assert gate.wait(120)
        return mask.argmax()

    def no_room(*_):
        raise StoreError("the disk is full")

    gate = Event()
    if fails:
        monkeypatch.setattr("marl_server.tournaments.store.TournamentStore.add", no_room)
    entrants = {"sound": gated, "a-cheat-with-a-rather-long-name": lambda *_: gate.wait(120) + 98}
    rules = {"blocks": 1, "move_time": 0, "out": "cup"}
    tournament, address = start(marl_arena.tournament, TICTACTOE, entrants, **rules)
    page, _ = both = tabs(address)
    expect(page.locator(".standings h3")).to_have_text("Not compared with anyone")
    gate.set()
    assert bool(tournament.exception()) == fails
    state, words = ("failed", "the disk is full") if fails else ("finished", "Ranked first: sound.")
    ends_with(both, "the server has stopped", state, words, Path("cup").absolute())
    if not fails:
        page.set_viewport_size({"width": 320, "height": 700})
        forfeits = page.get_by_text("2 forfeited").bounding_box()
        assert forfeits["x"] + forfeits["width"] < 320


def test_a_frozen_server_an_interrupt_and_a_new_token_are_each_told(tabs, browser, tmp_path):
    command = ("tournament", TICTACTOE, "me=human", f"bot={LOWEST}", "--move-time", 0)
    with ExitStack() as stack:
        flags = ("--web", ANY_PORT, "--out", "cup", "--replays", 0)
        tournament = stack.enter_context(Command(*command, *flags, cwd=tmp_path))
        page, _ = both = tabs(address := link(tournament))
        seat = stack.enter_context(browser.new_page())
        seat.goto(link(tournament))
        headers = [tab.get_by_role("status") for tab in (*both, seat)]
        for number, words in [
            (signal.SIGCONT, "live"),
            (signal.SIGSTOP, "the server does not answer"),
            (signal.SIGCONT, "live"),
        ]:
            tournament.send_signal(number)
            for header in headers:
                expect(header).to_have_text(words)
            state = "playing" if words == "live" else "unknown"
            expect(page.locator(".title .badge")).to_have_text(state)
        tournament.stop(signal.SIGINT)
        ends_with(both, "the server has stopped", "interrupted", "marl tournament --resume cup")

        site = urlsplit(address).netloc
        stack.enter_context(marl_server.serve(web=site, token="new", data=tmp_path / "cup"))
        page.locator("#secret").fill("new")
        expect(page.locator(".outcome")).to_contain_text("It was interrupted")
        page.keyboard.press("Enter")
        expect(page.locator(".standings tbody tr")).to_have_count(2)  # From the data folder.
        expect(page.locator("nav .entry")).to_contain_text("me, bot")


def test_more_windows_load_than_a_browser_has_connections_to_a_host(browser):
    with marl_server.serve(web=ANY_PORT) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.web_url)
        page.evaluate("""async () => {
            const { follow } = await import("./server.js");
            const signal = new AbortController().signal;
            const open = () => new Promise((onItem) => follow("reports", { signal, onItem }));
            await Promise.all(Array.from({ length: 12 }, open));
        }""")
        window = context.new_page()
        window.goto(server.web_url)
        expect(window.get_by_role("status")).to_have_text("live")


def test_axes_have_labels_that_differ_and_standings_rank_only_the_compared(page):
    ranges = [[-0.45, 0.45], [1000.01, 1000.05], [3, 3], [0, 0], [2e-7, 3e-7], [250_100, 250_400]]
    ranges += [[low / 10, low / 10 + size / 7] for low in range(-12, 12) for size in range(1, 70)]
    rows = [
        ["perfect", 0, 1, 300, 120.2, None],
        ["twin", 0, 2, -0.2, -50, 50],
        ["its twin", 0, 2, -0.2, None, None],
        ["apart", 1, 1, -90, None, -10],
        ["new", None, None, None, None, None],
    ]
    with marl_server.serve(web=ANY_PORT) as server:
        page.goto(server.web_url)
        axes, lines = page.evaluate(LABELS, ranges), page.evaluate(STANDINGS, rows)
    assert axes[0] == ["-0.4", "-0.2", "0", "0.2", "0.4"]
    assert all(2 <= len(set(labels)) == len(labels) <= 6 for labels in axes)
    assert [" ".join(line.split()).removesuffix(" 1–0–1") for line in lines] == [
        "1 perfect 300 at least 120",
        "2 twin 0 -50 to 50",
        "2 its twin 0 unbounded",
        "Not compared with those above",
        "1 apart -90 at most -10",
        "Not compared with anyone",
        "– new –",
    ]
