import pytest

import marl_client
import marl_server
from tests.server.toys import ENVS


@pytest.fixture(scope="module")
def server():
    with marl_server.serve(envs=ENVS) as server:
        yield server


@pytest.fixture
def client(server):
    """A test's match is named "m"."""
    with marl_client.connect(server.address) as client:
        yield client
        client.delete_match("m")
