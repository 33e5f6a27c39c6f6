import numpy as np
import pytest
import torch

from marl.learners.common.critics import ValueNormaliser


def test_targets_are_normalised_by_all_of_them_so_far():
    scale, targets = ValueNormaliser(), np.random.default_rng(0).normal(-500, 30, 100).cumsum()
    scale.fit(targets[:70])
    normalised = scale.fit(targets[70:])
    assert normalised == pytest.approx((targets[70:] - targets.mean()) / targets.std())
    assert scale.to_env(torch.tensor(normalised)) == pytest.approx(targets[70:])


def test_equal_targets_are_not_divided_by_zero():
    assert ValueNormaliser().fit(np.full(4, 7.0)).tolist() == [0] * 4
