"""What a released version stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import marl_arena
import marl_client
import marl_server
from marl import Setup
from marl.learners import ALGORITHMS
from marl_arena.runs.run import Run
from tests.compatibility.storing import ROWS, RUNS, STORED, actions, standings


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name, autouse=True)
def expected(request, marl, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_every_learners_weights_act_as_they_did_and_its_training_loads(expected, name):
    np.testing.assert_allclose(actions(name), expected["actions"][name], atol=1e-5)
    run = Run.open(Path(name))
    checkpoint, env = run.checkpoint(100), run.env
    files = checkpoint.snapshot()
    for number, agent in enumerate(checkpoint.agents):
        setup = Setup(
            seats={seat: env.seats[seat] for seat in agent.seats},
            state_space=env.state_space if name == "continuous" else None,
            copies=2,
            training=True,
            settings=agent.settings,
        )
        folder = f"players/{number}/"
        state = {
            path.removeprefix(folder): files[path] for path in files if path.startswith(folder)
        }
        learner = ALGORITHMS[agent.agent].build(setup)
        learner.load(state)
        assert learner.save().keys() == state.keys()


def test_a_run_resumes_with_its_metrics_and_tables():
    metrics = Path("discrete/metrics.csv").read_text()
    trained = marl_arena.train(resume="discrete", steps=102, progress=False)
    assert (trained.steps, trained.episodes) == (102, 4)
    assert [team.rows for team in trained.teams] == [64, 0]  # A2C asks for no table.
    assert Path("discrete/metrics.csv").read_text().startswith(metrics)
    assert marl_arena.load("discrete@50", seat="agent_0").act(np.zeros(12)) in range(5)


def test_a_table_has_its_rows_and_priorities():
    with marl_server.serve(data="data") as server, marl_client.connect(server.address) as client:
        batch = client.table("memory").sample(100, seed=0)
    assert set(batch.ids) == {2, 3, 4, 5}
    assert all((batch[name] == column[batch.ids]).all() for name, column in ROWS.items())
    assert batch.probabilities == pytest.approx((batch.ids - 1) / 10)


def test_a_record_plays_again():
    last = json.loads(Path("record.jsonl").read_text().splitlines()[-1])
    assert marl_arena.watch("record.jsonl", episode=1).returns == last["returns"]


def test_a_tournament_has_its_games_and_can_grow(expected):
    assert standings(marl_arena.tournament(resume="cup", progress=False)) == expected["standings"]
    assert marl_arena.tournament(resume="cup", blocks=3, progress=False).games == 6
