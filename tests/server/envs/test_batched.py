"""The adapter for batched envs, against the one for single envs and against upstream's loops."""

from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from pettingzoo.test import api_test, parallel_api_test

from marl.errors import ArenaError, InputError, UnsupportedError
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.interface import Actions, EnvConfig, random_actions
from tests.server.envs.playing import assert_same, hosted, outcomes, schedule, toy, upstream


def batched(factory, /, **kwargs):
    return EnvConfig("batched", kwargs, {"batched": f"tests.batched_envs:{factory}"})


@pytest.mark.parametrize("cut_off", [None, 3])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    "env",
    [
        "Counter",
        "Relay",
        "Turns",
        "classic/leduc_holdem-v4",
        "mpe/simple_speaker_listener-v4",
        "Taxi-v4",
    ],
)
def test_an_env_gives_the_same_rows_in_a_batch_as_one_by_one(env, together, cut_off):
    alone = toy(env) if env.isalpha() else EnvConfig(env, fast=False)
    configs = batched("serial", env=env, together=together), alone
    ours, theirs = (hosted(replace(c, max_episode_steps=cut_off), schedule(3, 7)) for c in configs)
    assert sorted(ours) == list(range(7))
    for episode in ours:
        assert_same(ours[episode], theirs[episode])


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("NextStep", "sync"), ("SameStep", "sync"), ("Disabled", "sync"), ("NextStep", "async")],
)
def test_gymnasiums_vector_envs_give_each_seeds_own_episode(mode, kind):
    config, plan = batched("vector", mode=mode, kind=kind), schedule(3, 10)
    single = describe(EnvConfig("CartPole-v1", {"max_episode_steps": 20}))
    assert not describe(config).weak_seeds
    for episode, history in hosted(config, plan).items():
        seed = plan.seeds(np.array([episode])).item()
        assert_same(history, upstream(single, seed, history.actions))


@pytest.mark.parametrize(
    "kwargs",
    [
        *({"mode": mode, "wrapped": True} for mode in ("NextStep", "SameStep", "Disabled")),
        {"kind": "vector_entry_point"},
    ],
    ids=str,
)
def test_a_vector_env_that_resets_by_itself_gives_true_last_observations_and_no_false_steps(kwargs):
    histories = hosted(batched("vector", **kwargs), schedule(4, 30))
    assert len(histories) == 30
    endings = set()
    for history in histories.values():
        first, *rows = history.rows["agent_0"]
        assert abs(first.observation).max() <= 0.05 and first.reward == 0
        env = gymnasium.make("CartPole-v1", max_episode_steps=20)
        env.reset()
        env.unwrapped.state = first.observation.astype(float)
        for row, action in zip(rows, history.actions, strict=True):
            observation, *results, _ = env.step(action["agent_0"])
            np.testing.assert_allclose(row.observation, observation, atol=1e-4)
            assert [row.reward, row.terminated, row.truncated] == results
        endings.add((rows[-1].terminated, rows[-1].truncated))
    assert endings >= {(True, False), (False, True)}


def test_a_step_that_only_resets_pays_nothing():
    for history in hosted(batched("vector", wrapped="shifted"), schedule(3, 9)).values():
        assert history.returns["agent_0"] == len(history.actions) / 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_that_resets_by_itself_refuses_to_cut_off_one_copy(mode):
    config = replace(batched("vector", mode=mode, wrapped=True, limit=500), max_episode_steps=15)
    with pytest.raises(UnsupportedError, match="--max-episode-steps"):
        hosted(config, schedule(8, 80))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_vector_envs_masks_may_be_lists_and_be_missing_at_the_end(mode, copies):
    for history in hosted(batched("listed_masks", mode=mode), schedule(copies, 4)).values():
        masks = [row.mask.tolist() for row in history.rows["agent_0"]]
        assert masks == [[False, True]] * len(history.actions) + [[True, True]]


def test_a_vector_env_keeps_its_masks_and_that_they_are_advice():
    config = batched("vector", env="Taxi-v4", mode="SameStep", wrapped=True, limit=5)
    assert describe(config).seats["agent_0"].advisory_mask
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for history in hosted(config, schedule(2, 5)).values():
        for row in history.rows["agent_0"]:
            assert row.mask.tolist() == taxi.action_mask(row.observation).astype(bool).tolist()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (batched("Clock", fault="transposed"), r"b's observation has the shape \(2, 4\).*\(3, 2\)"),
        (batched("Clock", fault="no rewards"), "`rewards` must be a dict by agent, but is missing"),
        (batched("Clock", fault="column"), r"`rewards` of b has the shape \(3, 1\).*have \(3,\)"),
        (batched("Clock", fault="nan"), "b's reward is NaN"),
        (batched("Clock", fault="lacks"), "`observations` lacks the agent b"),
        (batched("Clock", fault="tuple"), r"step\(\) must return a marl.TimeStep"),
        (batched("Clock", fault="late mask"), "a mask always, or never"),
        (batched("Clock", fault="nobody"), "no agent is `acting`"),
        (batched("Clock", fault="empty mask"), "a must act, but its mask allows no action"),
        (batched("Clock", fault="too few"), "asked for num_envs=3, but has 2"),
        (batched("Clock", num_envs=4), "the match sets num_envs. Give --copies"),
        (batched("Clock", falt=1), "no argument 'falt'. Did you mean 'fault'"),
        (batched("without_num_envs"), "needs a parameter `num_envs`"),
        (batched("vmas_wrapper"), "gymnasium_vec wrapper.*vmas/SCENARIO"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_env_of_the_wrong_shape_is_told_what_was_expected(config, words):
    with pytest.raises(InputError, match=words):
        describe(config)


def test_an_agent_that_has_ended_may_not_be_paid():
    with pytest.raises(ArenaError, match="a got a reward after it was terminated"):
        hosted(batched("Clock", fault="late reward"), schedule())


@pytest.mark.parametrize(("kwargs", "length"), [({}, 7), ({"num_envs": 4}, 4)])
def test_a_factory_of_single_envs_keeps_its_own_num_envs(kwargs, length):
    histories = hosted(batched("plain", **kwargs), schedule(2, 2))
    assert [len(history.actions) for history in histories.values()] == [length, length]


def test_rows_do_not_change_when_the_env_writes_to_its_arrays():
    config = replace(batched("Clock"), grant_info=True)
    results = [result for result, _ in outcomes(config, schedule(2, 4))]
    assert [result.rows["a"].info[0] for result in results[1:4]] == [{"time": t} for t in (1, 2, 3)]
    assert results[-1].finished.infos["a", "time"].tolist() == [3, 3]


def test_a_copy_that_cannot_wait_says_so_when_it_is_made_to():
    config, rng = batched("Clock"), np.random.default_rng(0)
    with closing(open_copies(config, schedule(2, 2))) as copies:
        actions = random_actions(describe(config), copies.start(), rng)
        first = {seat: Actions(copy[:1], action[:1]) for seat, (copy, action) in actions.items()}
        assert copies.step(first).rows["a"].copy.tolist() == [0]
        with pytest.raises(UnsupportedError, match="steps all its copies together"):
            copies.step(actions)


@pytest.mark.filterwarnings("ignore")
def test_one_copy_keeps_pettingzoos_rules():
    hunt = EnvConfig("hunt", factories={"hunt": "examples/batched_env.py:Hunt"})
    parallel_api_test(EnvBuilder.of(hunt).make(), 50)
    api_test(EnvBuilder.of(EnvConfig("openspiel/kuhn_poker")).make(), 50)
