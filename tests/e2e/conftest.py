import pytest

from tests.e2e.commands import listening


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
