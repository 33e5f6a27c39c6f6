"""Envs in processes of their own: those that the server starts, and those that connect."""

import json
import queue
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Discrete

import marl_arena
import marl_client
import marl_server
from marl.agent import RandomAgent
from marl.errors import ArenaError, ForbiddenError, InputError
from marl.v1 import simulator_pb2 as pb
from marl.v1 import space_pb2
from marl.v1.simulator_pb2_grpc import SimulatorServiceStub
from marl.wire.spaces import encode_space
from marl.wire.tensors import encode_tensor
from marl_arena.checks.command import run_checks
from marl_client.connection import bearer
from marl_client.services import MatchClient, describe
from tests.e2e.commands import ROOT, Command, alive, wait_until

CLOCK, HUNT = "tests.batched_envs:Clock", f"{ROOT}/examples/batched_env.py:Hunt"


def command(env, *flags):
    return "cmd:" + shlex.join([sys.executable, "-m", "marl_client.simulator", env, *flags])


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def play(server, env, **options):
    """The match's last status. Random agents play it, in this process."""
    with marl_client.connect(server.address) as client:
        client.create_match(env, name="m", training=False, **options)
        try:
            client.play(RandomAgent, match="m")
            return MatchClient(client._connection).get("m")
        finally:
            MatchClient(client._connection).delete("m")


@pytest.fixture
def remote():
    """A server with a remote env, and what connects a `Clock` to it."""
    limits = {"startup_seconds": 3, "step_seconds": 3}
    with marl_server.serve(envs={"sim": "remote"}, limits=limits) as server, ExitStack() as stack:

        def connect(*flags, copies=2):
            before = sum(each.copies for each in server._state.pool.simulators._connected)
            flags += ("--server", server.address, "--ticket", server.tickets["sim"])
            flags += ("--copies", copies)
            process = Command("-m", "marl_client.simulator", CLOCK, *flags, program=sys.executable)
            stack.enter_context(process)
            connected = server._state.pool.simulators._connected
            wait_until(lambda: sum(each.copies for each in list(connected)) > before)
            return process

        server.connect = connect
        yield server


@pytest.mark.parametrize(
    ("env", "flags", "kw"),
    [(HUNT, (), {"size": 5}), ("tests.toy_envs:Turns", ("--copies", "2"), {})],
    ids=["batched", "turn-based, in two simulators"],
)
def test_a_simulator_plays_the_episodes_that_its_env_plays_in_a_worker(env, flags, kw, tmp_path):
    def episodes(name):
        record = tmp_path / "record.jsonl"
        marl_arena.evaluate(
            name, group={"*": "random"}, kw=kw, copies=3, episodes=8, seed=1, record=record
        )
        lines = map(json.loads, record.read_text().splitlines())
        return [(line["episode"], line["actions"], line["returns"]) for line in lines]

    assert episodes(command(env, *flags)) == episodes(env)
    children = filter(alive, psutil.Process().children())
    assert not [child for child in children if "marl_client.simulator" in child.cmdline()]


def test_a_simulators_record_is_drawn(tmp_path):
    record, env = tmp_path / "record.jsonl", command(HUNT)
    played = marl_arena.evaluate(env, group={"*": "random"}, episodes=1, record=record)
    with pytest.raises(InputError, match="--trust"):
        marl_arena.watch(record)
    film = marl_arena.watch(record, trust=True)
    assert sum(film.returns.values()) == pytest.approx(played.total.mean)


def test_a_stored_match_starts_its_simulator_again(tmp_path):
    for is_new in (True, False):
        with (
            marl_server.serve(envs={"sim": command(HUNT)}, data=tmp_path) as server,
            marl_client.connect(server.address) as client,
        ):
            if is_new:
                client.create_match("sim", name="m", steps=10)
            else:
                client.play(RandomAgent, match="m")
                assert MatchClient(client._connection).get("m").steps == 10


def test_a_pipelined_match_starts_a_simulator_for_each_half_and_no_other():
    with marl_server.serve(envs={"sim": command(CLOCK)}) as server:
        assert play(server, "sim", copies=5, episodes=7, pipeline=True).episodes == 7
        assert sorted(each.copies for each in server._state.pool.simulators._connected) == [2, 3]


def test_a_started_simulator_that_dies_voids_its_episodes_and_is_started_again():
    with marl_server.serve(envs={"sim": command(CLOCK)}) as server:
        status = play(server, "sim", kwargs={"fault": "dies", "at": 7}, copies=2, episodes=10)
    assert (status.episodes, status.voided) == (8, 2)
    assert "simulator died" in status.void_reason


@pytest.mark.parametrize(
    ("fault", "reason", "status"),
    [
        ("dies", "simulator died", 3),
        ("hangs", "over the limit step_seconds=3", None),
        ("column", "`rewards` of b has the shape (2, 1), but must have (2,)", 2),
    ],
)
def test_of_several_simulators_one_that_fails_voids_only_its_own(remote, fault, reason, status):
    healthy, faulty = remote.connect(), remote.connect("--kw", f"fault={fault}", "--kw", "at=4")
    match = play(remote, "sim", copies=4, episodes=16)
    assert (match.episodes, match.voided) == (14, 2)
    assert reason in match.void_reason
    if status:
        result = faulty.result()
        assert result.status == status and (status == 3 or reason in result.err)
    assert alive(psutil.Process(healthy.pid))


def test_an_exception_voids_a_simulators_episodes_and_it_goes_on(remote):
    simulator = remote.connect("--kw", "fault=raises", "--kw", "at=7")
    match = play(remote, "sim", copies=2, episodes=10)
    assert (match.episodes, match.voided) == (8, 2)
    assert "ZeroDivisionError: on purpose" in match.void_reason
    assert simulator.poll() is None


def test_a_match_takes_the_copies_that_are_connected_and_says_when_they_are_too_few(remote):
    remote.connect(copies=3)
    played = marl_arena.evaluate("sim", group={"*": "random"}, episodes=5, server=remote.address)
    assert played.total.mean == 6
    assert play(remote, "sim", copies=1, episodes=2).episodes == 2
    with pytest.raises(InputError, match="needs a simulator for 2 more copies than the 3 in use"):
        play(remote, "sim", copies=5)
    with pytest.raises(InputError, match="takes no arguments"):
        play(remote, "sim", kwargs={"fault": "dies"})


def test_a_tournament_waits_for_a_simulator_that_is_busy(remote, tmp_path):
    remote.connect()
    options = {"format": "duel", "blocks": 1, "server": remote.address, "out": tmp_path}
    with marl_client.connect(remote.address) as client, ThreadPoolExecutor() as pool:
        client.create_match("sim", name="holder")
        held = pool.submit(
            marl_arena.tournament, "sim", dict.fromkeys("ab", RandomAgent), **options
        )
        with pytest.raises(InputError, match="in use"):  # So the tournament has waited as long.
            client.create_match("sim", name="another")
        client.delete_match("holder")
        assert (held.result().games, held.result().voided) == (2, 0)


def test_a_started_simulator_closes_its_env(capfd):
    with marl_server.serve(envs={"sim": command(CLOCK)}) as server:
        play(server, "sim", episodes=1)
        assert "closed" not in capfd.readouterr().err
    assert "closed" in capfd.readouterr().err


def test_a_simulators_ticket_opens_nothing_else(remote):
    with marl_client.connect(remote.address, token=remote.tickets["sim"]) as client:
        for call in (
            lambda: describe(client._connection, "sim", {}),
            lambda: client.table("t"),
            lambda: client.play(RandomAgent, match="m"),
        ):
            with pytest.raises(ForbiddenError, match="simulator's ticket"):
                call()


def declaration(copies=1, space=None, names=("a",), actions=(), **more):
    space = space or encode_space(Discrete(2))
    agents = [
        pb.Declaration.Agent(
            name=n, observation_space=space, action_space=space, action_names=actions
        )
        for n in names
    ]
    return pb.SimulateRequest(declaration=pb.Declaration(agents=agents, copies=copies, **more))


def refusal(server, messages, answers=()):
    """What ends the stream of a simulator that sends these, and then an answer to each command."""
    outbox, answers = queue.SimpleQueue(), iter(answers)
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, metadata = SimulatorServiceStub(channel), bearer(server.tickets["sim"])
        for message in messages:
            outbox.put(message)
        with pytest.raises(grpc.RpcError) as ended:
            for _ in stub.Simulate(iter(outbox.get, None), metadata=metadata):
                outbox.put(next(answers))
        outbox.put(None)
    return ended.value.details()


HUGE = space_pb2.Space(box=space_pb2.Box(shape=[2**20, 2**20]))


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([pb.SimulateRequest(time_step=pb.TimeStep())], "must be its `declaration`"),
        ([declaration(copies=0)], "at least one copy"),
        ([declaration(copies=2**31)], "over the limit copies"),
        ([declaration(names=())], "has no agents"),
        ([declaration(names="aa")], "the same name"),
        ([declaration(sides=[{"names": ["b"]}])], "names 'b', which is no agent"),
        ([declaration(space=space_pb2.Space(discrete={"n": 0, "dtype": 5}))], "is not valid"),
        ([declaration(actions=["left"])], "names 1 actions, and a has 2"),
        ([declaration(space=HUGE)], "over the limit message_bytes"),
        ([declaration(), declaration()], "one message for each command"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_declaration_is_refused_with_the_rule(remote, messages, words):
    assert words in refusal(remote, messages)


def shows(*observation, **more):
    agent = pb.TimeStep.Agent(observation=map(encode_tensor, observation), **more)
    return pb.SimulateRequest(time_step=pb.TimeStep(agents=[agent]))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (declaration(), "`reset` must be answered by a `time_step`"),
        (pb.SimulateRequest(time_step=pb.TimeStep()), "has 0 agents, but 1 were declared"),
        (pb.SimulateRequest(time_step={"deferred": True}), "reset of all copies"),
        (shows(), "needs 1 tensors, not 0"),
        (shows(np.zeros(2)), "a's observation has the shape (2,)"),
        (shows(np.zeros(1), mask=encode_tensor(np.ones((1, 2)))), "only if, it is `masked`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_answer_is_refused_with_the_rule_on_both_sides(remote, answer, words):
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(refusal, remote, [declaration()], [answer])
        with pytest.raises(ArenaError) as error:
            play(remote, "sim")
    assert words in str(error.value) and words in ended.result()


def test_the_simulators_of_one_env_must_declare_the_same(remote):
    remote.connect()
    assert "differ in their `agents`" in refusal(remote, [declaration()])


@pytest.mark.parametrize(
    ("env", "kw", "words"),
    [
        ("cmd:no-such-program", {}, "no program 'no-such-program'"),
        ("cmd:false", {}, "exited with 1 before it had declared its agents"),
        ("cmd:sleep 600", {}, "has not connected.*startup_seconds=1"),
        ("cmd:false", {"map_file": "a"}, "names a path"),
    ],
)
def test_a_program_that_is_no_simulator_is_named(env, kw, words, monkeypatch):
    monkeypatch.setenv("MARL_LIMITS", "startup_seconds=1")
    with pytest.raises(InputError, match=words):
        marl_arena.evaluate(env, seat={"*": "random"}, kw=kw)


def test_a_client_cannot_make_a_shared_server_start_a_program(remote, tmp_path):
    with pytest.raises(InputError, match="no env"):
        play(remote, f"cmd:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("env", "kw", "failures"), [(HUNT, {}, []), (CLOCK, {"fault": "nan"}, ["steps"])]
)
def test_check_tests_a_simulator_as_it_tests_an_env(env, kw, failures):
    options = {"only": None, "move_time": 1, "max_steps": 100, "timeout": 20, "trust": False}
    findings = list(run_checks(command(env), None, kw=kw, **options))
    assert [finding.rule for finding in findings if finding.status == "fail"] == failures
    assert {finding.rule for finding in findings} >= {"builds", "seeds", "copies", "rewards"}
