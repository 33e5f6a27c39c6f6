import pytest

from tests.e2e.commands import COUNTER, Command


@pytest.fixture(scope="session")
def address():
    """That of a `marl serve` which many tests share. It also hosts the toy `counter`."""
    with Command("serve", "--listen", "127.0.0.1:0", "--env", f"counter={COUNTER}") as server:
        line = server.stdout.readline()
        assert line.startswith("listening on 127.0.0.1:")
        yield line.split()[-1]
        server.terminate()
        assert server.result().status == 0


@pytest.fixture
def served(address, monkeypatch):
    """Makes every command use the shared server."""
    monkeypatch.setenv("MARL_SERVER", address)
