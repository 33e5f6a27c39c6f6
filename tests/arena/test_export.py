"""An exported model, in onnxruntime, acts as `load` does."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import marl_arena
from marl import InputError, Seat, Setup, View, spaces
from marl.learners import ALGORITHMS
from marl.learners.common.traced import LeafView
from marl.replay.preprocessing import ImagePreprocessor
from marl_arena import cli
from marl_arena.agents import names
from marl_arena.agents.builder import AgentBuilder
from marl_arena.runs.run import Run
from tests.arena.policies import Session, masks, observations, trained_run, write_run
from tests.compatibility.storing import STORED
from tests.e2e.commands import ROOT
from tests.marl.learners.conftest import one_thread  # noqa: F401
from tests.marl.learners.toys import rows_of

VECTOR = Box(np.float32([-50, 0, 100, -1]), np.float32([10, 0.01, 900, 1]))
BOUNDED = Box(np.float32([[0, -3], [5, -1]]), np.float32([[1, 2], [50, -0.5]]))
CHOOSING = Seat("a", 0, VECTOR, Discrete(5, start=-2), masked=True)
STEERING = Seat("a", 0, VECTOR, BOUNDED)
PARTS = MultiDiscrete([[2, 4], [3, 1]], np.int16, start=[[1, -2], [0, 7]])
NESTED = Dict(
    {
        "a/b": Tuple([Discrete(3, start=4), PARTS, MultiBinary([2, 2])]),
        "action_mask": MultiBinary(5),
        "board": Box(-1, 1, (2, 3), np.int8),
        "bytes": Box(0, 9, (3,), np.uint8),
        "depth": Box(0, 60_000, (2,), np.uint16),
        "flags": Box(0, 1, (2,), bool),
        "half": Box(-4, 4, (), np.float16),
        "time": Box(1e9, 1e9 + 10, (1,), np.float64),
    }
)


def image(*shape):
    return Box(0, 255, shape, np.uint8)


def assert_acts_as_load(run, out, seat=None, rows=100, moves=10):
    """On 1,000 observations, in episodes of unequal lengths."""
    result = marl_arena.export(run, seat, out=out, trust=True)
    onnx.checker.check_model(out, full_check=True)
    seat, rng = Run.open(run).env.seats[result.seat], np.random.default_rng(1)
    policy, session = marl_arena.load(run, seat.name, trust=True), Session(out, seat)
    expected, taken = [], []
    for _ in range(moves):
        seen, legal = observations(seat.observation_space, rows, rng), masks(seat, rows, rng)
        expected.append(policy.act_batch(seen, legal))
        taken.append(session.act(seen, legal))
        policy.reset(ended := rng.random(rows) < 0.2)
        if session.state is not None:
            session.state[ended] = 0
    expected, taken = np.concatenate(expected), np.concatenate(taken)
    assert (taken.dtype, taken.shape) == (seat.action_space.dtype, expected.shape)
    assert all(action in seat.action_space for action in spaces.unstack(seat.action_space, taken))
    if taken.dtype.kind == "f":
        np.testing.assert_allclose(taken, expected, rtol=1e-4, atol=1e-4)
    else:
        np.testing.assert_array_equal(taken, expected)
    return expected


def assert_varied_and_same(folder, algorithm, seat, **settings):
    run = trained_run(folder / "run", algorithm, seat, **settings)
    taken = assert_acts_as_load(run, folder / "policy.onnx")
    assert np.unique(taken, axis=0, return_counts=True)[1].max() < 900


def takes(algorithm, seat):
    try:
        ALGORITHMS[algorithm].actions(algorithm, seat)
    except InputError:
        return False
    return True


@pytest.mark.parametrize(
    ("algorithm", "seat"),
    [(name, seat) for name in ALGORITHMS for seat in (CHOOSING, STEERING) if takes(name, seat)],
)
def test_every_learners_model_takes_the_actions_of_load(algorithm, seat, tmp_path):
    assert_varied_and_same(tmp_path, algorithm, seat)


@pytest.mark.parametrize("algorithm", ["ppo", "mappo", "dqn", "vdn", "qmix"])
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_a_memory_is_in_the_state(algorithm, recurrent, tmp_path):
    assert_varied_and_same(tmp_path, algorithm, CHOOSING, recurrent=recurrent)


@pytest.mark.parametrize(
    ("algorithm", "actions", "masked"),
    [
        *((name, PARTS, masked) for name in ("a2c", "dqn", "maddpg") for masked in (False, True)),
        ("ppo", MultiBinary([2, 3]), False),
        ("maddpg", MultiBinary(3), False),
        ("dqn", Discrete(4, dtype=np.uint16), False),
        ("ppo", Box(np.array([-np.inf, 0]), np.array([np.inf, np.inf]), dtype=np.float64), False),
        ("sac", Box(-2, 2, ()), False),
    ],
)
def test_actions_are_as_the_env_takes_them(algorithm, actions, masked, tmp_path):
    assert_varied_and_same(tmp_path, algorithm, Seat("a", 0, VECTOR, actions, masked))


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (Discrete(9, start=-4), {}),
        (Discrete(9, start=-4), {"frames": 3}),
        (VECTOR, {"normalise": False}),
        (Dict(nothing=Box(0, 1, (0,)), speed=VECTOR), {"frames": 2}),
        (NESTED, {}),
        (NESTED, {"frames": 3, "recurrent": "lstm"}),
        (image(20, 17, 3), {}),
        (image(2, 16, 20), {"frames": 2}),
        (image(40, 33, 3), {"resize": [20, 16], "greyscale": True, "frames": 4}),
        (Dict(eye=image(18, 18), speed=VECTOR), {"frames": 2, "recurrent": "gru"}),
    ],
)
def test_observations_are_as_the_env_gives_them(space, settings, tmp_path):
    assert_varied_and_same(tmp_path, "ppo", Seat("a", 0, space, Box(-9, 9, (2,))), **settings)


@pytest.mark.parametrize("shape", [(210, 160, 3), (3, 50, 41), (33, 47), (30, 30, 4), (2, 17, 99)])
@pytest.mark.parametrize("size", [None, (84, 84), (16, 25)])
@pytest.mark.parametrize("greyscale", [False, True])
def test_every_pixel_is_rounded_as_pillow_rounds_it(shape, size, greyscale):
    seat, view = Seat("a", 0, image(*shape), Discrete(2)), View(size=size, greyscale=greyscale)
    seen = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    seen[0, :9] = 255
    expected = ImagePreprocessor(view, seat, 2)(rows_of(seat, seen)).observation
    traced = LeafView(spaces.leaves(seat.observation_space)[0], view).frame(torch.tensor(seen))
    np.testing.assert_array_equal(traced, expected if size or greyscale else seen)


def test_the_inputs_are_named_by_their_paths_and_a_lone_one_is_the_observation(tmp_path):
    def ports(space, **settings):
        seat, run = Seat("a", 0, space, Discrete(5), masked=True), tmp_path / str(len(space))
        result = marl_arena.export(trained_run(run, "dqn", seat, **settings), out=run / "p.onnx")
        return result.inputs, result.outputs

    board = {"action_mask": MultiBinary(5), "observation": Box(0, 1, (6, 7), np.int8)}
    assert ports(Dict(board)) == (
        {"observation": "int8 [rows, 6, 7]", "mask": "bool [rows, 5]"},
        {"action": "int64 [rows]"},
    )
    inputs, outputs = ports(
        Dict(board | {"hand": Tuple([Discrete(3)])}), recurrent="gru", hidden=[8]
    )
    assert list(inputs) == ["observation/hand/0", "observation/observation", "mask", "state"]
    assert outputs["next_state"] == inputs["state"] == "float32 [rows, 8]"


@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_a_model_is_told_the_seat_that_it_was_exported_for(algorithm, tmp_path):
    seats = [Seat(f"a{i}", i, VECTOR, Discrete(5)) for i in range(3)]
    run, out = trained_run(tmp_path / "run", algorithm, *seats, agent_id=True), tmp_path / "p.onnx"
    first, last = (assert_acts_as_load(run, out, seat) for seat in ("a0", "a2"))
    assert (first != last).any()
    assert "this model is a0's" in marl_arena.export(run, out=out).warnings[0]
    assert not marl_arena.export(run, "a1", out=out).warnings


def test_each_of_a_teams_unlike_seats_has_its_own_model(tmp_path):
    other = Seat("b", 1, Discrete(30), Discrete(3))
    run = trained_run(tmp_path / "run", "vdn", CHOOSING, other)
    assert set(assert_acts_as_load(run, tmp_path / "b.onnx", "b")) > {0}
    with pytest.raises(InputError, match=r"several kinds of seat.*--seat.*: a, b"):
        marl_arena.export(run, out=tmp_path / "a.onnx")


def test_an_entrant_keeps_its_model_when_the_file_is_replaced(tmp_path):
    run, out = trained_run(tmp_path / "run", "dqn", CHOOSING), tmp_path / "p.onnx"
    marl_arena.export(run, out=out)
    build = AgentBuilder(names.parse(out), trusted=False, own_process=False)
    first = build(setup := Setup(seats={"a": CHOOSING})).save()
    marl_arena.export(trained_run(tmp_path / "other", "ppo", CHOOSING), out=out)
    assert build(setup).save() == first


@pytest.mark.parametrize("run", sorted(STORED.glob("*/*/run.json")), ids=lambda p: p.parent.name)
def test_a_released_run_exports(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run.parents[1])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for seat in Run.open(run.parent).env.seats:
        assert_acts_as_load(run.parent, tmp_path / "policy.onnx", seat)


def test_a_policy_that_samples_is_exported_as_greedy_with_a_warning(tmp_path):
    run, out = trained_run(tmp_path / "run", "ppo", CHOOSING, greedy=False), tmp_path / "p.onnx"
    assert "always takes the likeliest" in marl_arena.export(run, out=out).warnings[0]
    seen = observations(VECTOR, 100, np.random.default_rng(0))
    greedy, exported = marl_arena.load(run, greedy=True), marl_arena.load(out)
    assert np.array_equal(greedy.act_batch(seen), exported.act_batch(seen))


def test_one_run_always_gives_the_same_bytes(tmp_path):
    run = trained_run(tmp_path / "run", "dqn", CHOOSING, recurrent="gru")
    first, second = (Path(marl_arena.export(run, out=tmp_path / f"{n}.onnx").out) for n in "ab")
    assert first.read_bytes() == second.read_bytes()


NETWORKS = """
import torch
from torch import nn

class Attending(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 16), nn.Linear(16, outputs)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    def forward(self, x):
        return self.last(self.block(self.first(x).view(-1, 2, 8)).flatten(1))

class Asserting(nn.Linear):
    def forward(self, x):
        assert x.shape[1] == 4
        return super().forward(x)

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if x.shape[0] == 2 or x[0, 0] > 99 else -1)

class Counting(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))

class Exotic(nn.Linear):
    def forward(self, x):
        return super().forward(torch.special.i0e(x))
"""


@pytest.fixture
def networks(tmp_path):
    (path := tmp_path / f"networks_{tmp_path.name}.py").write_text(NETWORKS)
    return path


@pytest.mark.parametrize(
    ("network", "recurrent"),
    [
        (f"{ROOT}/examples/my_network.py:Residual", None),
        (f"{ROOT}/examples/my_network.py:Residual", "gru"),
        (f"{ROOT}/examples/my_network.py:MinGRU", "custom"),
        (f"{ROOT}/tests/marl/learners/nets.py:Awkward", None),
        ("{}:Attending", None),
    ],
)
def test_a_users_network_exports(network, recurrent, networks, tmp_path):
    network = network.format(networks)
    assert_varied_and_same(tmp_path, "ppo", STEERING, network=network, recurrent=recurrent)


def test_a_users_network_needs_trust_and_its_constants_are_warned_of(networks, tmp_path):
    run = trained_run(tmp_path / "run", "ppo", CHOOSING, network=f"{networks}:Asserting")
    with pytest.raises(InputError, match="Add --trust"):
        marl_arena.export(run, out=tmp_path / "p.onnx")
    (warning,) = marl_arena.export(run, out=tmp_path / "p.onnx", trust=True).warnings
    assert f"{networks}:15 turns a tensor into a Python value" in warning


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Branching", "differs from the policy"), ("Counting", "failed on 1 rows"), ("Exotic", "i0e")],
)
def test_a_network_that_cannot_be_exported_is_named_and_the_old_file_stays(
    name, cause, networks, tmp_path
):
    run = trained_run(tmp_path / "run", "ppo", CHOOSING, network=f"{networks}:{name}")
    (out := tmp_path / "out/p.onnx").parent.mkdir()
    out.write_text("old")
    with pytest.raises(InputError, match=f"{name} cannot be exported: .*{cause}"):
        marl_arena.export(run, out=out, trust=True)
    assert [file.read_text() for file in out.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("agent", ["random", "remote", "/bots/bot.py:act", "cmd:node agent.js"])
def test_any_other_agent_is_refused_by_name(agent, tmp_path):
    with pytest.raises(InputError, match=f"only a built-in learner.* a is played by {agent}"):
        marl_arena.export(write_run(tmp_path, agent, [CHOOSING]), out=tmp_path / "p.onnx")


def test_a_name_that_would_be_no_agent_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        marl_arena.export(trained_run(tmp_path, "ppo", CHOOSING), out=tmp_path / "run.json")


def test_the_command_prints_what_the_model_takes(tmp_path, capsys):
    words = ["export", str(trained_run(tmp_path, "td3", STEERING)), "--out", f"{tmp_path}/p.onnx"]
    cli.app(words, standalone_mode=False)
    assert "action       output  float32 [rows, 2, 2]" in capsys.readouterr().out
    cli.app([*words, "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["inputs"] == {"observation": "float32 [rows, 4]"}
