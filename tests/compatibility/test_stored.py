"""What a released version stored opens, whole, in this one."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import marl_arena
import marl_client
import marl_server
from marl import Setup, View
from marl.agent import RandomAgent
from marl.learners import ALGORITHMS
from marl.replay.adder import TableLayout, TransitionAdder
from marl.replay.buffer import ReplayBuffer
from marl.replay.storage import read_header
from marl_arena import ladder
from marl_arena.ladder.folder import LadderFolder
from marl_arena.runs import provenance
from marl_arena.runs.run import Run
from marl_client.services import MatchClient
from tests.compatibility.storing import (
    ROWS,
    RUNS,
    STORED,
    actions,
    evaluations,
    final_return,
    standings,
    table_sums,
    trajectories,
)
from tests.e2e.commands import wait_until

pytestmark = pytest.mark.usefixtures("forked")

EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in STORED.glob("*/*.json")}
each_release = pytest.mark.parametrize("release", sorted(EXPECTED))
each_later_release = pytest.mark.parametrize("release", sorted(EXPECTED.keys() - {"0.1"}))
each_run = pytest.mark.parametrize(
    ("release", "name"),
    [(key, run) for key in sorted(EXPECTED) for run in EXPECTED[key]["returns"]],
)


@pytest.fixture(autouse=True)
def expected(release, marl, tmp_path):
    shutil.copytree(STORED / release, tmp_path, dirs_exist_ok=True)
    return EXPECTED[release]


def assert_same_tensors(file, stored):
    np.testing.assert_equal(safetensors.numpy.load(file), safetensors.numpy.load(stored))


@each_run
def test_every_learners_weights_act_as_they_did(expected, name):
    if name in RUNS:
        np.testing.assert_allclose(actions(name), expected["actions"][name], atol=1e-5)
    now, then = trajectories(name), expected["trajectories"][name]
    assert now.keys() == then.keys()
    for seat in then:
        np.testing.assert_allclose(now[seat], then[seat], atol=1e-5)


@each_run
def test_a_runs_returns_and_tables_have_their_values(expected, name):
    assert final_return(name) == pytest.approx(expected["returns"][name])
    for path in Path(name).glob("checkpoints/100/tables/*"):
        assert_same_tensors(
            ReplayBuffer.from_bytes(path.read_bytes()).to_bytes(), path.read_bytes()
        )
    if "tables" in expected:
        assert table_sums(name) == [*map(pytest.approx, expected["tables"][name])]


def rows_of(table):
    """Every row that it holds, by its id."""
    columns, ids, *_ = table.sample(50 * len(table), np.random.default_rng(0))
    rows = {id: {name: column[i] for name, column in columns.items()} for i, id in enumerate(ids)}
    assert len(rows) == len(table)
    return rows


@pytest.mark.parametrize("release", ["0.1"])
@pytest.mark.parametrize(
    ("name", "team", "layout"),
    [
        ("network", 0, TableLayout()),
        ("continuous", 2, TableLayout(joint=True)),
        ("images", 0, TableLayout(view=View(size=(20, 20), greyscale=True, frames=2))),
    ],
)
def test_a_table_of_whole_rows_keeps_them_when_it_is_given_pools(name, team, layout):
    stored = Path(name, f"checkpoints/100/tables/{team}.safetensors").read_bytes()
    seat = list(Run.open(Path(name)).env.seats.values())[team]
    table = ReplayBuffer.from_bytes(stored)
    table.pool(TransitionAdder(layout, [seat], 1).packing.pools)
    migrated = table.to_bytes()
    assert read_header(migrated)["version"] == 2
    np.testing.assert_equal(*(rows_of(ReplayBuffer.from_bytes(f)) for f in (migrated, stored)))
    assert name != "images" or len(migrated) < len(stored) / 2


@each_run
def test_every_learner_takes_back_all_the_values_that_it_saved(name):
    run = Run.open(Path(name))
    checkpoint, env = run.checkpoint(100), run.env
    files = checkpoint.snapshot()
    for number, agent in enumerate(checkpoint.agents):
        setup = Setup(
            seats={seat: env.seats[seat] for seat in agent.seats},
            state_space=env.state_space if name in ("continuous", "pipelined", "qmix") else None,
            sides=env.sides,
            copies=2,
            training=True,
            settings=agent.settings,
            pipeline=name == "pipelined",
        )
        folder = f"players/{number}/"
        state = {
            path.removeprefix(folder): files[path] for path in files if path.startswith(folder)
        }
        learner = ALGORITHMS[agent.agent].build(setup)
        learner.load(state)
        saved = learner.save()
        assert saved.keys() == state.keys()
        assert ("pool.safetensors" in state) == (name == "pool")
        for file in state:
            assert_same_tensors(saved[file], state[file])


@each_release
def test_a_run_resumes_with_its_metrics_and_tables():
    metrics = Path("discrete/metrics.csv").read_text()
    stored = Path("discrete/checkpoints/100/tables/0.safetensors").read_bytes()
    trained = marl_arena.train(resume="discrete", steps=102, progress=False)
    saved = Path("discrete/checkpoints/102/tables/0.safetensors").read_bytes()
    then, now = (rows_of(ReplayBuffer.from_bytes(file)) for file in (stored, saved))
    kept = then.keys() & now.keys()
    assert read_header(saved)["version"] == 2 and len(kept) == 62
    np.testing.assert_equal(*([rows[id] for id in kept] for rows in (now, then)))
    assert (trained.steps, trained.episodes, trained.resumed_from) == (102, 4, 100)
    assert [team.rows for team in trained.teams] == [64, 0]  # A2C asks for no table.
    assert Path("discrete/metrics.csv").read_text().startswith(metrics)
    assert marl_arena.load("discrete@50", seat="agent_0").act(np.zeros(12)) in range(5)


@each_release
def test_a_table_has_its_rows_and_priorities():
    with marl_server.serve(data="data") as server, marl_client.connect(server.address) as client:
        batch = client.table("memory").sample(100, seed=0)
    assert set(batch.ids) == {2, 3, 4, 5}
    assert all((batch[name] == column[batch.ids]).all() for name, column in ROWS.items())
    assert batch.probabilities == pytest.approx((batch.ids - 1) / 10)


@each_release
def test_a_record_plays_again():
    last = json.loads(Path("record.jsonl").read_text().splitlines()[-1])
    assert marl_arena.watch("record.jsonl", episode=1).returns == last["returns"]


@each_release
def test_a_tournament_has_its_games_and_can_grow(expected):
    assert standings(marl_arena.tournament(resume="cup", progress=False)) == expected["standings"]
    assert marl_arena.tournament(resume="cup", blocks=3, progress=False).games == 6


@each_later_release
def test_a_run_has_its_evaluations_and_says_what_made_it(expected, release):
    assert evaluations("lstm") == expected["evaluations"]
    assert [*map(len, expected["evaluations"].values())] == [1, 2]
    (made,) = provenance.read(Path("lstm"))
    assert made.versions["marl-arena"].startswith(release) and made.hardware.cores


@each_later_release
def test_an_exported_model_plays_as_its_run_does():
    scores = [
        marl_arena.evaluate("CartPole-v1", seat={"*": agent}, episodes=4, progress=False).total
        for agent in ("lstm.onnx", "lstm")
    ]
    assert scores[0] == scores[1]


@each_later_release
def test_a_servers_matches_are_back(expected):
    with marl_server.serve(data="data") as server, marl_client.connect(server.address) as client:
        matches = MatchClient(client._connection)
        played = matches.get("played")
        assert (played.steps, played.episodes) == (100, expected["episodes"])
        client.play(RandomAgent, match="waiting")
        assert matches.get("waiting").steps == 10 and matches.get("waiting").settings.pipeline


@each_later_release
def test_a_class_has_its_forfeits_and_its_bots_are_the_same(expected):
    resumed = marl_arena.tournament(resume="class", progress=False)
    assert standings(resumed) == expected["class"] and any(s.forfeits for s in resumed.standings)
    assert not [text for text in resumed.warnings if "changed" in text]


@each_later_release
def test_a_ladder_has_its_links_submissions_and_games_and_goes_on(expected):
    assert standings(ladder.standings("ladder", progress=False)) == expected["ladder"]
    folder, sent = LadderFolder("ladder"), Path("ladder/links.csv").read_text()
    assert [upload.accepted for upload in folder.uploads()] == [True, True, False]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with ladder.serve(out="ladder", web=f"127.0.0.1:{port}", blocks=2):
        (ada,) = ladder.invite("ladder").participants
        assert ada.link.partition("#")[2] in sent
        wait_until(lambda: len(folder.tournament().games) == 6)
