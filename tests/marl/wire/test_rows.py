from dataclasses import astuple, replace

import numpy as np

from marl import actions
from marl.description import Seat
from marl.v1 import play_pb2 as pb
from marl.wire.play import decode_rows, write_rows
from tests.marl.examples import SPACES, assert_same, make_rows


def assert_crosses(rows, seat, state_space):
    message = pb.Rows()
    write_rows(message, rows, seat, state_space)
    got = decode_rows(pb.Rows.FromString(message.SerializeToString()), seat, state_space)
    assert got.seat == rows.seat
    assert_same(astuple(got)[1:], astuple(rows)[1:])


def test_rows_cross_with_and_without_what_a_match_may_grant():
    rng = np.random.default_rng(0)
    seat = Seat("agent_0", 0, SPACES["nested"], SPACES["discrete"], masked=True)
    rows = make_rows(
        [0, 0, 1],
        episode=[0, 2, 2**40],
        move=[3, 0, 1],
        reward=[0.1, 0, 1e300],
        terminated=[True, False, False],
        void=[False, False, True],
        observation=actions.sample(seat.observation_space, 3, None, rng),
        mask=rng.random((3, 5)) < 0.5,
        info=np.array([{"score": 3}, {}, {"hand": [1, 2]}]),
        state=actions.sample(SPACES["image"], 3, None, rng),
    )
    assert_crosses(rows, seat, SPACES["image"])
    plain = replace(rows, mask=None, info=None, state=None)
    assert_crosses(plain, replace(seat, masked=False), None)
