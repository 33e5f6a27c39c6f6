from collections import OrderedDict, defaultdict

import numpy as np
import pytest

from marl.errors import InputError
from marl.v1.env_pb2 import Value
from marl.wire.values import decode_value, write_value


def sent(value, *otherwise):
    write_value(message := Value(), value, *otherwise)
    return decode_value(Value.FromString(message.SerializeToString()))


def test_values_keep_their_types():
    values = [
        *(None, False, 0, 0.0, "", b"", [], (), {}, set(), -(2**70), float("nan")),
        *(np.True_, np.int8(3), np.float64(1), np.array(2), np.zeros((0, 2), np.float16)),
        *(np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array([["a", "bc"]])),
        *(np.array([None, (1, 2)], object), {(0, "a"): {1: None}}, {frozenset({1})}),
        *(OrderedDict(b=1, a=2), defaultdict(int, a=1)),
    ]
    assert repr(sent(values)) == repr(values)


def test_what_has_no_encoding_is_refused_or_becomes_text():
    loop = []
    loop.append(loop)
    for value in (range(3), loop):
        with pytest.raises(InputError, match="cannot be sent"):
            sent(value)
    assert sent([range(3)], str) == ["range(0, 3)"]
    assert repr(sent(loop, str)).count("[") > 32


def test_a_malformed_value_is_the_senders_fault():
    with pytest.raises(InputError, match="malformed"):
        decode_value(Value(dict=Value.Entries(keys=[Value(list=Value.Items())], values=[Value()])))
