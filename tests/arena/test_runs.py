import socket

import numpy as np
import pytest

from marl.errors import InputError
from marl.system import addresses
from marl.system.files import replacing
from marl.v1 import match_pb2 as pb
from marl.wire.parts import to_chunks
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.results import Estimate, estimate_mean
from marl_arena.runs.checkpoint import write_checkpoint
from marl_arena.runs.run import Run
from marl_arena.training import run_writer


def test_runs_that_start_together_get_different_folders():
    assert len({Run.new_path(None, "CartPole-v1") for _ in range(3)}) > 1


def test_a_file_that_was_not_finished_leaves_the_old_one(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_snapshot_cannot_write_outside_its_checkpoint(tmp_path):
    with pytest.raises(InputError, match="not a path within"):
        write_checkpoint(tmp_path, to_chunks({"fine": b"1", "../../outside": b"2"}), [], step=1)
    assert not any(tmp_path.iterdir())


def test_an_interval_is_students_and_one_episode_has_none():
    estimate = estimate_mean(np.array([1.0, 2.0, 3.0]))
    assert (estimate.low, estimate.high) == pytest.approx((-0.4841, 4.4841), abs=1e-4)
    assert estimate_mean(np.array([5.0])) == Estimate(5.0, None, None)


@pytest.mark.parametrize(
    "about",
    [{"agent": "bot.py:act"}, {"agent": "ppo", "settings": '{"network": "nets.py:Net"}'}],
)
def test_a_remote_player_cannot_put_code_in_a_run(about):
    player = pb.Match.Player(about=about)
    saved = run_writer.saved_agent(AgentSpec(("a",), names.parse("remote")), player)
    assert (saved.agent, saved.code) == ("remote", [])


def test_remote_players_are_told_a_name_for_a_server_that_listens_everywhere():
    assert addresses.public("0.0.0.0:7") == f"{socket.gethostname()}:7"
    assert addresses.public("127.0.0.1:7") == "127.0.0.1:7"
