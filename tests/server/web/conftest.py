import pytest

import marl_client
import marl_server
from marl.wire.envs import encode_env, encode_groups
from marl_client.connection import Connection
from marl_client.services import MatchClient, match_settings

TOKEN = "the-operators-token"


@pytest.fixture(scope="session")
def server():
    with marl_server.serve(web="127.0.0.1:0", token=TOKEN) as server:
        yield server


@pytest.fixture
def client(server):
    with marl_client.connect(server.address, token=TOKEN) as client:
        yield client


@pytest.fixture
def matches(server):
    connection = Connection(server.address, TOKEN)
    yield (matches := MatchClient(connection))
    for match in matches.all():
        matches.delete(match.settings.name)
    connection.channel.close()


@pytest.fixture
def reserve(matches):
    """Creates the match "m", and returns a ticket for each of these seats."""

    def create(env, *seats, **settings):
        players = encode_groups([seat] for seat in seats)
        settings = match_settings(name="m", env=encode_env(env, {}), players=players, **settings)
        return matches.create(settings).tickets

    return create
