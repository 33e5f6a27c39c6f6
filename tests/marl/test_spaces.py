import copy

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete

from marl import spaces
from marl.errors import InputError
from tests.marl.examples import SPACES


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_values_survive_a_batch(space):
    space = copy.deepcopy(space)
    space.seed(0)
    values = [space.sample() for _ in range(3)]
    got = spaces.unstack(space, spaces.stack(space, values))
    np.testing.assert_equal(got, values)
    assert all(value in space for value in got)


def test_envs_are_given_python_ints_and_strings():
    for space, kind in (SPACES["discrete"], int), (SPACES["text"], str):
        assert type(spaces.unstack(space, spaces.zeros(space, 1))[0]) is kind


def test_leaves_are_json_pointers_in_the_order_of_the_space():
    paths = [leaf.path for leaf in spaces.leaves(SPACES["nested"])]
    assert paths == ["/z/0", "/z/1/b~1~0", "/z/1/a", "/a"]


def test_order_of_a_values_keys_does_not_matter():
    space = Dict([("b", Discrete(3)), ("a", Discrete(3))])
    assert spaces.flatten(space, {"a": 1, "b": 2}) == [2, 1]


def test_keys_must_be_strings():
    with pytest.raises(InputError, match="strings as keys"):
        spaces.leaves(Dict({1: Discrete(2)}))


@pytest.mark.parametrize(
    ("name", "size"), [("discrete", 5), ("2-d multi-discrete", 14), ("box", 0)]
)
def test_mask_has_an_entry_for_each_choice(name, size):
    assert spaces.mask_size(SPACES[name]) == size


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_brief_is_one_line_that_names_the_kind(space):
    (line,) = spaces.brief(space).splitlines()
    assert line.startswith(f"{type(space).__name__}(")
