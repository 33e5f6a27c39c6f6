"""No name that an agent or an env chooses damages a match or its snapshot."""

import numpy as np
import pytest
import safetensors.numpy

from marl.agent import Decision
from marl.errors import InputError
from marl.replay.buffer import ReplayBuffer
from marl.v1 import play_pb2 as pb
from marl.wire.tensors import decode_tensors, encode_tensor
from tests.server.in_process import lessons, ones
from tests.server.matches.test_snapshots import finish, restore

NAMES = ["__metadata__", "", "a/b~0", "a,*[", 'é\0\r\n"\\', "x" * 5000]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_any_name_comes_back_from_a_snapshot(stage, name):
    """As a seat, a Dict's key, an info, an extra, a shared tensor, a metric and in `about`."""

    def seat(*seats, ticket=None):
        player = stage.join(*seats, ticket=ticket)
        player.policy = lambda rows: Decision(ones(rows), {name: ones(rows)})
        player.send(ready=pb.Ready(lessons=lessons(extras={name: ()}), about={name: name}))
        return player

    shared = {name: np.array(1.5), "__metadata__0": np.arange(3)}
    match = stage.create("Named", {"seat": name, "key": name}, steps=3, teams=[["*"]])
    giver, taker = seat(name), seat("other")
    giver.state = {"__metadata__": b"1"}
    giver.take_turn(
        shared={key: encode_tensor(tensor) for key, tensor in shared.items()},
        progress=pb.Progress(metrics={name: 1.0}),
    )
    files = finish(stage, match, giver, taker)
    for path in ("tables/0.safetensors", "shared/0.safetensors"):
        assert safetensors.numpy.load(files[path])

    match = restore(stage, files, steps=6)
    assert match.status().players[0].about == {name: name}
    giver, taker = (seat(ticket=player.start.ticket) for player in (giver, taker))
    stage.play_out(giver, taker)
    assert match.end.reason == pb.End.REASON_FINISHED
    np.testing.assert_equal(decode_tensors(taker.turns[0].shared[0].tensors), shared)
    assert dict(giver.start.state) == {"__metadata__": b"1"}
    assert (taker.taught(f"extras/{name}") == 1).all()


def test_any_name_of_a_column_comes_back_from_a_tables_file():
    table = ReplayBuffer(2, 1.0)
    table.add({name: np.arange(2) for name in [*NAMES, "sampler/weights"]})
    assert ReplayBuffer.from_bytes(data := table.to_bytes()).to_bytes() == data
    assert len(safetensors.numpy.load(data)) == len(NAMES) + 3


def test_an_info_whose_name_is_not_unicode_is_spelt_out(stage):
    match = stage.create("Named", {"info": "a\udcff"}, episodes=1, grant_info=True, record=True)
    stage.play_out(stage.seat())
    assert match.end.reason == pb.End.REASON_FINISHED
    assert {info.name for info in match.ticks.results.page(0).episodes[0].infos} == {"a\\udcff"}


@pytest.mark.parametrize("what", ["seat", "key"])
def test_a_seat_or_a_key_whose_name_is_not_unicode_is_refused_and_leaves_no_match(stage, what):
    with pytest.raises(InputError, match=r"\\udcff"):
        stage.create("Named", {what: "a\udcff"})
    assert not list(stage.matches)
