from unittest.mock import Mock
from uuid import uuid4

import pytest

from marl.learners.common import devices
from marl_arena import console
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch import match
from marl_arena.launch.process import AgentProcess


def started(monkeypatch, folder, *agents):
    """Each process's spec and threads, in the order in which they are started."""
    players = [
        (AgentSpec((f"seat_{index}",), names.parse(agent), device=device), "ticket")
        for index, (agent, device) in enumerate(agents)
    ]
    monkeypatch.setattr(match, "AgentProcess", start := Mock())
    for child in match.children(Mock(), players, folder):
        child.start()
    return [(call.args[0], call.kwargs["threads"]) for call in start.call_args_list]


def test_a_player_that_names_its_gpu_starts_before_those_that_choose(monkeypatch, tmp_path):
    order = started(monkeypatch, tmp_path, ("ppo", "auto"), ("dqn", "cuda:0"))
    assert [spec.device for spec, _ in order] == ["cuda:0", "auto"]


def test_random_agents_take_no_threads_from_a_learner(monkeypatch, tmp_path):
    monkeypatch.setattr(match, "cores", lambda: 4)
    agents = [("ppo", "cpu"), ("random", "cpu"), ("random", "cpu")]
    assert started(monkeypatch, tmp_path, *agents)[0][1] == 3


@pytest.mark.parametrize(
    ("device", "told", "left"), [("cuda:0", "cuda:0", "cuda:1"), ("auto", "cpu", "cuda:0")]
)
def test_a_program_is_told_its_device_which_is_kept_for_it(
    monkeypatch, tmp_path, device, told, left
):
    monkeypatch.setattr(devices, "_count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{uuid4()},{uuid4()}")
    spec = AgentSpec(("seat",), names.parse("cmd:printenv MARL_DEVICE"), device=device)
    process = AgentProcess(spec, "", "", tmp_path, threads=1)
    assert process.exited(60)
    assert devices.GPUClaim().take("auto") == left
    process.kill()
    assert devices.GPUClaim().take("auto") == "cuda:0"
    assert (tmp_path / "seat.log").read_text() == f"{told}\n"


def test_what_auto_chose_is_said_once(monkeypatch, capsys):
    status = match.pb.Match(end=match.End(reason=match.End.REASON_FINISHED))
    status.players.add(about={"device": "cpu", "device_reason": "it is small"})
    server = Mock(watch=lambda _: [status] * 2, results=lambda *_: [Mock()])
    monkeypatch.setattr(match, "MatchClient", lambda _: server)
    connection, spec = Mock(retry=lambda _: (status, [])), AgentSpec(("a",), names.parse("ppo"))
    hosted = match.HostedMatch(connection, match.pb.MatchSettings(), [spec], console.Warnings(True))
    assert len(list(hosted.follow())) == 2
    assert capsys.readouterr().err == "ppo in a runs on cpu: it is small\n"
