"""A training match on a server with `--data` outlasts that server."""

import json
import signal
import stat
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import marl_client
import marl_server
from marl import InputError
from marl.agent import RandomAgent
from marl_arena.runs import metrics
from marl_arena.runs.run import Run
from marl_client.client import open_connection
from marl_client.services import MatchClient
from marl_server.matches.store import MatchStore
from marl_server.tables.spool import Spool
from tests.e2e.commands import BOTS, ROOT, Command, run, wait_until

HOARDER, STEPS = f"{BOTS}:Hoarder", 400


def gate():
    return "--set", f"gate={Path('gate').absolute()}"


def stored_steps():
    (path,) = Path("d/matches").glob("*.zip")
    return json.loads(zipfile.Path(path, "match.json").read_bytes())["steps"]


def has_played(steps):
    return lambda: any(Path("d/matches").glob("*.zip")) and stored_steps() >= steps


def listed(marl, server):
    return marl("match", "list", "--server", server.address, "--json").json()["matches"]


def create(marl, server):
    flags = ("--name", "m", "--steps", STEPS, "--copies", 2, "--server", server.address)
    marl("match", "create", "counter", *flags, "--json").json()


def agent(server, *flags):
    where = ("--match", "m", "--server", server.address, "--out", "run")
    return Command("agent", HOARDER, *gate(), *where, *flags)


def assert_each_step_is_there_once(table):
    columns = safetensors.numpy.load(table)
    moves = np.column_stack([columns["columns/episode"], columns["columns/move"]])
    assert len(moves) == len(np.unique(moves, axis=0)) == STEPS


def test_after_sigkill_an_agent_rejoins_and_its_table_has_each_step_once(serve, marl):
    create(marl, server := serve())
    with agent(server) as player:
        for steps in (20, 60):
            wait_until(has_played(steps))
            server.stop(signal.SIGKILL)
            server = serve()
        Path("gate").touch()
        assert player.result().status == 0
    assert Run.open(Path("run")).steps()[-1] == STEPS
    steps = [step for step, _, name, _ in metrics.lines_in(Path("run/metrics.csv"))]
    assert steps == sorted(steps)

    server.stop(signal.SIGKILL)
    files = {}
    for chunk in MatchClient(open_connection((server := serve()).address, None)).snapshot("m"):
        files[chunk.path] = files.get(chunk.path, b"") + chunk.data
    assert_each_step_is_there_once(files["tables/0.safetensors"])
    assert int(files["players/0/weights"]) == STEPS
    (path,) = Path("d/matches").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    marl("match", "delete", "m", "--server", server.address)
    server.stop(signal.SIGKILL)
    assert listed(marl, serve()) == []


def test_train_rides_through_sigkill_and_logs_each_episode_once(serve):
    server = serve()
    flags = ("--steps", STEPS, "--copies", 2, "--checkpoint-every", 50, "--eval-episodes", 0)
    seat, where = ("--seat", f"*={HOARDER}"), ("--server", server.address, "--out", "run")
    with Command("train", "counter", *seat, *gate(), *flags, *where, "--json") as training:
        wait_until(has_played(70))
        server.stop(signal.SIGKILL)
        serve()
        Path("gate").touch()
        result = training.result()
    trained = result.json()
    assert (trained["steps"], trained["voided"]) == (STEPS, 2)
    assert "the server has restarted, and goes on from step" in result.err
    returns = [line for line in metrics.lines_in(Path("run/metrics.csv")) if line[2] == "return"]
    assert len(returns) == trained["episodes"]
    assert_each_step_is_there_once(
        Path(f"run/checkpoints/{STEPS}/tables/0.safetensors").read_bytes()
    )
    assert not any(Path("d/matches").glob("*.zip"))


def test_after_sigterm_the_match_is_back_and_a_new_process_takes_its_seats(serve, marl):
    create(marl, server := serve())
    server.stop(signal.SIGKILL)  # Before anyone has joined.
    with agent(server := serve()) as first:
        wait_until(has_played(20))
        assert server.stop(signal.SIGTERM).status == 0
        assert "the server was stopped" in first.result().err
    stopped_at = Run.open(Path("run")).steps()[-1]
    (match,) = listed(marl, server := serve())
    assert (match["steps"], match["free"]) == (stopped_at, ["agent_0"])

    Path("gate").touch()
    second = run(
        "agent", HOARDER, *gate(), "--match", "m", "--server", server.address, "--out", "again"
    )
    assert second.status == 0
    assert int(Path(f"again/checkpoints/{STEPS}/players/0/weights").read_text()) == STEPS


def test_a_vector_of_seats_is_truncated_by_a_restart_and_plays_on(serve):
    server = serve()
    with marl_client.connect(server.address) as client:
        client.create_match("CartPole-v1", name="m", copies=3)
        env = client.seat_vector("m", "agent_0")
        env.reset()
        env.step(np.zeros(3, int))
        server.stop(signal.SIGKILL)
        serve()
        observation, reward, terminated, truncated, _ = env.step(np.ones(3, int))
        assert (truncated.all(), terminated.any(), reward.any()) == (True, False, False)
        assert abs(observation).max() <= 0.05
        assert env.step(np.ones(3, int))[1].tolist() == [1, 1, 1]
        env.close()


def test_a_restart_from_an_old_snapshot_costs_an_agent_none_of_its_weights(
    serve, marl, monkeypatch
):
    monkeypatch.setenv("MARL_LIMITS", "save_seconds=1000")
    create(marl, server := serve())
    with agent(server, "--checkpoint-every", 20) as player:
        for life in (1, 2):  # Neither is saved, and they must not be taken for each other.
            wait_until(lambda: Path("run/checkpoints/40").exists())
            server.stop(signal.SIGKILL)
            server = serve()
            wait_until(Path(f"run/before-restart-{life}/checkpoints/20").exists)
        Path("gate").touch()
        assert "the later checkpoints are kept as the run" in player.result().err
    for folder in ("run/before-restart-1", "run/before-restart-2", "run"):
        last = Run.checkpoint_named_by(folder)
        assert last.step >= 40
        assert int(last.read("players/0/weights")) in (last.step - 2, last.step)


def test_no_flipped_bit_changes_what_is_read_of_a_stored_match(tmp_path):
    with marl_server.serve(data=tmp_path) as server, marl_client.connect(server.address) as client:
        client.create_match("CartPole-v1", name="m", steps=16)
        client.play(RandomAgent, "m")
    (file,) = MatchStore(tmp_path / "matches", 60).files()
    data = file.path.read_bytes()

    def read():
        stored = file.read(lambda: Spool(None))
        return stored.snapshot.to_files(), stored.status, stored.results

    whole, refused = read(), 0
    for at in range(len(data)):
        file.path.write_bytes(data[:at] + bytes([data[at] ^ (1 << at % 2 * 3)]) + data[at + 1 :])
        try:
            assert read() == whole
        except InputError:
            refused += 1
    assert refused > 0.8 * len(data)


def test_a_damaged_match_is_named_and_kept_and_the_rest_come_back(tmp_path, caplog):
    with marl_server.serve(data=tmp_path) as server, marl_client.connect(server.address) as client:
        for name in ("hurt", "whole"):
            client.create_match("CartPole-v1", name=name, steps=16)
            client.play(RandomAgent, name)
    (path,) = tmp_path.glob("matches/hurt.*")
    data = bytearray(path.read_bytes())
    data[data.index(b'"unfinished"')] ^= 1
    path.write_bytes(data)
    with marl_server.serve(data=tmp_path) as server:
        (match,) = MatchClient(open_connection(server.address, None)).all()
        with pytest.raises(InputError, match="Move it away to use the name again"):
            marl_client.connect(server.address).create_match("CartPole-v1", name="hurt")
    assert (match.settings.name, match.steps, match.HasField("end")) == ("whole", 16, True)
    assert f"the match in {path} was not loaded, and is left there: it is damaged" in caplog.text
    assert path.read_bytes() == data


def test_a_short_run_of_injected_faults_breaks_no_promise():
    result = run("-m", "benchmarks.faults", "--faults", 20, program=sys.executable, cwd=ROOT)
    counts = dict(line.rsplit(maxsplit=1) for line in result.out.splitlines())
    assert (result.status, counts["violations"], counts["killed server"]) == (0, "0", "2"), (
        result.err
    )
