import pytest

from tests.server.puppets import Stage


@pytest.fixture(scope="session")
def shared_stage():
    stage = Stage()
    yield stage
    stage.close()


@pytest.fixture
def stage(shared_stage):
    yield shared_stage
    shared_stage.clear()
