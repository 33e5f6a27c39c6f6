from contextlib import ExitStack

import pytest

from tests.e2e.commands import COUNTER, Command, listening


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
