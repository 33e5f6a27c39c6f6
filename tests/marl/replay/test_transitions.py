from dataclasses import astuple, replace

import numpy as np
import pytest

from marl import actions, batch, spaces
from marl.description import Seat
from marl.replay.buffer import ReplayBuffer
from marl.replay.transitions import TransitionAssembler, Transitions, from_columns, to_columns
from tests.marl.examples import SPACES, assert_same, make_rows

MASKED = Seat("agent_0", 0, SPACES["nested"], SPACES["discrete"], masked=True)


def play(seat):
    """One transition in each of three copies."""
    rng, assembler = np.random.default_rng(0), TransitionAssembler(seat, copies=3)
    for move in range(2):
        observation = actions.sample(seat.observation_space, 3, None, rng)
        mask = rng.random((3, spaces.mask_size(seat.action_space))) < 0.5 if seat.masked else None
        rows = make_rows([0, 1, 2], move=move, reward=[1, 2, 3], observation=observation, mask=mask)
        transitions = assembler.observe(rows)
        assembler.acted(actions.sample(seat.action_space, 3, None, rng), {"value": rng.random(3)})
    return transitions


@pytest.mark.parametrize(
    "seat",
    [MASKED, *(Seat("agent_0", 0, space, space) for space in SPACES.values())],
    ids=["masked", *SPACES],
)
def test_transitions_come_back_from_a_saved_table_unchanged(seat):
    transitions, table = play(seat), ReplayBuffer(3)
    table.add(to_columns(transitions, seat))
    sample = ReplayBuffer.from_bytes(table.to_bytes()).sample(5, np.random.default_rng(0))
    assert_same(astuple(from_columns(sample.columns, seat)), astuple(transitions[sample.ids]))


def test_columns_have_the_names_that_the_protocol_lists():
    paths = ["/z/0", "/z/1/b~1~0", "/z/1/a", "/a"]
    assert set(to_columns(play(MASKED), MASKED)) == {
        *("seat", "copy", "episode", "move", "mask", "action", "reward", "discount"),
        *("next_mask", "last", "extras/value"),
        *(f"{when}observation{path}" for when in ("", "next_") for path in paths),
    }


def test_slices_concatenate_to_the_whole():
    whole = play(MASKED)
    assert_same(astuple(Transitions.concatenate([whole[:1], whole[1:]])), astuple(whole))


@pytest.mark.parametrize("order", [1, -1])
def test_concatenation_has_nan_for_the_extras_that_a_part_lacks(order):
    given = play(MASKED)
    joined = Transitions.concatenate([replace(given, extras={}), given][::order])
    parts = [{"value": np.full(3, np.nan, np.float32)}, given.extras]
    assert_same(joined.extras, batch.concatenate(parts[::order]))
