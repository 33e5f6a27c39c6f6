import pytest

from tests.server.in_process import InProcessServer


@pytest.fixture(scope="session")
def shared_stage():
    stage = InProcessServer()
    yield stage
    stage.close()


@pytest.fixture
def stage(shared_stage):
    yield shared_stage
    shared_stage.clear()
