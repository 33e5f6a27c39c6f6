import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from marl.batch import codes_to_text, text_to_codes
from marl.errors import InputError
from marl.v1 import play_pb2
from marl.v1 import tensor_pb2 as pb
from marl.wire import tensors

DTYPES = st.one_of(
    hnp.boolean_dtypes(), hnp.integer_dtypes(), hnp.unsigned_integer_dtypes(), hnp.floating_dtypes()
)


@settings(deadline=None, max_examples=200)
@given(hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_array_of_any_dtype_byte_order_and_strides_crosses_intact(array):
    for view in array, array.T, array[::-2] if array.ndim else array:
        sent = tensors.encode_tensor(view).SerializeToString()
        got = tensors.decode_tensor(pb.Tensor.FromString(sent))
        np.testing.assert_array_equal(got, view.astype(view.dtype.name), strict=True)
        assert got.flags.writeable


def test_bytes_are_little_endian_in_c_order():
    tensor = tensors.encode_tensor(np.array([[1, 2], [3, 4]], ">i4", order="F"))
    data = bytes.fromhex("01000000 02000000 03000000 04000000")
    assert tensor == pb.Tensor(dtype=pb.DTYPE_INT32, shape=[2, 2], data=data)


@pytest.mark.parametrize("value", [None, 1j, "text", np.datetime64("2000")])
def test_array_of_other_things_is_refused(value):
    with pytest.raises(InputError, match="cannot be sent"):
        tensors.encode_tensor(np.array([value]))


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (pb.Tensor(), "unknown dtype 0"),
        (pb.Tensor(dtype=99), "unknown dtype 99"),
        (pb.Tensor(dtype=pb.DTYPE_INT16, shape=[2], data=b"123"), "needs 4 bytes, not 3"),
        (pb.Tensor(dtype=pb.DTYPE_INT8, data=b"12"), "needs 1 bytes, not 2"),
        (pb.Tensor(dtype=pb.DTYPE_INT8, shape=[2**31] * 4), "bytes, not 0"),
        (pb.Tensor(dtype=pb.DTYPE_INT8, shape=[1] * 100, data=b"1"), "cannot have the shape"),
        (pb.Tensor(dtype=pb.DTYPE_INT8, shape=[0, *[2**31] * 4]), "cannot have the shape"),
    ],
)
def test_malformed_tensor_is_refused(tensor, reason):
    with pytest.raises(InputError, match=reason):
        tensors.decode_tensor(tensor)


def test_named_tensors_arrive_in_order_of_name():
    message = play_pb2.Shared()
    tensors.write_tensors(message.tensors, {name: np.array(ord(name)) for name in "zebra"})
    got = tensors.decode_tensors(message.tensors)
    assert list(got.items()) == [(name, ord(name)) for name in "aberz"]


@pytest.mark.parametrize("dtype", ["<U3", ">U3"])
def test_text_travels_as_code_points_then_zeros(dtype):
    codes = text_to_codes(np.array(["é🙂", "skipped", ""], dtype)[::2])
    assert codes.tolist() == [[0xE9, 0x1F642, 0], [0, 0, 0]]
    assert codes_to_text(np.asfortranarray(codes)).tolist() == ["é🙂", ""]


@pytest.mark.parametrize("codes", [[[-1]], [[0x110000]], [[2**32 + 65]], [[65.0]], [65]])
def test_numbers_that_are_not_text_are_refused(codes):
    with pytest.raises(InputError, match="text"):
        codes_to_text(np.array(codes))
