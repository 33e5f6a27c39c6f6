import numpy as np
import pytest

from marl.learners.common.exploration import OrnsteinUhlenbeckNoise
from tests.marl.learners.toys import STEERING, random_rows

COPIES = 20_000


def make(theta=0.15):
    return OrnsteinUhlenbeckNoise(
        ["agent_0", "agent_1"], (COPIES, 1), theta, 0.05, np.random.default_rng(0)
    )


def settle(noise):
    rows = random_rows(STEERING, count=COPIES, move=1)
    return rows, [noise.draw(rows)[:, 0] for _ in range(50)][-1]


def test_ou_noise_at_rest_is_centred_and_differs_between_copies():
    _, level = settle(make())
    assert level.mean() == pytest.approx(0, abs=0.002)
    assert level.std() == pytest.approx(0.095, abs=0.002)


@pytest.mark.parametrize(("theta", "memory"), [(0.15, 0.85), (1.0, 0.0)])
def test_each_copy_remembers_its_own_noise_unless_gaussian(theta, memory):
    noise = make(theta)
    rows, level = settle(noise)
    following = noise.draw(rows[1::2])[:, 0]
    assert np.corrcoef(level[1::2], following)[0, 1] == pytest.approx(memory, abs=0.03)


def test_noise_does_not_outlive_the_episode():
    noise = make()
    rows, _ = settle(noise)
    rows.move[::2] = 0
    level = noise.draw(rows)
    assert (level[::2].std(), level[1::2].std()) == pytest.approx((0.05, 0.095), abs=0.002)


def test_seats_do_not_share_noise():
    noise = make()
    rows, _ = settle(noise)
    rows.seat = "agent_1"
    assert noise.draw(rows).std() == pytest.approx(0.05, abs=0.002)


def test_restored_noise_carries_on_in_mid_episode():
    noise, restored = make(), make()
    rows, _ = settle(noise)
    restored.restore(noise.state())
    assert restored.draw(rows).std() == pytest.approx(0.095, abs=0.002)
