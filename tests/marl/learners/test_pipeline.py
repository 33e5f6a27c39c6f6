import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from marl import ArenaError, Setup
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import WEIGHTS
from marl.learners.common.pipeline import OnPolicyLearner
from marl.learners.ppo import PPOTrainer
from marl_client.play import LearningLoop
from tests.marl.learners import toys
from tests.marl.learners.toys import CHOOSING, ONE_UPDATE, Loop, exercise, random_rows, weights

UNSCALED = replace(CHOOSING, observation_space=Box(-50, 50, (2,)))
RIVALS = {name: replace(UNSCALED, name=name, index=i) for i, name in enumerate(("left", "right"))}
KINDS = {
    "ppo": ("ppo", {}),
    "mappo": ("mappo", {}),
    "memory": ("ppo", {"recurrent": "gru"}),
    "magnet": ("ppo", {"magnet_weight": 0.5}),
    "pool": ("ppo", {"pool": 2, "pool_every": 4}),
    "dropout": ("ppo", {"network": f"{Path(toys.__file__).with_name('nets.py')}:Awkward"}),
}


def build(algorithm="ppo", seat=UNSCALED, *, pipeline=True, **settings):
    return toys.build(algorithm, seat, pipeline=pipeline, **ONE_UPDATE[algorithm] | settings)


def duellist(algorithm, settings, seed=0):
    settings = settings | {"rollout": 40, "horizon": 1, "epochs": 2, "hidden": [8]}
    sides = tuple((name,) for name in RIVALS)
    setup = Setup(seats=RIVALS, sides=sides, copies=8, seed=seed, settings=settings)
    return ALGORITHMS[algorithm].build(replace(setup, training=True, pipeline=True))


def duel(agent, after_turn):
    """Episodes of four moves, which rollouts cut in two. Returns the actions and the last files."""
    loop, played = Loop(agent), []
    for step in range(20):
        lap, move = divmod(step, 5)
        for seat in RIVALS.values():
            loop.agent.step, reward = step, played[-1] if move and played[-1] is not None else 0
            columns = {"lap": lap, "move": move, "reward": reward, "terminated": move == 4}
            played.append(loop.turn(random_rows(seat, step, count=8, **columns)))
        after_turn(loop, move)
    return np.array([each for each in played if each is not None]).tolist(), loop.agent.save()


@pytest.mark.parametrize("algorithm", ["ppo", "mappo"])
def test_the_weights_and_statistics_that_act_are_exactly_one_update_old(algorithm):
    learner, rows = build(algorithm), random_rows(UNSCALED)
    earlier = toys.frozen(learner).probabilities(rows)
    for lap in range(4):
        exercise(learner, range(lap, lap + 1))
        latest = toys.frozen(learner).probabilities(rows)
        np.testing.assert_array_equal(learner.probabilities(rows), earlier)
        assert not np.array_equal(latest, earlier)
        earlier = latest


@pytest.mark.parametrize(("algorithm", "settings"), KINDS.values(), ids=KINDS)
def test_timing_snapshots_and_restarts_change_nothing(algorithm, settings):
    def restart(loop, move):
        # Between episodes, as in a match: the central inputs of an open one are not saved.
        state = loop.agent.save()
        if move == 4:
            loop.agent = duellist(algorithm, settings, seed=1)
            loop.agent.load(state)

    expected = duel(duellist(algorithm, settings), lambda loop, _: None)
    assert duel(duellist(algorithm, settings), lambda loop, _: loop.agent.save()) == expected
    assert duel(duellist(algorithm, settings), restart) == expected
    assert expected[1][WEIGHTS] != weights(duellist(algorithm, settings))


def test_a_learner_acts_while_its_update_is_held_up(monkeypatch):
    learner, prompt, rows = build(), build(), random_rows(UNSCALED)
    exercise(prompt, range(1))
    prompt.save()
    go, update = threading.Event(), PPOTrainer.update
    monkeypatch.setattr(PPOTrainer, "update", lambda *given: go.wait(60) and update(*given))
    assert exercise(learner, range(1)) == []
    np.testing.assert_array_equal(learner.act(rows).actions, prompt.act(rows).actions)
    go.set()
    assert learner.save() == prompt.save()


def test_the_last_update_is_reported_once_and_is_in_the_weights():
    learner = build(epochs=3)
    assert sum(report.updates for report in exercise(learner, range(4))) == 3 * 3
    loop = LearningLoop(learner, learner.setup)
    first, second = loop.save(), loop.save()
    assert (first.progress.updates, second.progress.updates) == (3, 0)
    assert "kl" in first.progress.metrics
    assert dict(first.state) == dict(second.state) == learner.save()


def test_an_update_that_fails_is_raised_and_is_never_saved():
    learner = build()
    toys.Bandit(UNSCALED, lambda *_: np.nan).play(Loop(learner), range(1))
    for call in (learner.save, lambda: exercise(learner, range(1, 2)), learner.save):
        with pytest.raises(ArenaError, match="learning diverged"):
            call()


def test_the_clip_is_around_the_weights_that_the_update_begins_with():
    learner = build(lr=0.05)
    reports = exercise(learner, range(4))
    assert [report.metrics["kl"] for report in reports] == pytest.approx([0] * 3, abs=1e-9)


def test_lagging_ppo_solves_a_bandit():
    toy = toys.Bandit(replace(CHOOSING, action_space=Discrete(4)), lambda _, taken: taken == 2)
    learner = build(seat=toy.seat, epochs=4, lr=0.01)
    assert toy.play(Loop(learner), range(1)) < 0.4 < 0.6 < toy.play(Loop(learner), range(20))


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_checkpoint_resumes_with_the_pipeline_turned_the_other_way(pipeline):
    first, second = build(pipeline=pipeline), build(pipeline=not pipeline)
    exercise(first, range(3))
    second.load(first.save())
    rows = random_rows(UNSCALED)
    np.testing.assert_array_equal(
        second.probabilities(rows), toys.frozen(first).probabilities(rows)
    )
    exercise(second, range(3, 4))
    assert weights(second) != weights(first)


def test_only_ppo_and_mappo_lag_and_only_in_pipelined_training(algorithm):
    def lags(**options):
        agent = toys.build(algorithm, **options)
        return type(agent) is not type(toys.build(algorithm))

    assert lags(pipeline=True) == (algorithm in ("ppo", "mappo"))
    assert not lags(pipeline=True, training=False)
    assert isinstance(build(pipeline=False), OnPolicyLearner)
