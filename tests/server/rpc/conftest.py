import grpc
import pytest

import marl_server
from marl_client.connection import Connection
from marl_client.services import MatchClient
from tests.server.rpc.calls import TOKEN
from tests.server.toys import ENVS


@pytest.fixture(scope="module")
def limits():
    return {}


@pytest.fixture(scope="module")
def server(limits):
    with marl_server.serve(envs=ENVS, token=TOKEN, limits=limits) as server:
        yield server


@pytest.fixture(scope="module")
def channel(server):
    """With no credential, and gRPC's default limits."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture
def connection(server):
    connection = Connection(server.address, TOKEN)
    yield connection
    connection.channel.close()


@pytest.fixture
def matches(connection):
    yield (matches := MatchClient(connection))
    for match in matches.all():
        matches.delete(match.settings.name)
