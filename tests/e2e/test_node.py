"""The TypeScript client, against a real server. `npm test` in clients/node has its own tests."""

import json
import shlex
from statistics import mean

import pytest

import marl_arena
from tests.arena.policies import write_model
from tests.e2e.any_client import AnyClient
from tests.e2e.any_simulator import AnySimulator
from tests.e2e.commands import ROOT, built

pytestmark = pytest.mark.usefixtures("forked")

EXAMPLES = ROOT / "clients/node/dist/examples"


def node(example, *flags):
    return f"cmd:node {built(EXAMPLES / example)} {shlex.join(map(str, flags))}"


def test_the_random_agent_keeps_every_rule(marl):
    result = marl("check", "--agent", node("random-agent.js"))
    assert result.status == 0, result.out + result.err


def test_the_q_learner_learns_in_a_team_with_dqn(marl, tmp_path):
    """A seat is paid for its own lock alone, and random digits open fewer than 5 in 81."""
    table = ("--warmup", 100, "--n-step", 2, "--gamma", 0.9)
    learner = node("q-learner.js", *table, "--weights", tmp_path / "q.json")
    trained = marl(
        *("train", f"{ROOT}/examples/locks.py:Locks", "--steps", 1600, "--out", "run", "--json"),
        *("--seat", f"picker_0={learner}", "--seat", "picker_1=dqn", "--set", "hidden=[16]"),
        *("--set", "warmup=100", "--set", "n_step=2", "--set", "gamma=0.9"),
    ).json()
    assert [team["seats"] for team in trained["teams"]] == [["picker_0", "picker_1"]]
    assert all(member["updates"] > 0 for member in trained["learners"])
    assert trained["evaluation"]["returns"]["picker_0"]["low"] > 0.9


def test_an_exported_model_with_masks_and_a_memory_plays_as_in_python(tmp_path):
    env, model = "classic/connect_four-v3", tmp_path / "policy.onnx"
    write_model(model, env, recurrent="gru", frames=2)
    records = []
    for agent in (model, node("onnx-agent.js", "--model", model)):
        seats = {"player_0": "random", "player_1": agent}
        marl_arena.evaluate(env, seat=seats, episodes=8, copies=3, record=tmp_path / "record")
        lines = (tmp_path / "record").read_text().splitlines()
        records.append([json.loads(line)["actions"] for line in lines])
        (tmp_path / "record").unlink()
    assert records[0] == records[1]


class TestTheClient(AnyClient):
    @pytest.fixture
    def command(self):
        return f"node {built(EXAMPLES / 'random-agent.js')}"

    def test_void_episodes_leave_the_q_learners_values_exact(self, secure, marl, tmp_path):
        """An action pays itself, and the best play after it adds 1.5, 1 or 0, discounted."""
        (address, cert), weights = secure, tmp_path / "q.json"
        table = ("--warmup", 10, "--n-step", 1, "--gamma", 0.5)
        learner = node("q-learner.js", *table, "--lr", 1, "--epsilon", 1, "--weights", weights)
        trained = marl(
            *("train", "flaky", "--seat", f"*={learner}", "--steps", 120, "--copies", 2),
            *("--server", address, "--tls-ca", cert, "--seed", 0, "--out", "run", "--json"),
        ).json()
        values = dict(json.loads(weights.read_text())["values"])
        assert trained["voided"] > 0
        assert [values[f'"{count}"'] for count in "012"] == [[1.5, 2.5, 3.5], [1, 2, 3], [0, 1, 2]]


class TestTheSimulator(AnySimulator):
    @pytest.fixture
    def command(self):
        return f"node {built(EXAMPLES / 'simulator.js')}"

    def test_random_play_has_the_statistics_that_the_rules_imply(self, command):
        """With `stones=4` the heap begins with 2, 3 or 4. The bounds are four standard errors."""
        value, length = {0: -1}, {0: 0}  # By heap, for the player to move.
        for heap in range(1, 5):
            left = range(max(heap - 3, 0), heap)
            value[heap] = -mean(value[rest] for rest in left)
            length[heap] = 1 + mean(length[rest] for rest in left)
        options = {"kw": {"stones": 4}, "episodes": 6400, "copies": 256}
        played = marl_arena.evaluate(f"cmd:{command}", group={"*": "random"}, **options)
        first, second = (played.returns[seat].mean for seat in ("first", "second"))
        assert first == -second == pytest.approx(mean(value[h] for h in (2, 3, 4)), abs=0.05)
        assert played.steps / 6400 == pytest.approx(mean(length[h] for h in (2, 3, 4)), abs=0.04)
