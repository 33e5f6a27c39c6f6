"""Spaces, and batches of their values, to and from messages."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from marl import spaces
from marl.batch import Array, Batch, codes_to_text, text_to_codes
from marl.errors import InputError
from marl.spaces import Space
from marl.v1 import space_pb2 as pb
from marl.v1.tensor_pb2 import Tensor
from marl.wire.tensors import decode_dtype, decode_tensor, encode_dtype, encode_tensor, write_tensor


def encode_space(space: Space) -> pb.Space:
    spaces.leaves(space)  # Refuses by name what cannot be hosted.
    if isinstance(space, Box):
        low, high = _encode_bound(space.low), _encode_bound(space.high)
        return pb.Space(box=pb.Box(shape=space.shape, low=low, high=high))
    if isinstance(space, Discrete):
        dtype = encode_dtype(np.dtype(space.dtype))
        return pb.Space(discrete=pb.Discrete(n=int(space.n), start=int(space.start), dtype=dtype))
    if isinstance(space, MultiDiscrete):
        nvec, start = encode_tensor(space.nvec), encode_tensor(space.start)
        return pb.Space(multi_discrete=pb.MultiDiscrete(nvec=nvec, start=start))
    if isinstance(space, MultiBinary):
        return pb.Space(multi_binary=pb.MultiBinary(shape=space.shape))
    if isinstance(space, Text):
        least, most, charset = space.min_length, space.max_length, space.characters
        return pb.Space(text=pb.Text(min_length=least, max_length=most, charset=charset))
    if isinstance(space, Dict):
        return pb.Space(dict=pb.Dict(keys=space.keys(), spaces=map(encode_space, space.values())))
    assert isinstance(space, Tuple)
    return pb.Space(tuple=pb.Tuple(spaces=map(encode_space, space)))


def _encode_bound(bound: Array) -> Tensor:
    same_everywhere = bound.size and (bound == bound.flat[0]).all()
    return encode_tensor(np.asarray(bound.flat[0]) if same_everywhere else bound)


def decode_space(message: pb.Space) -> Space:
    match message.WhichOneof("kind"):
        case "box":
            box, shape = message.box, tuple(message.box.shape)
            low, high = (np.broadcast_to(decode_tensor(b), shape) for b in (box.low, box.high))
            return Box(low.copy(), high.copy(), shape, low.dtype.type)
        case "discrete":
            return _decode_discrete(message.discrete)
        case "multi_discrete":
            nvec = decode_tensor(message.multi_discrete.nvec)
            start = decode_tensor(message.multi_discrete.start)
            return MultiDiscrete(nvec, nvec.dtype.type, start=start)
        case "multi_binary":
            shape = tuple(message.multi_binary.shape)
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "text":
            text = message.text
            return Text(text.max_length, min_length=text.min_length, charset=text.charset)
        case "dict":
            parts = map(decode_space, message.dict.spaces)
            return Dict(list(zip(message.dict.keys, parts, strict=True)))
        case "tuple":
            return Tuple(map(decode_space, message.tuple.spaces))
    raise InputError("a space is of a kind that this version does not know")


def _decode_discrete(message: pb.Discrete) -> Space:
    dtype = decode_dtype(message.dtype)
    try:
        return Discrete(message.n, start=message.start, dtype=dtype.type)
    except TypeError:  # The light install allows a Gymnasium before 1.2.2, which takes no dtype.
        space: Space = Discrete(message.n, start=message.start)
        space.dtype = dtype
        return space


def encode_leaves(space: Space) -> list[pb.Leaf]:
    messages = []
    for leaf in spaces.leaves(space):
        sent = text_to_codes(np.zeros((0, *leaf.shape), leaf.dtype))
        dtype = encode_dtype(sent.dtype)
        messages.append(pb.Leaf(path=leaf.path, dtype=dtype, shape=sent.shape[1:]))
    return messages


def write_batch(
    tensors: RepeatedCompositeFieldContainer[Tensor], space: Space, batch: Batch
) -> None:
    for index, array in enumerate(map(np.asarray, spaces.flatten(space, batch))):
        if array.dtype.kind == "U":  # Padded to the leaf's length, but not cut: it may be refused.
            padded = np.promote_types(array.dtype, spaces.leaves(space)[index].dtype)
            array = text_to_codes(array.astype(padded))
        write_tensor(tensors.add(), array)


def decode_batch(tensors: Sequence[Tensor], space: Space) -> Batch:
    leaves = spaces.leaves(space)
    if len(tensors) != len(leaves):
        raise InputError(f"{spaces.brief(space)} needs {len(leaves)} tensors, not {len(tensors)}")
    arrays = (
        codes_to_text(array) if leaf.dtype.kind == "U" else array
        for leaf, array in zip(leaves, map(decode_tensor, tensors), strict=True)
    )
    return spaces.nest(space, arrays)
