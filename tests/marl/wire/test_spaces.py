import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, Sequence, Space, Text, Tuple

from marl import actions, spaces
from marl.errors import InputError
from marl.v1 import play_pb2, space_pb2
from marl.wire.spaces import decode_batch, decode_space, encode_leaves, encode_space, write_batch
from marl.wire.tensors import encode_tensor
from tests.marl.examples import SPACES, assert_same

# The light install allows a Gymnasium that lacks it.
ONE_OF = [gymnasium.spaces.OneOf([Discrete(2)])] if hasattr(gymnasium.spaces, "OneOf") else []

every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def sent(space, values):
    message = play_pb2.Rows()
    write_batch(message.observation, space, values)
    return play_pb2.Rows.FromString(message.SerializeToString()).observation


@every_space
def test_space_crosses_with_its_dtypes_shapes_and_order_of_keys(space):
    got = decode_space(space_pb2.Space.FromString(encode_space(space).SerializeToString()))
    assert got == space
    assert spaces.leaves(got) == spaces.leaves(space)


@every_space
@pytest.mark.parametrize("rows", [0, 1, 4])
def test_values_cross_intact_as_the_leaves_announce(space, rows):
    values = actions.sample(space, rows, None, np.random.default_rng(0))
    tensors = sent(space, values)
    assert_same(decode_batch(tensors, space), values)
    announced = [(leaf.dtype, [rows, *leaf.shape]) for leaf in encode_leaves(space)]
    assert [(tensor.dtype, tensor.shape) for tensor in tensors] == announced


def test_short_text_is_padded_and_long_text_is_never_cut():
    assert sent(Text(4), ["a", "bc"])[0].shape == [2, 4]
    assert decode_batch(sent(Text(4), ["abcdef"]), Text(4)).tolist() == ["abcdef"]


def test_even_bounds_travel_as_scalars():
    assert encode_space(Box(0, 255, (240, 256, 3), np.uint8)).ByteSize() < 100


@pytest.mark.parametrize(
    "space", [Sequence(Discrete(2)), Graph(Discrete(2), None), Space(), *ONE_OF]
)
def test_other_spaces_are_refused_by_name_and_place(space):
    with pytest.raises(InputError, match=rf"a {type(space).__name__} space \(at /hand/0\)"):
        encode_space(Dict(hand=Tuple([space])))


def test_space_of_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="does not know"):
        decode_space(space_pb2.Space())


def test_batch_needs_a_tensor_for_each_leaf():
    with pytest.raises(InputError, match="needs 4 tensors, not 1"):
        decode_batch([encode_tensor(np.zeros(1))], SPACES["nested"])
