"""Cut connections, and processes that are killed or frozen."""

import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

import marl_arena
import marl_client
from marl.agent import RandomAgent
from marl.errors import ArenaError
from marl_arena.checks.client_under_test import Relay
from marl_arena.launch import supervisor
from marl_client import connection
from marl_client.client import open_connection
from marl_client.services import MatchClient
from tests.e2e.commands import BOTS, QUICK, ROOT, SPREAD, Command, alive, listening, wait_until

pytestmark = pytest.mark.usefixtures("marl")


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """A server that gives up on a frozen peer in three seconds, with a match that must not care."""
    log = tmp_path_factory.mktemp("server") / "log"
    brittle = f"brittle={ROOT}/tests/toy_envs.py:Faulty"
    with (
        log.open("w") as file,
        listening("--env", brittle, limits="silence_seconds=3", stderr=file) as server,
        marl_client.connect(server.address) as client,
    ):
        client.create_match("counter", name="bystander", workers=1)
        with client.seat("bystander", "agent_0") as server.bystander:
            server.bystander.reset()
            yield server


def goes_on(server):
    server.bystander.reset()
    return [server.bystander.step(2)[1] for _ in range(3)] == [2, 2, 2]


@pytest.mark.usefixtures("forked")
def test_a_hundred_cuts_change_nothing_in_the_demos_training(marl, address):
    def train(server, out):
        flags = ("--algo", "ddpg", "--steps", 8000, "--checkpoint-every", 2000, *QUICK)
        assert marl("train", *SPREAD, *flags, "--server", server, "--out", out).status == 0
        last = Path(out, "checkpoints/8000")
        files = [*last.glob("players/*/*"), *last.glob("tables/*"), Path(out, "metrics.csv")]
        return {path.relative_to(out): path.read_bytes() for path in files}

    def cut_at(steps):
        matches = MatchClient(open_connection(address, None))
        for count, step in enumerate(steps):
            while not (relay._clients and any(m.steps >= step for m in training(matches))):
                if done.wait(0.005):
                    return count
            relay.cut()
        return len(steps)

    def training(matches):
        return [m for m in matches.all() if m.settings.steps == 8000 and not m.HasField("end")]

    unbroken, done = train(address, "unbroken"), threading.Event()
    with closing(Relay(int(address.split(":")[1]))) as relay, ThreadPoolExecutor() as pool:
        cuts = pool.submit(cut_at, np.sort(np.random.default_rng(0).integers(0, 6000, 100)))
        try:
            assert train(relay.address, "broken") == unbroken
        finally:
            done.set()
    assert cuts.result() == 100
    assert len(unbroken) >= 6


@pytest.mark.usefixtures("forked")
def test_a_checkpoint_whose_download_is_cut_is_still_of_its_own_step(marl, served, monkeypatch):
    def train(out):
        flags = ("--seat", f"*={ROOT}/examples/q_learner.py:QLearner", "--checkpoint-every", 1600)
        assert marl("train", "FrozenLake-v1", *flags, "--steps", 9600, "--out", out).status == 0
        steps = sorted(int(folder.name) for folder in Path(out, "checkpoints").iterdir())
        return steps, Path(out, "metrics.csv").read_bytes()

    def cut_every_other(*arguments, download=MatchClient.snapshot, **keywords):
        yield from download(*arguments, **keywords)
        if next(cuts):
            raise connection.ConnectionLostError("cut just before the end of the stream")

    unbroken, cuts = train("unbroken"), itertools.cycle([True, False])
    monkeypatch.setattr(MatchClient, "snapshot", cut_every_other)
    assert train("broken") == unbroken
    assert unbroken[0] == [1600, 3200, 4800, 6400, 8000, 9600]


@pytest.mark.parametrize("by", ["SIGKILL", "SIGSTOP"])
def test_a_lost_learner_goes_on_from_the_last_snapshot_while_its_teammate_waits(
    marl, impatient, monkeypatch, by
):
    monkeypatch.setattr(supervisor, "_FROZEN_SECONDS", 0.5)
    before = set(psutil.Process().children(recursive=True))
    trained = marl_arena.train(
        "mpe/simple_spread-v4",
        kw={"N": 2},
        seat={"agent_0": f"{BOTS}:Mortal", "agent_1": f"{BOTS}:Tally"},
        set={"by": by, "at": 50, "lives": str(Path("lives").absolute())},
        steps=100,
        copies=2,
        checkpoint_every=40,
        server=impatient.address,
        out="run",
    )
    assert Path("lives").read_text() == f"{trained.learners[0].pid} loaded 40"
    moves = [int(Path(f"run/checkpoints/100/players/{n}/weights").read_text()) for n in "01"]
    assert moves == [40 + 50, 100]  # It lost what it learnt from the snapshot until it died.
    assert set(filter(alive, psutil.Process().children(recursive=True))) <= before | set(
        psutil.Process(impatient.pid).children()
    )
    assert goes_on(impatient)


@pytest.mark.parametrize("by", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_player_that_nobody_restarts_ends_its_match_by_name(impatient, by):
    with marl_client.connect(impatient.address) as client, ThreadPoolExecutor() as pool:
        client.create_match("classic/tictactoe-v3", name=by.name, grace=0.5)
        joining = ("--match", by.name, "--seat", "player_2", "--server", impatient.address)
        with Command("agent", "random", *joining) as lost:
            stayer = pool.submit(client.play, RandomAgent, by.name, "player_1")
            wait_until(lambda: MatchClient(client._connection).get(by.name).steps)
            lost.send_signal(by)
            with pytest.raises(ArenaError, match="player_2 lost its connection"):
                stayer.result()
    assert goes_on(impatient)


def test_a_killed_worker_is_replaced_and_its_episodes_are_counted_void():
    flags = ("--seat", "*=random", "--episodes", 1200, "--copies", 4, "--workers", 1, "--json")
    with (
        listening() as server,
        Command("eval", "counter", *flags, "--server", server.address) as job,
    ):
        matches = MatchClient(open_connection(server.address, None))
        wait_until(lambda: any(match.steps for match in matches.all()))
        (worker,) = (p for p in psutil.Process(server.pid).children() if "python" in p.name())
        worker.kill()
        result = job.result()
    assert (result.json()["episodes"], result.json()["voided"]) == (1196, 4)
    assert result.json()["total"]["mean"] == pytest.approx(3, abs=0.15)
    assert "the match goes on: the env's worker process died (Killed)" in result.err


def test_an_env_that_keeps_raising_fails_the_command_with_its_traceback(marl, impatient):
    result = marl("eval", "brittle", "--seat", "*=random", "--server", impatient.address)
    assert result.status == 1
    assert 'raise RuntimeError("the toy broke")' in result.err
    assert goes_on(impatient)


@pytest.mark.parametrize("by", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_server_is_a_clear_error_and_leaves_no_process(marl, monkeypatch, by):
    sooner = {"grpc.keepalive_time_ms": 5000, "grpc.http2.ping_timeout_ms": 2000}
    monkeypatch.setattr(connection, "_OPTIONS", tuple((dict(connection._OPTIONS) | sooner).items()))
    monkeypatch.setattr(connection.Connection, "patience", 0.5)
    monkeypatch.setattr(connection.Connection, "timeout", 5)
    before = set(psutil.Process().children(recursive=True))

    def strike():
        wait_until(Path("run/checkpoints/30").exists)
        family = set(psutil.Process().children(recursive=True)) - before
        for worker in psutil.Process(server.pid).children():
            if "python" in worker.name():
                worker.suspend()  # Not even so may it stay behind.
        server.send_signal(by)
        return family

    with listening() as server, ThreadPoolExecutor() as pool:
        family = pool.submit(strike)
        flags = ("--copies", 2, "--checkpoint-every", 30, "--server", server.address)
        result = marl("train", "counter", "--seat", f"*={BOTS}:Tally", *flags, "--out", "run")
    assert (result.status, f"lost the server at {server.address}" in result.err) == (1, True)
    wait_until(lambda: not any(map(alive, family.result())))
    assert (
        marl("train", "--resume", "run", "--steps", 1).status == 2
    )  # It is a run, and further on.


def test_sigterm_lets_training_save_and_the_log_tells_it_without_a_secret():
    Path("token").write_text("the-operators-own")
    flags = ("--seat", f"*={BOTS}:Tally", "--steps", 10**9, "--checkpoint-every", 0, "--out", "run")
    with (
        listening("--token-file", "token") as server,
        Command(
            "train", "counter", *flags, "--server", server.address, "--token-file", "token"
        ) as job,
    ):
        metrics = Path("run/metrics.csv")
        wait_until(lambda: metrics.exists() and ",return," in metrics.read_text())
        with (
            pytest.raises(ArenaError),
            marl_client.connect(server.address, token="a-guess") as client,
        ):
            client.table("t")
        stopped, trained = server.stop(signal.SIGTERM), job.result()
    assert (stopped.status, trained.status) == (0, 1)
    assert "the server was stopped" in trained.err
    (checkpoint,) = Path("run/checkpoints").iterdir()
    assert (checkpoint / "players/0/weights").read_text() == checkpoint.name

    events = [json.loads(line)["event"] for line in stopped.err.splitlines()]
    assert events == [
        *("server started", "match created", "player joined", "call refused", "server stopping"),
        *("match ended", "match deleted", "server stopped"),
    ]
    (ticket,) = json.loads((checkpoint / "tickets.json").read_text())["tickets"]
    written = [
        p.read_bytes() for p in Path("run").rglob("*") if p.is_file() and p.stem != "tickets"
    ]
    for text in (stopped.err.encode(), trained.err.encode(), *written):
        assert not any(secret.encode() in text for secret in (ticket, "operators-own", "a-guess"))
