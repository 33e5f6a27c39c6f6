"""What a server keeps in `--data` through restarts, SIGKILL, damaged files and a full disk."""

import itertools
import re
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import marl_arena
import marl_client
import marl_server
from marl.errors import ArenaError, NotFoundError, TakenError
from marl.replay import storage
from marl.replay.buffer import ReplayBuffer
from marl.v1.play_pb2 import End
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_arena.runs.run import Run
from marl_client.client import open_connection
from marl_client.services import TournamentClient
from marl_server.tournaments.store import TournamentStore
from tests.e2e import entrants
from tests.e2e.commands import BOTS, COUNTER, Command, wait_until
from tests.e2e.disks import small_disk
from tests.e2e.test_tables import numbered
from tests.e2e.test_tournaments import TICTACTOE, bots, stored, table, unbroken_games


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


def saved(path):
    return ReplayBuffer.from_bytes(path.read_bytes())


def contents(table):
    batch = table.sample(2_000, seed=0)
    return len(table), [a.tolist() for a in (batch.ids, batch.probabilities, *batch.values())]


def test_tables_come_back_whole_and_a_write_retried_across_the_restart_stays_single(tmp_path):
    with marl_server.serve(data=tmp_path) as server:
        client = marl_client.connect(server.address)
        memory = client.create_table("memory", capacity=100, priority_exponent=0.5)
        memory.remember(numbered(0, 130))
        memory.update_priorities(np.arange(130), np.arange(130))
        client.create_table(".empty", capacity=3)
        before = contents(memory)
    with marl_server.serve(server.address, data=tmp_path), client:
        memory._sequence -= 1  # As if the answer had been lost.
        memory.remember(numbered(0, 130))
        assert contents(memory) == before
        memory.remember(numbered(130, 230))
        assert memory.sample(2_000).ids.max() == 229
        assert client.table(".empty").capacity == 3


def test_after_sigkill_a_busy_table_is_as_last_saved_and_its_writer_goes_on(serve, marl):
    def write():
        for start in itertools.count(0, 50):
            if enough:
                return
            memory.remember({"x": np.arange(start, start + 50).repeat(2_000).reshape(50, -1)})

    server, enough, file = serve(), False, Path("d/tables/memory.safetensors")
    with marl_client.connect(server.address) as client, ThreadPoolExecutor() as threads:
        memory = client.create_table("memory", capacity=600)
        writer = threads.submit(write)
        try:
            wait_until(lambda: saved(file).inserted > 3_000)
            refused = marl("serve", "--listen", "127.0.0.1:0", "--data", "d")
            client.create_table("gone", capacity=1).delete()
            client.create_table("new", capacity=7)
            server.kill()
            server.wait()
            last = saved(file)
            Path("d/tables/.memory.safetensors.1.tmp").write_text("half")
        finally:
            enough = True
        serve()
        writer.result()
        assert (refused.status, "another command is writing" in refused.err) == (2, True)
        rows = last.sample(600, np.random.default_rng(0))
        assert (rows.columns["x"] == rows.ids[:, None]).all()
        assert last.inserted - 50 <= memory.sample(600).ids.max() < last.inserted + 50
        assert client.table("new").capacity == 7
        with pytest.raises(NotFoundError):
            client.table("gone")
        assert not Path("d/tables/.memory.safetensors.1.tmp").exists()


def test_files_that_cannot_be_loaded_are_named_and_kept_and_the_rest_load(tmp_path, caplog):
    good, large = ReplayBuffer(5), ReplayBuffer(10_000)
    for each in good, large:
        each.add(numbered(0, 3))
    newer = storage.BufferSnapshot({"version": 3}, {}).to_bytes()
    tables = {
        "cut": (good.to_bytes()[:-1], "damaged"),
        "blank": (b"", "damaged"),
        "newer": (newer, "format 3"),
        "large": (large.to_bytes(), "table_bytes"),
    }
    (tmp_path / "tables").mkdir()
    for name, (data, _) in {**tables, "good": (good.to_bytes(), "")}.items():
        (tmp_path / f"tables/{name}.safetensors").write_bytes(data)
    stores = {"noise": "not a database", "later": "format 9", "other": "not a tournament's"}
    (tmp_path / "noise.sqlite").write_text("noise" * 100)
    for name, script in ("later", "PRAGMA user_version = 9"), ("other", "CREATE TABLE t (x)"):
        with closing(sqlite3.connect(tmp_path / f"{name}.sqlite")) as store:
            store.executescript(script)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    server = marl_server.serve(data=tmp_path, limits={"table_bytes": 1_000})
    with server, marl_client.connect(server.address) as client:
        assert len(client.table("good")) == 3
        for name, (_, why) in tables.items():
            for call in client.table, lambda name: client.create_table(name, 1):
                with pytest.raises(ArenaError, match=f"{name}.safetensors: .*{why}"):
                    call(name)
        for name, why in stores.items():
            hosted = TournamentClient(client._connection, name)
            for call in hosted.status, lambda hosted=hosted: hosted.create(*cup_of_two()):
                with pytest.raises(ArenaError, match=f"{name}.sqlite.*{why}"):
                    call()
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files
        (tmp_path / "tables/cut.safetensors").rename(tmp_path / "aside")
        assert client.create_table("cut", 1).capacity == 1
    assert caplog.text.count("was not loaded") == 7


def test_a_server_that_cannot_listen_leaves_its_folder_free(tmp_path):
    with marl_server.serve() as other, pytest.raises(TakenError, match="cannot listen"):
        marl_server.serve(other.address, data=tmp_path)
    marl_server.serve(data=tmp_path).close()


def cup_of_two(wait=1e6):
    settings = TournamentSettings(env=encode_env(TICTACTOE, {}), blocks=2, wait_seconds=wait)
    return settings, [Entrant(name="a"), Entrant(name="b")]


def test_a_restart_keeps_endings_and_tickets_and_entrants_play_on_without_the_operator(tmp_path):
    def tickets(status):
        return [presence.ticket for presence in status.entrants]

    with marl_server.serve(data=tmp_path) as server:
        connection = open_connection(server.address, None)
        stopped, going = (
            TournamentClient(connection, "stopped"),
            TournamentClient(connection, "going"),
        )
        old, open_tickets = (
            tickets(stopped.create(*cup_of_two())),
            tickets(going.create(*cup_of_two())),
        )
        stopped.stop()
    with closing(TournamentStore(tmp_path / "going.sqlite")) as store:
        settings = store.load().settings
        settings.wait_seconds = 0
        store.enter(settings, [], {})

    with marl_server.serve(server.address, data=tmp_path), ThreadPoolExecutor() as threads:
        with marl_client.connect(server.address) as client:
            list(threads.map(lambda t: client.play(entrants.lowest, ticket=t), open_tickets))
        assert [len(game.forfeits) for game in going.games()] == [0] * 4
        assert stopped.status().end.detail == "the operator stopped the tournament"
        resumed = stopped.resume([])
        assert (tickets(resumed), resumed.HasField("end")) == (old, False)
    with marl_server.serve(server.address, data=tmp_path), connection.channel:
        assert (going.status().end.reason, len(list(going.games()))) == (End.REASON_FINISHED, 4)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return unbroken_games(tmp_path_factory.mktemp("unbroken"), "lowest")


CUP = ("--blocks", 30, "--opening-moves", 2, "--seed", 5, "--move-time", 100, "--replays", 0)


def test_a_tournament_rides_through_sigkill_and_sigterm_of_its_server(serve, unbroken):
    server, players = serve(), (*bots("lowest"), "highest=remote")
    words = ("tournament", TICTACTOE, *players, *CUP, "--out", "cup", "--server", server.address)
    with Command(*words) as cup, ThreadPoolExecutor() as threads:
        wait_until(Path("cup/tickets.csv").exists)
        (store,), (invitation,) = Path("d").glob("*.sqlite"), table("cup/tickets.csv")
        moves, kept = itertools.count(1), []

        def highest(observation, mask):
            nonlocal server
            if number := {30: signal.SIGKILL, 80: signal.SIGTERM}.get(next(moves)):
                kept.append(len(list(TournamentClient(client._connection, store.stem).games())))
                server.stop(number)
                assert len(stored(store)) >= kept[-1] > 0
                server = serve()
            return entrants.highest(observation, mask)

        with marl_client.connect(server.address) as client:
            threads.submit(client.play, highest, ticket=invitation["ticket"]).result()
        result = cup.result()
    assert (result.status, len(kept)) == (0, 2), result.err
    assert stored(store) == unbroken
    assert len(table("cup/games.csv")) == len(unbroken)


def test_a_full_disk_is_an_error_and_leaves_the_saved_table(serve, disk):
    server, file = serve(disk.path, disk.command), disk.outside / "tables/memory.safetensors"
    with marl_client.connect(server.address) as client:
        memory = client.create_table("memory", capacity=100)
        disk.fill()
        with pytest.raises(ArenaError, match=r"other\.safetensors: No space left"):
            client.create_table("other", capacity=1)
        memory.remember(numbered(0, 10))
        assert any("table 'memory' are not saved" in line for line in server.stderr)
        assert (len(memory), len(saved(file))) == (10, 0)
        disk.make_room()
        wait_until(lambda: len(saved(file)) == 10)
        disk.fill()
        memory.remember(numbered(10, 20))
    server.terminate()
    result = server.result()
    assert result.status == 1
    assert result.err.splitlines()[-1].startswith("error: the changes to table 'memory' are not")
    assert (len(saved(file)), list(file.parent.iterdir())) == (10, [file])


def test_a_full_disk_fails_a_tournament_which_can_then_be_resumed(disk, unbroken, tmp_path):
    disk.fill()
    with (disk.outside / "filler").open("r+b") as filler:
        filler.truncate(filler.seek(-180_000, 2))
    cup = disk.path / "cup"
    with disk.command("tournament", TICTACTOE, *bots("lowest", "highest"), *CUP, "--out", cup) as c:
        result = c.result()
    assert result.status == 1
    assert f"{cup}/tournament.sqlite: the disk is full" in result.err
    assert f"--resume {cup}" in result.err
    shutil.copytree(disk.outside / "cup", moved := tmp_path / "cup")
    before = stored(moved / "tournament.sqlite")
    assert before and before.items() < unbroken.items()
    marl_arena.tournament(resume=moved)
    assert stored(moved / "tournament.sqlite") == unbroken


def test_a_full_disk_stops_training_and_leaves_a_checkpoint_to_resume(disk, marl):
    options = ("--seat", f"*={BOTS}:Tally", "--copies", 1, "--checkpoint-every", 20)
    with disk.command("train", COUNTER, *options, "--steps", 10**9, "--out", disk.path) as train:
        wait_until(lambda: any(disk.outside.glob("checkpoints/[0-9]*/manifest.json")))
        wait_until(lambda: disk.fill() or train.poll() is not None)
        result = train.result()
    assert (result.status, "Traceback" in result.err) == (1, False)
    assert re.search(f"error: cannot write {disk.path}/.*: No space left on device", result.err)
    disk.make_room()
    shutil.copytree(disk.outside, "run")
    last = Run.checkpoint_named_by("run").step
    resumed = marl("train", "--resume", "run", "--steps", last + 20, "--trust", "--json")
    assert resumed.json()["steps"] == last + 20
    assert f"going on from step {last:,}" in resumed.err
