import pytest

from marl_arena.runs import metrics
from marl_arena.runs.run import Run
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig


@pytest.fixture(autouse=True)
def _runs(tmp_path):
    """In run a-N, both seats earn N in every episode. The last is the shortest."""
    env = describe(EnvConfig("mpe/simple_spread-v4", {"N": 2}))
    for name, earned, last in [("a-1", 1, 900), ("a-2", 2, 900), ("a-3", 3, 500), ("b", 7, 900)]:
        (run := Run(tmp_path / name, env, None, {})).write_settings()
        steps = range(10, last + 1, 10)
        metrics.append(run.metrics, [(n, s, "return", earned) for n in steps for s in env.seats])
    (tmp_path / "a-notes.txt").touch()


def test_the_interval_is_over_runs_as_far_as_all_go(marl, tmp_path):
    groups = marl("compare", "a=a-*", "b=b", "--out", "x.png", "--json").json()["groups"]
    assert (groups["a"]["runs"], groups["a"]["steps"]) == (["a-1", "a-2", "a-3"], 500)
    assert groups["a"]["final"] == pytest.approx(
        {"mean": 4, "low": -0.968, "high": 8.968}, abs=1e-3
    )
    assert groups["b"]["final"] == {"mean": 14, "low": None, "high": None}
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_one_seat_can_be_compared_and_a_name_given_twice(marl):
    result = marl("compare", "a=a-1", "a=a-3", "--seat", "agent_1")
    assert result.out.splitlines()[1].split()[:4] == ["a", "2", "500", "2.00"]
