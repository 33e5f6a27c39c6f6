import numpy as np
import pytest

from marl.errors import InputError
from marl.wire.files import to_chunks
from marl_arena.results import Estimate
from marl_arena.runs.checkpoint import write_checkpoint
from marl_arena.runs.files import replacing
from marl_arena.runs.run import Run


def test_runs_that_start_together_get_different_folders():
    assert len({Run.vacant(None, "CartPole-v1") for _ in range(3)}) > 1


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
    estimate = Estimate.of(np.array([1.0, 2.0, 3.0]))
    assert (estimate.low, estimate.high) == pytest.approx((-0.4841, 4.4841), abs=1e-4)
    assert Estimate.of(np.array([5.0])) == Estimate(5.0, None, None)
