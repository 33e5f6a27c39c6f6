"""What the live page costs a match: python -m benchmarks.watching [ENV] [--browser]

One match of random agents plays throughout, as fast as it can. Spells in which a page looks at it
alternate with spells in which none does, and each is compared with the two around it.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from scipy import stats

import marl_server
from benchmarks.speed.work.servers import MARL
from marl.wire.envs import encode_env
from marl_client.connection import Connection
from marl_client.services import MatchClient, match_settings
from tests.server.web.visits import streamed

SET_HIDDEN = """(value) => {
  Object.defineProperty(document, "hidden", { value, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""
Look = Callable[[], AbstractContextManager[object]]


@contextmanager
def reading(url: str) -> Iterator[None]:
    """What the server bears for a page on another machine. It begins with the first picture."""
    leaving, drawn = threading.Event(), threading.Event()

    def read(path: str) -> None:
        with streamed(url, f"{path}?of=match/watched") as items:
            for item in items:
                if "picture" in item:
                    drawn.set()
                if leaving.is_set():
                    return

    readers = [threading.Thread(target=read, args=[path]) for path in ("reports", "frames")]
    for reader in readers:
        reader.start()
    drawn.wait()
    yield
    leaving.set()
    for reader in readers:
        reader.join()


@contextmanager
def chromium(url: str) -> Iterator[Look]:
    """A page that is shown and hidden in turn. Loading it each time would time Chromium's start."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def look() -> Iterator[None]:
        stale = page.inner_text(".screen small")
        page.evaluate(SET_HIDDEN, False)
        page.locator(".screen figcaption").filter(has_not_text=stale).wait_for()
        yield
        page.evaluate(SET_HIDDEN, True)

    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page()
        page.goto(url)
        page.wait_for_selector(".screen img")
        time.sleep(5)  # Chromium goes on starting for a while.
        page.evaluate(SET_HIDDEN, True)
        yield look


def slowdowns(matches: MatchClient, look: Look, spells: int, seconds: float) -> Iterator[float]:
    def speed() -> float:
        time.sleep(0.3)  # For a page that has just come or gone.
        before = matches.get("watched")
        time.sleep(seconds)
        after = matches.get("watched")
        return (after.steps - before.steps) / (after.seconds - before.seconds)

    alone = speed()
    for _ in range(spells):
        with look():
            watched = speed()
        earlier, alone = alone, speed()
        yield 1 - watched / statistics.fmean((earlier, alone))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="mpe/simple_spread-v4")
    parser.add_argument(
        "--browser", action="store_true", help="look with Chromium, on this machine"
    )
    parser.add_argument("--no-fast", action="store_true")
    parser.add_argument("--spells", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2.0)
    flags = parser.parse_args()
    with marl_server.serve(web="127.0.0.1:0") as server, ExitStack() as stack:
        matches, env = MatchClient(Connection(server.address, None)), encode_env(flags.env, {})
        created = matches.create(
            match_settings(name="watched", env=env, copies=16, no_fast=flags.no_fast)
        )
        for seat in created.match.seats:
            where = ["--server", server.address, "--match", "watched", "--seat", seat]
            agent = subprocess.Popen([MARL, "agent", "random", *where], stderr=subprocess.DEVNULL)
            stack.callback(agent.kill)
        while not matches.get("watched").steps:
            assert agent.poll() is None, "an agent has failed"
            time.sleep(0.1)
        url = server.web_url
        look = stack.enter_context(chromium(url)) if flags.browser else partial(reading, url)
        shares = list(slowdowns(matches, look, flags.spells, flags.seconds))
    mean, error = statistics.fmean(shares), stats.sem(shares) * stats.t.ppf(0.975, len(shares) - 1)
    print(json.dumps([round(share, 3) for share in shares]))
    print(f"{flags.env}: slower by {mean:.1%} ± {error:.1%} (95%)")


if __name__ == "__main__":
    main()
