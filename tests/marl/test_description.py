from dataclasses import replace

import pytest

from marl.description import Seat, alike, select_seats
from marl.errors import NotFoundError
from tests.marl.examples import SPACES

NAMES = ["adversary_0", "agent_0", "agent_1", "(0, 1)", "[x]"]


@pytest.mark.parametrize(
    ("globs", "chosen"),
    [
        (["*"], tuple(NAMES)),
        (["agent_1", "agent_*"], ("agent_0", "agent_1")),
        (["agent_1, adv*"], ("adversary_0", "agent_1")),
        (["(0, 1)", "[x]"], ("(0, 1)", "[x]")),
        ([], ()),
    ],
)
def test_globs_choose_seats_once_each_in_the_envs_order(globs, chosen):
    assert select_seats(globs, NAMES) == chosen


@pytest.mark.parametrize(
    ("glob", "hint"), [("Agent_1", "Did you mean 'agent_1'"), ("z*", "Choose from: adversary_0, ")]
)
def test_glob_that_matches_nothing_gets_a_hint(glob, hint):
    with pytest.raises(NotFoundError, match=hint):
        select_seats(["agent_0", glob], NAMES)


def test_seats_are_alike_if_their_spaces_and_masks_are():
    seat = Seat("agent_0", 0, SPACES["box"], SPACES["discrete"])
    assert alike(seat, replace(seat, name="other", index=1))
    assert not alike(seat, replace(seat, observation_space=SPACES["uneven box"]))
    assert not alike(seat, replace(seat, action_space=SPACES["discrete with start"]))
    assert not alike(seat, replace(seat, masked=True))
