import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from marl.learners.common.encoding import ActionScale, Encoder


@pytest.mark.parametrize(
    ("space", "observations", "features"),
    [
        (Box(-9, 9, (2, 1)), np.float32([[[3], [-4]]]), [[3, -4]]),
        (Box(0, 255, (3,), np.uint8), np.uint8([[0, 51, 255]]), [[0, 0.2, 1]]),
        (Box(0, 1, (2,), np.uint8), np.uint8([[0, 1]]), [[0, 1]]),
        (Discrete(3, start=-1), np.array([1, -1]), [[0, 0, 1], [1, 0, 0]]),
        (MultiDiscrete([2, 3], start=[1, 0]), np.array([[2, 0]]), [[0, 1, 1, 0, 0]]),
        (Tuple([Discrete(2), MultiBinary(1)]), (np.array([0]), np.int8([[1]])), [[1, 0, 1]]),
        (
            Dict(action_mask=MultiBinary(2), observation=Box(0, 9, (1,), np.int8)),
            {"action_mask": np.int8([[1, 1]]), "observation": np.int8([[7]])},
            [[7]],
        ),
    ],
)
def test_observations_become_features(space, observations, features):
    encode = Encoder(space, "cpu")
    np.testing.assert_allclose(encode(observations), np.float32(features), strict=True)
    assert encode.width == len(features[0])


@pytest.mark.filterwarnings("error")
def test_read_only_and_strided_arrays_are_encoded():
    observations = np.frombuffer(np.float32([1, 2, 3, 4]).tobytes(), np.float32).reshape(2, 2)
    encode = Encoder(Box(0, 9, (2,)), "cpu")
    assert encode(observations).tolist() == [[1, 2], [3, 4]]
    assert encode(observations[::-1]).tolist() == [[3, 4], [1, 2]]


def test_each_number_of_an_action_is_scaled_to_its_own_bounds():
    scale = ActionScale(Box(np.float32([[0, -10, 5, -np.inf]]), np.float32([[1, 30, 5, 2]])))
    actions = scale.to_env(np.array([[-1, 0.5, 0, -7], [3, -3, 1, 3]]))
    assert actions.tolist() == [[[0, 20, 5, -7]], [[1, -10, 5, 2]]]
    assert scale.from_env(actions).tolist() == [[-1, 0.5, 0, -7], [1, -1, 0, 2]]
