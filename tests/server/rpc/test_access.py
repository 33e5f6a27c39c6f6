"""What each secret opens."""

import numpy as np
import pytest

import marl_client
from marl.errors import ForbiddenError
from marl.v1 import match_pb2, tournament_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_env, encode_groups
from marl_client.services import TournamentClient
from marl_client.stream import PlayStream
from tests.server.in_process import lessons
from tests.server.rpc.calls import METHODS, PLAY, TOKEN, call, create, request_of

REFUSALS = {"UNAUTHENTICATED", "PERMISSION_DENIED"}


def status(channel, path, secret, name=""):
    request = request_of(path)()
    if name and hasattr(request, "name"):
        request.name = name
    return call(channel, path, [request], secret)[0]


def test_token_opens_every_call_and_a_ticket_does_not(channel, matches):
    ticket = create(matches)
    for path in METHODS:
        assert status(channel, path, None) == "UNAUTHENTICATED", path
        assert status(channel, path, "wrong") == "UNAUTHENTICATED", path
        assert status(channel, path, TOKEN) not in {*REFUSALS, "INTERNAL", "UNKNOWN"}, path
        expected = "INVALID_ARGUMENT" if path == PLAY else "PERMISSION_DENIED"
        assert status(channel, path, ticket, name="m") == expected, path
    matches.delete("m")
    assert status(channel, PLAY, ticket) == "UNAUTHENTICATED"


def test_an_entrants_ticket_opens_only_play(channel, connection):
    settings = tournament_pb2.TournamentSettings(
        env=encode_env("Counter", {}), blocks=1, wait_seconds=1e6
    )
    entrants = [tournament_pb2.Entrant(name=name) for name in "ab"]
    ticket = TournamentClient(connection, "t").create(settings, entrants).entrants[0].ticket
    for path in METHODS:
        expected = "INVALID_ARGUMENT" if path == PLAY else "PERMISSION_DENIED"
        assert status(channel, path, ticket, name="t") == expected, path


def test_a_ticket_opens_its_teams_table_and_nothing_of_another_players(
    server, channel, connection, matches
):
    seats = encode_groups([["unit_0"], ["unit_1"], ["unit_2"]])
    env = encode_env("Squads", {})
    settings = match_pb2.MatchSettings(name="m", env=env, players=seats, training=True)
    _, teammate, opponent = tickets = matches.create(settings).tickets
    streams = [PlayStream(connection, ticket) for ticket in tickets]
    for stream in streams:
        stream.send(pb.PlayRequest(join=pb.Join()))
        stream.send(pb.PlayRequest(ready=pb.Ready(lessons=lessons())))
    assert [streams[0].receive().WhichOneof("message") for _ in range(2)] == ["start", "turn"]

    for path in METHODS.keys() - {PLAY}:
        assert status(channel, path, opponent, name="m/unit_0") == "PERMISSION_DENIED", path
        opens = METHODS[path].name in ("GetTable", "Remember", "Sample", "UpdatePriorities")
        assert (status(channel, path, teammate, name="m/unit_0") not in REFUSALS) == opens, path
    theirs = pb.PlayRequest(join=pb.Join(match="m", seats=["unit_0"]))
    assert call(channel, PLAY, [theirs], opponent)[0] == "PERMISSION_DENIED"
    assert all(player.connected for player in matches.get("m").players)

    with marl_client.connect(server.address, token=teammate) as client:
        table = client.table("m/unit_0")
        table.update_priorities(np.array([0]), np.array([1.0]))
        assert len(table) == 0
        with pytest.raises(ForbiddenError):
            client.table("no such table")
