"""`--ray`, on two nodes that cannot see the command's folder. The manual's commands are run."""

import json
import os
import re
import shlex
import signal
import socket
import sys
from unittest.mock import Mock

import pytest

from marl_server.limits import Limits
from marl_server.workers.pool import WorkerPool
from marl_server.workers.ray_worker import RayWorker
from marl_server.workers.runners import InlineRunner, ShardedRunner, start_runner
from tests.docs import pages
from tests.e2e import commands, ray_cluster
from tests.e2e.certificates import self_signed
from tests.e2e.commands import QUICK, ROOT, SPREAD, wait_until

GUESTS = ROOT / "tests/e2e/ray_guests.py"
MANUAL = [block.text for page in pages.PAGES for block in pages.blocks(page) if block.needs_cluster]
WORKER, PLAYER = "ray::_ActorHost", "marl_arena.launch.agent_main"


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster.two_nodes() as cluster:
        yield cluster


@pytest.fixture
def cluster(nodes):
    nodes.order("whole")
    return nodes


def from_manual(cluster, word):
    """The arguments of the command in the manual that has this word."""
    (line,) = (text.replace("\\\n", "") for text in MANUAL if word in text)
    return shlex.split(line.removeprefix("marl ").replace("10.0.0.1:6379", cluster.address))


def test_the_manual_has_no_command_for_a_cluster_but_those_that_are_run_here():
    run = [text for word in ("runs/duo", "serve", "0.25gpu") for text in MANUAL if word in text]
    assert sorted(run) == sorted(MANUAL)


def serve(cluster, *flags, **variables):
    return cluster.start(*from_manual(cluster, "serve"), *flags, **variables)


def until(text, stream):
    """The first line that has the text."""
    lines = []
    for line in stream:
        if text in line:
            return line
        lines.append(line)
    pytest.fail(f"no {text!r} in: {''.join(lines)}")


def log(run, seat):
    path = run / f"logs/{seat}.log"
    return path.read_text() if path.exists() else ""


def placements(run, seat):
    """The node and the share of each process that the seat has had."""
    return re.findall(r"placed on the Ray node \S+ \((\w+)\), with (\S+)", log(run, seat))


def is_bare(cluster):
    left = [p for mark in ("ray::_", PLAYER) for ps in cluster.processes(mark).values() for p in ps]
    return not (left or [*cluster.temporary.glob("marl-*")])


def test_a_seeded_match_gives_the_episodes_that_local_workers_give(cluster, marl, tmp_path):
    match = ("eval", *SPREAD, "--group", "*=random", "--episodes", 12, "--copies", 4, "--seed", 7)
    assert marl(*match, "--record", tmp_path / "local.jsonl").status == 0
    local = (tmp_path / "local.jsonl").read_text()
    assert len(local.splitlines()) == 12

    def recorded(*flags):
        played = cluster.run(
            *match, *flags, "--server", address, "--record", tmp_path / "ray.jsonl"
        )
        assert played.status == 0, played.err
        return (tmp_path / "ray.jsonl").read_text()

    with serve(cluster) as server:
        address = until("listening on", server.stdout).split()[-1]
        assert recorded("--workers", 2) == local
        workers = cluster.processes(WORKER).values()
        assert all(workers)

        # Actors that die while they are idle cost the next match nothing.
        for worker in (worker for some in workers for worker in some):
            worker.kill()
        assert recorded() == local
        server.terminate()
        stopped = server.result()
    assert stopped.status == 0
    assert all(json.loads(line)["level"] == "info" for line in stopped.err.splitlines())
    wait_until(lambda: is_bare(cluster))


def test_a_small_fast_match_goes_to_an_actor_too():
    env = Mock(fast=True, seats=["agent_0"])
    assert isinstance(start_runner(WorkerPool(Limits()), env, copies=4), InlineRunner)
    assert isinstance(
        start_runner(WorkerPool(Limits(), RayWorker.start), env, copies=4), ShardedRunner
    )


def test_an_actor_keeps_the_limits_and_names_a_file_that_its_node_lacks(cluster):
    (cluster.desk / "mine.py").write_text("from tests.toy_envs import Counter")
    script = """if True:
        import sys, marl, marl_client, marl_server
        envs = {"greedy": sys.argv[2], "mine": "mine.py:Counter"}
        limits = {"worker_bytes": "1GiB", "step_seconds": 0.5}
        with marl_server.serve(envs=envs, ray=sys.argv[1], limits=limits) as server:
            client = marl_client.connect(server.address)
            for id, kwargs in ("mine", {}), ("greedy", {"bytes": 2 << 30}), ("greedy", {}):
                try:
                    env = client.make("gymnasium", id, **kwargs)
                    env.reset(seed=0)
                    env.step(0)
                except marl.ArenaError as error:
                    print(repr(error))
    """
    ran = cluster.run("-c", script, cluster.address, f"{GUESTS}:Greedy", program=sys.executable)
    assert ran.status == 0, ran.err
    missing, memory, time = ran.out.splitlines()
    assert re.search(r"on the Ray node .*no file .*mine\.py.*Files do not travel", missing)
    assert "over the limit worker_bytes=1.0GiB" in memory
    assert "over the limit step_seconds=0.5" in time


def test_an_actor_draws_the_pages_picture_and_its_loss_is_named(cluster):
    script = """if True:
        import asyncio, sys, marl
        from marl_server.envs.catalogue import describe
        from marl_server.envs.interface import EnvConfig
        from marl_server.workers import ray_cluster, ray_worker

        async def main():
            worker = await ray_worker.RayWorker.start(1 << 32)
            config = EnvConfig("CartPole-v1")
            worker.send("open_renderer", describe(config), config)
            await worker.receive(120)
            worker.send("render", 0, [{"agent_0": 1}])
            print((await worker.receive(120))[:15])
            worker._actor.kill()
            try:
                while True:
                    worker.send("render", None, [])
                    await worker.receive(120)
            except marl.ArenaError as error:
                print(error)

        ray_cluster.join(sys.argv[1])
        asyncio.run(main())
    """
    ran = cluster.run("-c", script, cluster.address, program=sys.executable)
    assert ran.out.startswith("data:image/jpeg\nthe env's worker is gone"), ran


def test_the_demo_trains_with_its_learners_on_different_nodes(cluster):
    trained = cluster.run(
        *from_manual(cluster, "runs/duo"), *QUICK, "--steps", 800, "--json"
    ).json()
    run = cluster.desk / "runs/duo"
    ((first, share),), ((second, _),) = placements(run, "agent_0"), placements(run, "agent_1")
    assert {first, second} == cluster.processes(PLAYER).keys()
    assert share == "1"  # As `auto` deals two GPUs.
    assert (trained["steps"], trained["voided"]) == (800, 0)
    assert trained["teams"] == [{"seats": ["agent_0", "agent_1"], "rows": 1600}]
    assert [learner["updates"] > 0 for learner in trained["learners"]] == [True, True]
    assert len([*run.glob("checkpoints/*/players/*/weights*")]) == 2
    assert trained["evaluation"]["episodes"] == 100
    wait_until(lambda: is_bare(cluster))


def test_training_survives_the_loss_of_a_node_that_held_a_worker_and_a_player(cluster):
    run = cluster.desk / "lossy"
    match = (*SPREAD, "--seat", f"*={GUESTS}:Reporter", "--copies", 4, "--workers", 2)
    budget = ("--steps", 10**9, "--checkpoint-every", 100, "--eval-every", 0)
    with cluster.start(
        "train", *match, *budget, "--ray", cluster.address, "--out", run
    ) as training:

        def saved():
            return max((int(m.parent.name) for m in run.glob("*/[0-9]*/manifest.json")), default=0)

        wait_until(lambda: saved() or training.poll() is not None)
        assert all(cluster.processes(WORKER).values()), training.result()
        (head, _), (lost, (player,)) = cluster.processes(PLAYER).items()
        doomed = [player, *cluster.processes(WORKER)[lost]]
        cluster.order("lose")
        wait_until(lambda: not any(map(commands.alive, doomed)))  # They play on for up to a second.
        before = saved()
        wait_until(lambda: saved() > before + 300 or training.poll() is not None)
        training.send_signal(signal.SIGINT)
        result = training.result()
    assert result.status == 130, result.err
    assert result.out == ""
    assert "an episode is void, and the match goes on: the env's worker is gone" in result.err
    assert f"({lost}) is gone" in result.err
    assert "saved a checkpoint at step" in result.err
    nodes = {seat: [node for node, _ in placements(run, seat)] for seat in ("agent_0", "agent_1")}
    (moved,) = (seat for seat in nodes if nodes[seat] == [lost, head])
    assert int(re.search(r"going on from turn (\d+)", log(run, moved))[1]) >= 25
    wait_until(lambda: is_bare(cluster))

    total = saved() + 100
    again = ("--resume", run, "--steps", total, "--trust", "--ray", cluster.address, "--json")
    assert cluster.run("train", *again).json()["steps"] == total
    assert [node for node, _ in placements(run, moved)] == [lost, head, head]


def test_a_learner_gets_its_share_a_ticket_and_a_certificate_and_dies_with_the_command(cluster):
    run = cluster.desk / "shares"
    cert, key = self_signed(cluster.desk, host="IP:127.0.0.2")
    (token := cluster.desk / "token").write_text("the-operators-secret")
    site = ("--listen", "127.0.0.2:0", "--tls-cert", cert, "--tls-key", key, "--token-file", token)
    match = ("--seat", f"*={GUESTS}:Reporter", "--steps", 10**9, "--out", run)
    with cluster.start(*from_manual(cluster, "0.25gpu"), *match, *site, MARL_TOKEN="x") as training:
        seats = {"agent_0": "0.25", "agent_1": "0.5"}
        wait_until(lambda: all("}\n" in log(run, s) for s in seats) or training.poll() is not None)
        assert training.poll() is None, training.result()
        for seat, share in seats.items():
            assert [given for _, given in placements(run, seat)] == [share]
            given = json.loads(log(run, seat).splitlines()[1])
            assert (given.pop("device"), given.pop("CUDA_VISIBLE_DEVICES")) == ("cuda:0", "0")
            assert given.keys() == {"MARL_SERVER", "MARL_TICKET", "MARL_TLS_CA"}
            assert given["MARL_TICKET"] != token.read_text()
            assert given["MARL_TLS_CA"].startswith(str(cluster.temporary))
        free = "import ray; ray.init('auto'); print(ray.available_resources()['GPU'])"
        assert cluster.run("-c", free, program=sys.executable).out.split()[-1] == "1.25"
        assert not is_bare(cluster)
        training.kill()
        wait_until(lambda: is_bare(cluster))


def test_what_a_cluster_cannot_run_is_refused_with_the_remedy(cluster):
    (cluster.desk / "agent.py").write_text("from marl.agent import RandomAgent")
    script = """if True:
        import sys, marl, marl_arena
        for flags in {"algo": "dqn", "device": "1gpu"}, {"group": {"*": "agent.py:RandomAgent"}}:
            try:
                marl_arena.train("mpe/simple_spread-v4", ray=sys.argv[1], progress=False, **flags)
            except marl.errors.InputError as error:
                print(repr(error))
    """
    ran = cluster.run("-c", script, cluster.address, program=sys.executable)
    assert ran.status == 0, ran.err
    gpus, file = ran.out.splitlines()
    assert "ask for 3 GPUs in all, and the Ray cluster has 2" in gpus
    assert re.search(r"on the Ray node .*no file .*agent\.py.*Files do not travel", file)


@pytest.fixture
def without_ray(monkeypatch):
    """As if it were not installed, which also keeps it out of this process."""
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "6379"])
def test_an_address_that_names_no_head_is_refused(marl, without_ray, address):
    status, _, err = marl("train", "CartPole-v1", "--algo", "dqn", "--ray", address)
    assert status == 2
    assert "the HOST:PORT of a running cluster's head" in err


@pytest.mark.parametrize(
    ("listens", "error"), [(False, "no Ray cluster answers at"), (True, "pip install '.[ray]'")]
)
def test_a_missing_cluster_or_extra_is_named(marl, without_ray, listens, error):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        status, _, err = marl("train", "CartPole-v1", "--algo", "dqn", "--ray", address)
    assert status == 2
    assert error in err


def test_no_process_imports_ray_unless_it_is_asked_for(tmp_path):
    (tmp_path / "ray.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    match = ("CartPole-v1", "--seat", "*=random", "--steps", 64, "--out", tmp_path / "run")
    assert commands.run("train", *match, env=variables).status == 0
    assert not (tmp_path / "imported").exists()
