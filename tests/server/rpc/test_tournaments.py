"""A ladder through its client, on a real socket."""

from contextlib import closing

from marl.v1 import play_pb2
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_client.services import TournamentClient
from marl_client.stream import PlayStream
from tests.e2e.commands import wait_until
from tests.server.rpc.calls import PLAY, call


def test_a_ladder_takes_entrants_and_the_operators_cause_for_a_forfeit(connection):
    ladder = TournamentClient(connection, "ladder")
    ladder.create(
        TournamentSettings(env=encode_env("classic/rps-v2", {}), blocks=1, ladder=True), []
    )
    entries = [Entrant(name=name, supervised=True, sha256=name * 64) for name in "abc"]
    a, b, c = ladder.update_ladder(entries, retire=["c"]).entrants
    assert [(p.needed, p.entrant.retired) for p in (a, b, c)] == [(1, 0), (1, 0), (0, 1)]
    assert [p.entrant for p in ladder.preview([], remove=["c"])] == entries[:2]

    ladder.status(reports_exits=True)
    with closing(PlayStream(connection, a.ticket)) as staying:
        with closing(PlayStream(connection, b.ticket)) as dying:
            for stream in (staying, dying):
                stream.send(play_pb2.PlayRequest(join=play_pb2.Join()))
            assert dying.receive().HasField("start")
        staying.send(play_pb2.PlayRequest(ready=play_pb2.Ready()))
        wait_until(lambda: not ladder.status().entrants[1].connected)
        ladder.report_exit("b", "it ran out of memory")
        wait_until(lambda: ladder.status().games)
    game = next(ladder.games())
    assert [(f.fault, f.detail) for f in game.forfeits.values()] == [
        ("crashed", "it ran out of memory")
    ]
    ladder.stop()


def test_an_entrant_that_plays_many_copies_may_send_as_much_for_each(connection, channel):
    cup = TournamentClient(connection, "wide")
    settings = TournamentSettings(env=encode_env("classic/rps-v2", {}), blocks=2, copies=2)
    ticket = cup.create(settings, [Entrant(name="a"), Entrant(name="b")]).entrants[0].ticket
    part = play_pb2.PlayRequest(part={"data": bytes(1 << 20)})
    assert "entrant_bytes" not in call(channel, PLAY, [part] * 5, ticket)[1]
    assert "over the limit entrant_bytes" in call(channel, PLAY, [part] * 9, ticket)[1]
    cup.stop()


def test_an_entrant_cannot_fill_the_servers_memory_or_keep_it_busy(connection, channel):
    ladder = TournamentClient(connection, "flooded")
    settings = TournamentSettings(env=encode_env("classic/rps-v2", {}), blocks=1, ladder=True)
    ladder.create(settings, [Entrant(name="a")])
    ticket = ladder.status().entrants[0].ticket
    parts = [play_pb2.PlayRequest(part={"data": bytes(1 << 20)})] * 5
    assert "over the limit entrant_bytes" in call(channel, PLAY, parts, ticket)[1]
    unasked = [play_pb2.PlayRequest(join={}), *[play_pb2.PlayRequest(ready={})] * 20]
    assert "asked for nothing" in call(channel, PLAY, unasked, ticket)[1]
    assert call(channel, "/marl.v1.ReplayService/Remember", [], ticket)[0] == "PERMISSION_DENIED"
    ladder.stop()
