"""Envs with odd habits get the right result, or a warning that gives the reason."""

import re
from dataclasses import replace

import mpe2
import numpy as np
import pytest

from marl.errors import ArenaError
from marl_server.envs import catalogue, isolation
from marl_server.envs.catalogue import describe
from marl_server.envs.fast.mpe import Spread
from marl_server.envs.interface import ENDLESS_STEPS, EnvConfig
from tests import odd_envs
from tests.odd_envs import APIS, SEAT
from tests.server.envs.playing import assert_same, hosted, outcomes, schedule

every_api = pytest.mark.parametrize("api", APIS)


def odd(name, api=None, **kwargs):
    if api:
        name, kwargs = "in_api", {"name": name, "api": api, **kwargs}
    return EnvConfig("odd", kwargs, {"odd": f"tests.odd_envs:{name}"})


def warnings(config, copies=2, episodes=4):
    *_, (last, _) = outcomes(config, schedule(copies, episodes))
    return list(last.warnings.values())


def returns(config, copies=2, episodes=4):
    return [history.returns for history in hosted(config, schedule(copies, episodes)).values()]


def shown(config, copies, episodes=4):
    played = hosted(config, schedule(copies, episodes))
    return [[row.observation.tolist() for row in played[k].rows[SEAT]] for k in range(episodes)]


@every_api
@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ("fraction", "[1] is 0.25, and the cast to Box(0, 1, (2,), uint8) loses that value"),
        ("wrapped", "[1] is 300, and the cast to Box(0, 255, (2,), uint8) loses that value"),
        ("half choice", " is 1.5, and the cast to Discrete(3) loses that value: agents see 1."),
        ("timestamp", "[0] is 1700000001.0, and the cast to Box(0, 2e+09, (1,), float32) loses"),
        ("nan", "[1] is NaN"),
        ("infinity", "/x[0] is -inf"),
        ("no such choice", " is 4, outside Discrete(3, start=1)"),
        ("no such part", "[0] is 2, outside MultiDiscrete([2 3])"),
        ("no such bit", "[1] is 2, outside MultiBinary(2)"),
    ],
)
def test_a_value_that_changes_or_is_invalid_is_named_once(api, value, fault):
    (warning,) = warnings(odd("Odd", api, value=value))
    assert warning.startswith(f"env 'odd', episode 0: agent_0's observation{fault}")


@pytest.mark.parametrize("value", ["out of bounds", "whole floats"])
def test_a_box_value_out_of_bounds_or_rounded_to_float32_is_no_fault(value):
    assert warnings(odd("Odd", value=value)) == []


@every_api
def test_a_missing_last_observation_lies_within_its_space(api):
    config = odd("Vanishing", api)
    rows = hosted(config, schedule())[0].rows[SEAT]
    assert ([row.observation for row in rows], warnings(config)) == ([2, 2, 2, 1], [])


@every_api
@pytest.mark.parametrize("wrapped", [False, True])
def test_copies_of_a_shared_instance_are_made_independent(api, wrapped):
    config = odd("the_one", api, wrapped=wrapped)
    assert returns(config, copies=3, episodes=7) == [{SEAT: 10}] * 7
    (warning,) = warnings(config)
    assert "returns the same instance each time" in warning


def test_a_shared_instance_that_cannot_be_copied_is_refused_unless_it_plays_alone():
    with pytest.raises(ArenaError, match=r"same instance each time, which cannot be copied"):
        returns(odd("locked"))
    assert returns(odd("locked"), copies=1) == [{SEAT: 10}] * 4


@pytest.mark.parametrize("trial", [2, 1_000])
@pytest.mark.parametrize("source", ["random", "numpy", "torch", "generator", "legacy", "python"])
def test_a_global_generator_gives_the_same_episodes_whatever_the_copies(source, trial, monkeypatch):
    import torch  # noqa: F401  (An env that uses it has imported it by the time it is built.)

    monkeypatch.setattr(isolation, "_TRIAL_STEPS", trial)
    alone = shown(odd("Dice", "aec", source=source), copies=1)
    assert alone == shown(odd("Dice", "parallel", source=source), copies=3)
    assert len({str(episode) for episode in alone}) == 4


def test_an_env_that_seeds_a_global_generator_plays_as_in_a_loop_of_its_own():
    env, seeds = odd_envs.Dice("numpy", seeds=True), schedule().seeds(np.arange(4)).tolist()
    upstream = [
        [env.reset(seed)[0].tolist(), *(env.step(0)[0].tolist() for _ in range(3))]
        for seed in seeds
    ]
    assert shown(odd("Dice", source="numpy", seeds=True), copies=4) == upstream


def test_a_global_generator_that_is_first_used_late_is_named(monkeypatch):
    monkeypatch.setattr(isolation, "_TRIAL_STEPS", 2)
    (warning,) = warnings(odd("Dice", source="numpy", first=5, length=12))
    assert "the global generator numpy.random" in warning


@every_api
@pytest.mark.parametrize(
    ("wrapper", "named"),
    [("observation", "NormalizeObservation"), ("reward", "NormalizeReward"), ("own", "Centred")],
)
def test_a_wrappers_running_statistics_are_named(api, wrapper, named):
    (warning,) = warnings(odd("normalised", api, wrapper=wrapper))
    assert f"{named} keeps running statistics" in warning
    assert "not saved with a run" in warning


def test_statistics_that_are_frozen_are_no_fault():
    assert warnings(odd("normalised", wrapper="observation", frozen=True)) == []


def test_a_class_attribute_that_copies_share_is_named():
    (warning,) = warnings(odd("Communal"))
    assert "the class attribute Communal.position changes in play" in warning
    assert warnings(odd("Communal"), copies=1) == []


@pytest.mark.parametrize(
    ("is_global", "named"), [(True, "global LEDGER"), (False, "attribute held")]
)
def test_an_object_that_copies_share_and_change_is_named(is_global, named):
    (warning,) = warnings(odd("Borrower", is_global=is_global))
    assert f"the {named} changes in play" in warning


def test_a_generator_with_a_fixed_seed_is_named_only_if_play_draws_from_it():
    (warning,) = warnings(odd("Stubborn"))
    assert "its generator rng gives every copy the same numbers" in warning
    assert warnings(odd("Stubborn", layout=True)) == []


def test_a_global_generator_does_not_repeat_one_that_has_the_episodes_seed():
    assert returns(odd("Guesser")) == [{SEAT: 0}] * 4


def test_an_action_masks_method_may_allow_nothing_and_fail_once_the_episode_is_over():
    rows = hosted(odd("Cornered"), schedule())[0].rows[SEAT]
    assert [row.mask.tolist() for row in rows] == [[1, 0], [1, 1], [0, 1], [1, 1]]
    (warning,) = warnings(odd("Cornered"))
    assert "action_masks() gives agent_0 no action" in warning


def by_last(env):
    totals = dict.fromkeys(env.possible_agents, 0)
    env.reset()
    for agent in env.agent_iter():
        _, reward, terminated, _, _ = env.last()
        totals[agent] += reward
        env.step(None if terminated else 0)
    return totals


@pytest.mark.parametrize(
    ("name", "habit", "paid", "warns"),
    [
        ("Wages", "proper", (3, 6), False),
        ("Wages", "last alone", (3, 6), False),
        ("Wages", "stale", (3, 6), True),
        ("Wages", "signing bonus", (3, 16), True),
        ("Wages", "severance", (3, 16), True),
        ("OwnLast", "proper", (15, 30), True),
    ],
)
def test_an_aec_envs_returns_are_those_of_its_own_loop(name, habit, paid, warns):
    expected = dict(zip("ab", paid, strict=True))
    assert by_last(getattr(odd_envs, name)(habit)) == expected
    history = hosted(odd(name, habit=habit), schedule())[0]
    by_rows = {seat: sum(row.reward for row in rows) for seat, rows in history.rows.items()}
    assert history.returns == by_rows == expected
    assert ["last() is used" in text for text in warnings(odd(name, habit=habit))] == [True] * warns


@pytest.mark.parametrize(("habit", "by_loop"), [("never fed", 0), ("never cleared", 6)])
def test_where_last_is_broken_rewards_count_and_the_difference_is_named(habit, by_loop):
    assert by_last(odd_envs.Wages(habit))["a"] == by_loop
    assert returns(odd("Wages", habit=habit)) == [{"a": 3, "b": 6}] * 4
    (warning,) = warnings(odd("Wages", habit=habit))
    assert f"a's return is {by_loop} by last() and 3 by `rewards`, and `rewards` is used" in warning


@every_api
@pytest.mark.parametrize(("length", "ending"), [(None, (False, True)), (5, (True, False))])
def test_max_episode_steps_truncates_an_episode_that_has_not_ended(api, length, ending):
    config = replace(odd("Short", api, length=length), max_episode_steps=5)
    for history in hosted(config, schedule(2, 4)).values():
        last = history.rows[SEAT][-1]
        assert (history.returns, last.observation[0], last[3:]) == ({SEAT: 5}, 5, ending)


@pytest.mark.parametrize("habit", ["proper", "last alone"])
def test_a_cut_gives_every_seat_of_a_turn_based_env_its_final_row_and_its_pay(habit):
    config = replace(odd("Wages", habit=habit, rounds=99), max_episode_steps=4)
    history = hosted(config, schedule())[0]
    assert history.returns == {"a": 2, "b": 4}
    for rows in history.rows.values():
        assert [row.truncated for row in rows] == [False, False, True]


@pytest.mark.parametrize("id", ["CartPole-v1", "classic/tictactoe-v3", "mpe/simple_spread-v4"])
def test_a_fast_form_is_cut_as_its_upstream_env_is(id):
    config, plan = EnvConfig(id, max_episode_steps=6), schedule(4, 12)
    fast, upstream = hosted(config, plan), hosted(replace(config, fast=False), plan)
    assert max(len(history.actions) for history in fast.values()) == 6
    for episode, history in fast.items():
        for seat, rows in history.rows.items():
            assert [row[3:] for row in rows] == [row[3:] for row in upstream[episode].rows[seat]]
        if id.startswith("classic"):
            assert_same(history, upstream[episode])


def test_a_very_long_episode_names_the_flag_unless_there_is_a_time_limit():
    config = odd("Short", length=ENDLESS_STEPS + 1)
    (warning,) = warnings(config, copies=1, episodes=1)
    assert "episode 0: it has not ended after 10,000 steps" in warning
    assert "--max-episode-steps" in warning
    assert not describe(config).has_time_limit
    for id in ("CartPole-v1", "mpe/simple-v3", "classic/rps-v2"):
        assert describe(EnvConfig(id)).has_time_limit


@pytest.mark.parametrize(
    "config",
    [
        *(odd("Fussy", api) for api in APIS),
        *(odd("FussyPair", form=form) for form in ("argument", "dict", "list")),
    ],
)
def test_an_action_masks_method_gives_the_masks(config):
    assert all(seat.masked for seat in describe(config).seats.values())
    assert len(returns(config, episodes=10)) == 10  # An illegal action would raise.
    assert warnings(config) == []


def test_an_action_masks_method_that_does_not_fit_is_named_and_left_out():
    assert not describe(odd("Misfit")).seats[SEAT].masked
    (warning,) = warnings(odd("Misfit"))
    assert "action_masks() is not used" in warning


def test_a_fast_form_that_differs_from_an_untested_version_steps_aside_and_says_so(monkeypatch):
    advance = Spread.advance

    def generous(self, state, actions):
        reward, terminated = advance(self, state, actions)
        return reward + 0.01, terminated

    monkeypatch.setattr(Spread, "advance", generous)
    monkeypatch.setattr(mpe2, "__version__", "98.0.0")
    config = EnvConfig("mpe/simple_spread-v4")
    assert not describe(config).fast
    (warning,) = warnings(config)
    assert re.search(
        "does not match .*mpe2 98.0.0: agent_0's reward differs after 1 steps", warning
    )
    assert catalogue._compare_with_upstream.cache_info().hits
