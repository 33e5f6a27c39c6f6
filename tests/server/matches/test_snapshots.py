import asyncio
import json
import threading

import numpy as np
import pytest

from marl.errors import ArenaError, InputError, OutOfOrderError, TakenError
from marl.replay.storage import BufferSnapshot
from marl.v1 import play_pb2 as pb
from marl.wire.tensors import decode_tensor, encode_tensor
from marl_server.matches.snapshots import Snapshot
from marl_server.tables import spool
from tests.server.in_process import lessons, returns


def finish(stage, match, *players):
    """The files that the match ends with. It is then deleted."""
    stage.play_out(*players)
    files = stage.wait(match.snapshot()).to_files()
    stage.clear()
    return {path: content[:] for path, content in files.items()}


def restore(stage, files, steps=0):
    return stage.wait(stage.matches.restore(Snapshot.from_files(files), "m", steps))


@pytest.fixture
def files(stage):
    return finish(stage, stage.create("Counter", steps=4), stage.seat(wants=lessons()))


@pytest.mark.parametrize(
    "wishes", [{}, {"priority_exponent": 0.5}, {"sequence_length": 2, "burn_in": 2}], ids=str
)
def test_restored_match_gives_the_lessons_of_one_that_never_stopped(stage, wishes):
    wants = lessons(rate=0.4, **wishes)
    whole = finish(stage, stage.create("Counter", steps=12), unbroken := stage.seat(wants=wants))
    half = finish(stage, stage.create("Counter", steps=6), before := stage.seat(wants=wants))
    match = restore(stage, half, steps=12)
    resumed = finish(stage, match, after := stage.seat(ticket=before.start.ticket, wants=wants))

    def given(turns):
        return [(turn.step, turn.lessons) for turn in turns if turn.HasField("lessons")]

    assert len(given(unbroken.turns)) == 4
    assert given(before.turns + after.turns) == given(unbroken.turns)
    assert resumed["tables/0.safetensors"] == whole["tables/0.safetensors"]


def test_an_episode_that_is_played_again_does_not_extend_the_sequence_that_it_had(stage):
    wants = lessons(sequence_length=4, batch_size=100)
    files = finish(stage, stage.create("Counter", steps=2), before := stage.seat(wants=wants))
    restore(stage, files, steps=5)
    stage.play_out(after := stage.seat(ticket=before.start.ticket, wants=wants))
    last = [turn.lessons for turn in after.turns if turn.HasField("lessons")][-1]
    lengths = dict(zip(decode_tensor(last.ids), decode_tensor(last.valid).sum(1), strict=True))
    assert lengths == {0: 2, 1: 1, 2: 3, 3: 2, 4: 1}


def test_a_table_of_single_steps_is_not_restored_for_sequences(stage, files):
    (player,) = restore(stage, files, steps=8).reserved
    with pytest.raises(InputError, match="saved table of agent_0 is for single steps"):
        stage.seat(ticket=player.ticket, wants=lessons(sequence_length=2)).receive()


def test_live_snapshot_keeps_state_and_replays_unfinished_episodes(stage):
    match = stage.create("Dice", copies=2, episodes=6)
    player = stage.seat()
    player.state = {"weights.bin": b"abc", "empty": b""}
    for _ in range(5):
        player.take_turn()
    player.receive()
    request = stage.call(asyncio.create_task, match.snapshot())
    player.send(act=player.answer())
    stage.play_out(player)
    snapshot = stage.wait(request)
    assert 0 < snapshot.episodes < 6 and player.kinds.count("save") == 2
    stage.clear()

    again = restore(stage, snapshot.to_files())
    stage.play_out(heir := stage.seat(ticket=player.start.ticket))
    assert dict(heir.start.state) == player.state
    assert heir.column("episode")[:2] == snapshot.unfinished.tolist()
    assert heir.column("move")[:2] == [0, 0]
    assert len(returns(again)) == 6 - snapshot.episodes
    assert returns(again).items() <= returns(match).items()


def test_periodic_snapshots_wait_to_be_collected_and_change_nothing(stage):
    plain = finish(stage, stage.create("Counter", copies=2, steps=20), stage.seat(wants=lessons()))
    match = stage.create("Counter", copies=2, steps=20, snapshot_every=[5, 12])
    playing = stage.call(asyncio.create_task, stage.seat(wants=lessons()).play_out())

    async def collect_late(due):
        while match.ticks.steps < due and not match.end:
            await asyncio.sleep(0)
        return match.status().held_snapshot, (await match.snapshot()).steps

    collected = [stage.wait(collect_late(due)) for due in (10, 12, 16, 21)]
    assert collected == [(6, 6), (10, 10), (12, 12), (16, 16)]
    stage.wait(playing)
    assert finish(stage, match)["tables/0.safetensors"] == plain["tables/0.safetensors"]


def test_a_kept_snapshot_is_held_until_its_own_step_is_released(stage):
    match = stage.create("Counter", steps=6, snapshot_every=[4])
    stage.play_out(stage.seat())
    assert [stage.wait(match.snapshot(keep=True)).steps for _ in range(2)] == [4, 4]
    stage.call(match.release_snapshot, 3)
    assert match.status().held_snapshot == 4
    stage.call(match.release_snapshot, 4)
    assert stage.wait(match.snapshot(keep=True)).steps == 6


def test_other_matches_play_on_while_a_table_is_saved(stage, monkeypatch):
    def slowly(snapshot, file, write=BufferSnapshot.write):
        assert played.wait(60)
        return write(snapshot, file)

    match, played = stage.create("Counter", steps=4), threading.Event()
    stage.play_out(stage.seat(wants=lessons()))
    monkeypatch.setattr(BufferSnapshot, "write", slowly)
    request = stage.call(asyncio.create_task, match.snapshot())
    stage.create("CartPole-v1", name="other", steps=3, workers=0)
    stage.play_out(stage.seat(match="other"))
    played.set()
    assert stage.wait(request).tables


def test_team_gets_back_its_shared_tensors_and_each_members_extras(stage):
    wants = {
        "unit_0": lessons(extras={"x": ()}),
        "unit_1": lessons(extras={"y": ()}),
        "unit_2": None,
    }
    match = stage.create("Squads", steps=3)
    units = [stage.seat(unit, wants=wanted) for unit, wanted in wants.items()]
    units[0].take_turn(shared={"actor": encode_tensor(np.arange(3))})
    match = restore(stage, finish(stage, match, *units), steps=6)
    heirs = [
        stage.seat(ticket=unit.start.ticket, wants=wanted)
        for unit, wanted in zip(units, wants.values(), strict=True)
    ]
    stage.play_out(*heirs)
    assert heirs[1].turns[0].shared == units[1].turns[1].shared != []
    assert match.status().teams[0].rows == 12


@pytest.mark.parametrize(
    "change", [{"capacity": 5}, {"priority_exponent": 1}, {"extras": {"x": ()}}]
)
def test_restored_match_refuses_a_different_table(stage, files, change):
    ticket = restore(stage, files).reserved[0].ticket
    with pytest.raises(InputError, match="table"):
        stage.seat(ticket=ticket, wants=lessons(**change)).receive()
    assert stage.seat(ticket=ticket, wants=lessons()).receive().HasField("turn")


def test_only_a_snapshot_from_before_action_masks_was_read_goes_on_without_it(files):
    assert not Snapshot.from_files(files).settings.env.ignore_action_masks
    match = json.loads(files["match.json"])
    del match["settings"]["env"]["ignore_action_masks"]
    earlier = Snapshot.from_files({**files, "match.json": json.dumps(match).encode()})
    assert Snapshot.from_files(earlier.to_files()).settings.env.ignore_action_masks


def test_tickets_cannot_be_in_two_matches(stage, files):
    restore(stage, files)
    with pytest.raises(TakenError, match="tickets"):
        stage.wait(stage.matches.restore(Snapshot.from_files(files), "twin", 0))


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 99},
        {"unfinished": [0, 1]},
        {"unfinished": [-1]},
        {"players": [{}]},
        {"tick": []},
    ],
)
def test_damaged_snapshot_is_refused(stage, files, damage):
    files["match.json"] = json.dumps(json.loads(files["match.json"]) | damage).encode()
    with pytest.raises(InputError, match="the snapshot"):
        restore(stage, files)


def test_match_has_no_snapshot_before_it_begins_or_after_it_ends_early(stage):
    match = stage.create("Counter")
    with pytest.raises(OutOfOrderError, match="not begun"):
        stage.wait(match.snapshot())
    player = stage.seat()
    request = stage.call(asyncio.create_task, match.snapshot())
    player.send(leave=pb.Leave())
    with pytest.raises(OutOfOrderError, match="agent_0 left"):
        stage.wait(request)


def test_saved_state_cannot_be_named_like_a_path(stage):
    stage.create("Counter", steps=1)
    player = stage.seat()
    player.state = {"../weights": b""}
    with pytest.raises(InputError, match="cannot name saved state"):
        stage.play_out(player)


@pytest.fixture
def no_disk(stage, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 1)
    monkeypatch.setattr(stage.tables, "_spool_folder", tmp_path / "missing")


def test_a_snapshot_that_the_disk_refuses_fails_its_call_and_not_the_match(stage, no_disk):
    match = stage.create("Counter", steps=5)
    player = stage.seat(wants=lessons())
    request = stage.call(asyncio.create_task, match.snapshot())
    stage.play_out(player)
    with pytest.raises(ArenaError, match=r"cannot write a snapshot to .*missing"):
        stage.wait(request)
    assert player.end.reason == pb.End.REASON_FINISHED


def test_a_periodic_snapshot_that_the_disk_refuses_ends_the_match_and_says_why(stage, no_disk):
    stage.create("Counter", steps=5, snapshot_every=[2])
    stage.play_out(player := stage.seat(wants=lessons()))
    assert "cannot write a snapshot" in player.end.detail
