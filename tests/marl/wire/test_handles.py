import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from marl.v1 import play_pb2 as pb
from marl.wire import handles, parts
from marl.wire.tensors import decode_tensors, write_tensors
from tests.marl.examples import assert_same


def arrays(size):
    numbers = np.arange(size)
    return {
        "wide": numbers.astype(">f8"),
        "strided": np.tile(numbers.astype(np.uint8), (2, 1)).T,
        "small": numbers[:3] > 0,
        "none": np.zeros((0, 4), np.float16),
    }


def act(size, held=None):
    request = pb.PlayRequest(act=pb.Act(tick=7, progress=pb.Progress(metrics={"loss": 0.5})))
    write_tensors(request.act.shared, arrays(size), held)
    return request


def joined(messages, held=None):
    joiner = parts.Joiner()
    *_, whole = (joiner.add(message, held) for message in messages)
    return whole


@pytest.mark.parametrize("size", [10, 20_000, 500_000])
def test_a_message_with_handles_is_sent_as_the_plain_one_is(size):
    held = []
    request = act(size, held)
    sent = list(parts.split(request))
    assert request.ByteSize() < 1000
    assert len(sent) == len(list(parts.split(act(size))))
    assert joined(sent) == act(size)


def test_large_tensors_arrive_without_a_copy_and_stay_valid_while_they_are_used():
    held = []
    request = joined(parts.split(act(500_000)), held)
    tensors = decode_tensors(request.act.shared)
    assert request.ByteSize() < 1000 and request.act.progress.metrics == {"loss": 0.5}
    assert any(np.shares_memory(tensors["wide"], view) for view in held)
    del held, request
    assert_same(tensors, decode_tensors(act(500_000).act.shared))


def test_a_handle_does_not_keep_its_data():
    handle = handles.refer(view := memoryview(b"data"))
    assert handles.resolve(handle) is view
    del view
    assert handles.resolve(handle) == handle


def test_data_that_looks_like_a_handle_is_sent_as_it_is():
    request = pb.PlayRequest(saved=pb.Saved(state={"a": b"marl handle " + bytes(16)}))
    assert list(parts.split(request)) == [request]


@settings(deadline=None, max_examples=200)
@given(at=st.integers(0, 60), byte=st.integers(0, 255), cut=st.sampled_from([0, 0, 0, 1, 20_000]))
def test_damaged_bytes_are_read_or_refused_just_as_protobuf_would(at, byte, cut):
    data = bytearray(act(5000).SerializeToString(deterministic=True))
    data[at] = byte
    data, held = bytes(data[: len(data) - cut]), []
    try:
        expected = pb.PlayRequest.FromString(data)
    except DecodeError:
        with pytest.raises(DecodeError):
            handles.parse(pb.PlayRequest, memoryview(data), held)
    else:
        assert (
            joined(parts.split(handles.parse(pb.PlayRequest, memoryview(data), held))) == expected
        )
