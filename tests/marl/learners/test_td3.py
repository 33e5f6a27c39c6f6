import pytest
import safetensors.numpy
import torch

from marl.learners.common.checkpoints import TRAINING, WEIGHTS
from marl.learners.td3 import smooth
from tests.marl.learners.toys import (
    ONE_UPDATE,
    STEERING,
    Loop,
    build,
    exercise,
    random_rows,
    weights,
)


def test_smoothing_clips_the_noise_and_then_the_action():
    action, noise = torch.tensor([[0.0, 0.0, 0.75]]), torch.tensor([[0.25, -2.0, 0.5]])
    assert smooth(action, noise, clip=0.5).tolist() == [[0.25, -0.5, 1.0]]


def test_the_actor_and_the_targets_wait_for_the_critics():
    learner = build("td3", **ONE_UPDATE["td3"] | {"policy_delay": 2})

    def networks():
        saved = {name: safetensors.numpy.load(data) for name, data in learner.save().items()}
        return {
            "actor": saved[WEIGHTS]["actor.output.bias"].tolist(),
            "first": saved[WEIGHTS]["critic.0.body.output.bias"].tolist(),
            "second": saved[WEIGHTS]["critic.1.body.output.bias"].tolist(),
            "target_actor": saved[TRAINING]["target_actor/output.bias"].tolist(),
            "target_critic": saved[TRAINING]["target_critic/1.body.output.bias"].tolist(),
        }

    for lap in range(4):
        before = networks()
        (report,) = exercise(learner, range(lap, lap + 1))
        moved = {name for name, bias in networks().items() if bias != before[name]}
        assert moved == (set(before) if lap % 2 else {"first", "second"})
        assert ("actor_loss" in report.metrics) == ("actor" in moved)


@pytest.mark.parametrize("values", [(10, 30), (30, 10)])
def test_the_target_takes_the_lower_of_two_critics(values):
    learner = build("td3", gamma=0.9, rate=1 / 32)
    with torch.no_grad():
        for critic, value in zip(learner._critics, values, strict=True):
            critic.body.output.weight.zero_()
            critic.body.output.bias.fill_(value)
    learner.load({WEIGHTS: weights(learner)})
    loop = Loop(learner)
    loop.turn(random_rows(STEERING))
    loop.turn(random_rows(STEERING, move=1, reward=1, truncated=True))
    # The target is 1 + 0.9 × 10, which one critic meets and the other misses by 20.
    assert loop.reports[0].metrics["critic_loss"] == pytest.approx(20**2 / 2)


@pytest.mark.parametrize("off", [{"target_sigma": 0}, {"target_clip": 0}], ids=str)
def test_target_noise_reaches_the_critics(off):
    def trained(**change):
        loop = Loop(build("td3", **ONE_UPDATE["td3"] | change))
        loop.turn(random_rows(STEERING))
        loop.turn(random_rows(STEERING, move=1, truncated=True))
        return weights(loop.agent)

    assert trained(**off) != trained()
