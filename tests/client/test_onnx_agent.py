"""Models that we did not export, good and bad, as agents."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from marl import ArenaError, InputError, Seat, Setup, batch
from marl_client import agents
from marl_client.names import parse_bot
from marl_client.onnx_agent import SPACES, Model, OnnxAgent
from tests.marl.examples import make_rows

SEAT = Seat("agent_0", 0, Box(-9, 9, (3,), np.float64), Discrete(3))
SEEN = np.array([[1.0, 5, 2], [7, 0, 3]])
LARGEST = "action = ArgMax<axis=1, keepdims=0>(observation)"


def written(inputs="float[n, 3] observation", body=LARGEST, outputs="int64[n] action"):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {body} }}")


def rows_of(seen, **columns):
    return make_rows(range(len(next(batch.arrays(seen)))), observation=seen, **columns)


def agent(model, seat=SEAT, seed=0):
    setup = Setup(seats={seat.name: seat}, copies=2, seed=seed)
    return OnnxAgent(setup, Model(model.SerializeToString(), "m.onnx"))


@pytest.mark.parametrize("declared", ["float[n, 3]", "double[n, m]", "float[1, 3]"])
def test_a_model_gets_its_own_dtype_and_one_row_at_a_time_if_it_must(declared):
    assert agent(written(f"{declared} observation")).act(rows_of(SEEN)).tolist() == [1, 0]


def test_a_model_gets_the_mask_and_where_there_is_none_all_is_legal():
    body = "kept = Mul(observation, mask) action = ArgMax<axis=1, keepdims=0>(kept)"
    player = agent(written("float[n, 3] observation, float[n, 3] mask", body))
    assert player.act(rows_of(SEEN, mask=SEEN < 4)).tolist() == [2, 2]
    assert player.act(rows_of(SEEN)).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["observation", "observation/board"])
def test_the_only_leaf_beside_a_mask_has_both_its_names(name):
    seat = replace(SEAT, observation_space=Dict(action_mask=MultiBinary(3), board=Box(0, 9, (3,))))
    model = written()
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    rows = rows_of({"action_mask": np.ones((2, 3)), "board": SEEN})
    assert agent(model, seat).act(rows).tolist() == [1, 0]


def test_a_state_is_kept_for_each_copy_until_its_episode_ends():
    seat = replace(SEAT, action_space=SEAT.observation_space)
    body = "next_state = Add(observation, state) action = Identity(next_state)"
    both = "float[n, 3] {}, float[n, 3] {}"
    model = written(both.format("observation", "state"), body, both.format("action", "next_state"))
    player = agent(model, seat)
    player.act(rows_of(SEEN))
    assert np.array_equal(player.act(rows_of(SEEN, move=1)[1:]), SEEN[1:] * 2)
    assert np.array_equal(player.act(rows_of(SEEN, move=2)), SEEN * [[2], [3]])
    assert np.array_equal(player.act(rows_of(SEEN, move=5, episode=2)), SEEN)


def test_a_model_is_sure_of_its_choices():
    seat = replace(SEAT, action_space=MultiDiscrete([2, 3, 2], start=[1, 0, 2]))
    player = agent(
        written(body="action = Identity(observation)", outputs="float[n, 3] action"), seat
    )
    chances = player.probabilities(rows_of(np.array([[2.0, 0, 2]])))
    assert chances.tolist() == [[0, 1, 1, 0, 0, 1, 0]]


def test_a_model_may_ignore_a_mask_that_is_only_advice():
    player = agent(written(), replace(SEAT, masked=True, advisory_mask=True))
    assert player.probabilities(rows_of(SEEN, mask=SEEN < 4)).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_a_random_model_plays_by_its_seed_and_has_no_probabilities():
    model = written(
        body="drawn = RandomUniformLike(observation) " + LARGEST.replace("observation", "drawn")
    )
    rows = rows_of(np.zeros((50, 3)))
    first, again, other = (agent(model, seed=seed).act(rows).tolist() for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(InputError, match="its actions are random"):
        agent(model).probabilities(rows)


def test_what_an_agent_saved_replaces_the_model_in_its_file():
    player = agent(written(body=LARGEST.replace("Max", "Min")))
    player.load(agent(written()).save())
    assert player.act(rows_of(SEEN)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (written("float[n, 4] observation"), r"is float32 \[rows, 4\], and must be \[rows, 3\]"),
        (written("float[8, 3] observation"), r"is float32 \[8, 3\], and must be \[rows, 3\]"),
        (written("float[n, 3] obs"), "takes 'obs', not one of observation, mask, state"),
        (written(outputs="float[n, 3] logits"), "returns logits, not action"),
        (written(outputs="float[n, 3] action"), r"its action is .*, and must be \[rows\]"),
        (written("float[n, 3] observation, float[n, 2] state"), "return `next_state`"),
        (written("seq(float[3]) observation"), "is not a tensor"),
        (written(body="action = Unheard(observation)"), "onnxruntime cannot load m.onnx.*Unheard"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        agent(model)


def test_a_model_that_names_its_spaces_is_refused_in_others_of_the_same_shape():
    onnx.helper.set_model_props(model := written(), {SPACES: "Discrete(2) -> Discrete(7)"})
    with pytest.raises(InputError, match=r"for Discrete\(2\) -> Discrete\(7\), and the seat has"):
        agent(model)


def test_a_model_that_fails_in_play_is_named():
    body = "size = Constant<value_ints=[7]>() action = Reshape(observation, size)"
    with pytest.raises(ArenaError, match=r"m\.onnx failed on 2 rows"):
        agent(written(body=body, outputs="float[n] action")).act(rows_of(SEEN))


@pytest.mark.parametrize("kept", [0, 1, 40, -9, -1])
def test_a_file_that_was_cut_short_is_refused(kept, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(written().SerializeToString()[:kept])
    with pytest.raises(InputError, match="is damaged, or is not an ONNX model"):
        agents.load_model(str(path))


@pytest.mark.parametrize("place", ["weights", "sparse", "attribute", "subgraph", "function"])
def test_a_model_cannot_have_another_file_read(place):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.UINT8, dims=[4])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="other.bin")
    model, constant = written(), onnx.helper.make_node("Constant", [], ["w"], value=tensor)
    match place:
        case "weights":
            model.graph.initializer.append(tensor)
        case "sparse":
            model.graph.sparse_initializer.add(values=tensor)
        case "attribute":
            model.graph.node.append(constant)
        case "subgraph":
            model.graph.node.add(op_type="If").attribute.add().g.node.append(constant)
        case "function":
            model.functions.add().node.append(constant)
    with pytest.raises(InputError, match="keeps weights in another file"):
        agent(model)


def test_a_models_name_is_never_taken_for_code(tmp_path):
    (folder := tmp_path / "alice.onnx").mkdir()
    (folder / "bot.py").touch()
    for name in (str(folder), f"{folder}/bot.py:Name.onnx"):
        with pytest.raises(InputError, match="no file"):
            parse_bot(name)


def test_onnxruntimes_telemetry_is_off_before_it_is_imported():
    script = (
        "import os, sys, marl_client.onnx_agent\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'onnxruntime', 'torch'} & set(sys.modules))"
    )
    unset = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=unset) == b"1 set()\n"
