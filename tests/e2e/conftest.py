import os
import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.commands import COUNTER, Command, listening

KEEP_TO_ITSELF = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
PATIENCE_MS = 120_000


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """That of a `marl serve` which many tests share. It also hosts the toy `counter`."""
    log = tmp_path_factory.mktemp("server") / "log"  # A pipe that nobody read would fill up.
    with log.open("w") as file, listening(stderr=file) as server:
        yield server.address
        server.terminate()
        assert server.result().status == 0


@pytest.fixture
def served(address, monkeypatch):
    """Makes every command use the shared server."""
    monkeypatch.setenv("MARL_SERVER", address)


@pytest.fixture
def serve(marl, monkeypatch):
    """Starts `marl serve --data`, each time on the port that it had the first time."""
    monkeypatch.setenv("MARL_LIMITS", "save_seconds=0.05")
    addresses = ["127.0.0.1:0"]

    def start(data="d", command=Command):
        flags = ("--listen", addresses[-1], "--data", data, "--env", f"counter={COUNTER}")
        server = stack.enter_context(command("serve", *flags))
        server.address = server.stdout.readline().split()[-1]
        addresses.append(server.address)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=KEEP_TO_ITSELF.split())


@pytest.fixture
def page(browser):
    """It must raise nothing, keep its own policy, and send no secret in a URL."""
    faults, urls = [], []
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not faults
    assert all(re.match(r"http://127\.0\.0\.1:\d+/(?!.*\w{32})|data:", url) for url in urls)
