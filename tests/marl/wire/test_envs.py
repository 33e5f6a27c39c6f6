from pathlib import Path

import numpy as np
import pytest

from marl.description import EnvDescription, Seat
from marl.errors import InputError
from marl.v1 import env_pb2 as pb
from marl.wire.envs import decode_description, decode_kwargs, encode_description, encode_env
from tests.marl.examples import SPACES


@pytest.mark.parametrize(
    ("api", "state"), [("parallel", "nested"), ("aec", None), ("gymnasium", "box")]
)
def test_description_crosses_intact(api, state):
    seats = {
        "speaker": Seat("speaker", 0, SPACES["box"], SPACES["text"]),
        "listener": Seat("listener", 1, SPACES["nested"], SPACES["discrete"], masked=True),
    }
    roles, sides = (("speaker",), ("listener",)), (("speaker", "listener"),)
    env = EnvDescription(
        "talk-v0", {"N": 2}, api, seats, roles, sides, True, False, SPACES.get(state)
    )
    assert decode_description(encode_description(env)) == env


def test_arguments_keep_their_types():
    env = encode_env(
        "talk-v0", {"a": 3, "b": 3.0, "c": np.int8(3), "d": np.array([True]), "e": None}
    )
    assert repr(decode_kwargs(env)) == "{'a': 3, 'b': 3.0, 'c': 3, 'd': [True], 'e': None}"


def test_argument_that_is_not_json_is_refused():
    with pytest.raises(InputError, match="cannot be written as JSON"):
        encode_env("talk-v0", {"map": Path("maze")})


@pytest.mark.parametrize("text", ["{", "[1]", "[" * 100_000], ids=["cut", "list", "deep"])
def test_arguments_must_be_a_json_object(text):
    with pytest.raises(InputError, match="kwargs_json"):
        decode_kwargs(pb.Env(kwargs_json=text))
