import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from marl import actions, spaces
from marl.actions import ActionError
from tests.marl.examples import SPACES, assert_same, make_rows

pytestmark = pytest.mark.filterwarnings("error")


def conform(space, given, mask=None):
    """Answers for the copies 3 and 8."""
    return actions.conform(space, given, make_rows([3, 8], mask=mask))


def sample(space, count, mask=None):
    return actions.sample(space, count, mask, np.random.default_rng(0))


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("count", [0, 20])
def test_drawn_actions_are_in_the_space_and_conform_unchanged(space, count):
    drawn = sample(space, count)
    assert [action in space for action in spaces.unstack(space, drawn)] == [True] * count
    assert_same(actions.conform(space, drawn, make_rows(range(count))), drawn)


@pytest.mark.parametrize(
    ("space", "given", "received"),
    [
        (Box(0, 1, ()), [-3, 1], [0, 1]),
        (Box(0, 1, ()), [0.25, np.inf], [0.25, 1]),
        (Box(0, 255, (), np.uint8), [-1, 300], [0, 255]),
        (Box(-(2**63), 2**63 - 1, (), np.int64), [-1e30, 1e30], [-(2**63), 2**63 - 1]),
        (Box(0, 2**64 - 1, (), np.uint64), [-1, 2**62 + 1], [0, 2**62 + 1]),
        (Discrete(3, start=-1), [-1.0, 1.0], [-1, 1]),
        (Discrete(2), [True, False], [1, 0]),
        (Discrete(1000), np.uint8([0, 255]), [0, 255]),
    ],
)
def test_actions_are_cast_and_a_box_is_clipped(space, given, received):
    assert_same(conform(space, given), np.array(received, space.dtype))


@pytest.mark.parametrize(
    ("name", "given", "reason"),
    [
        ("discrete", [0, 7], r"^seat agent_0, copy 8: action 7 is outside Discrete\(5\)$"),
        ("discrete", [-1, 0], "copy 3: action -1 is outside"),
        ("discrete", [0, 1.5], "copy 8: action 1.5 is not an integer"),
        ("discrete", [0, np.nan], "copy 8: action nan"),
        ("discrete", [0, np.inf], "copy 8: action inf"),
        ("discrete", [None, 0], "copy 3: action None is outside"),
        ("discrete", [[0], [1]], r"shape \(2, 1\), but 2 rows of Discrete\(5\) need \(2,\)"),
        ("discrete", 0, r"shape \(\)"),
        ("narrow discrete", [0, 256], "action 256 is outside"),
        ("box", [[0, 0, 0], [0, np.nan, 0]], "copy 8: .* holds a NaN"),
        ("box", [[0, 0, 0], [0]], "unequal shapes"),
        ("unbounded box", [[0, 0], [0, 1e300]], "copy 8: .* is not finite"),
        ("multi-discrete", [[1, 2], [2, 1]], r"copy 8: action \[2, 1\] is outside"),
        ("multi-binary", [[0, 1, 0, 2]] * 2, "copy 3: .* is outside"),
        ("text", ["a", "b"], "copy 8: action 'b' is outside"),
        ("text", ["a", "aaaaaaa"], "copy 8: .* is outside"),
        ("text", [1, 2], "copy 3: action 1 is outside"),
    ],
)
def test_wrong_action_is_refused_with_its_copy_and_the_reason(name, given, reason):
    with pytest.raises(ActionError, match=reason):
        conform(SPACES[name], given)


def test_wrong_part_of_a_nested_action_is_named():
    with pytest.raises(ActionError, match="copy 8: action/move/0 2 is outside"):
        conform(Dict(move=Tuple([Discrete(2)])), {"move": ([0, 2],)})


@pytest.mark.parametrize("given", [{}, {"move": ()}, {"move": 1}, np.zeros(2), None])
def test_actions_that_do_not_nest_as_the_space_does_are_refused(given):
    with pytest.raises(ActionError, match=r"seat agent_0: .* nest as Dict\(move: Tuple"):
        conform(Dict(move=Tuple([Discrete(2)])), given)


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (Discrete(4, start=-1), [1, 0, 1, 1], {-1, 1, 2}),
        (MultiDiscrete([2, 3], start=[5, 0]), [0, 1, 1, 0, 1], {(6, 0), (6, 2)}),
    ],
)
def test_draws_are_uniform_over_what_the_mask_allows_and_only_those_conform(space, mask, legal):
    masks = np.tile(np.array(mask, bool), (6000, 1))
    drawn, counts = np.unique(sample(space, 6000, masks), axis=0, return_counts=True)
    np.testing.assert_array_equal(drawn, sorted(legal))
    np.testing.assert_allclose(counts / 6000, 1 / len(legal), atol=0.03)
    for action in np.unique(sample(space, 200), axis=0):
        pair = np.stack([drawn[0], action])
        if action.tolist() in drawn.tolist():
            assert_same(conform(space, pair, [mask, mask]), pair)
        else:
            with pytest.raises(ActionError, match=r"copy 8: .* is masked as illegal"):
                conform(space, pair, [mask, mask])


def test_each_row_is_drawn_by_its_own_mask():
    assert sample(Discrete(3), 3, np.eye(3, dtype=bool)[::-1]).tolist() == [2, 1, 0]


def test_box_is_drawn_uniformly_between_its_bounds():
    quartiles = np.quantile(sample(Box(2, 6, ()), 6000), [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, [2, 3, 4, 5, 6], atol=0.1)
