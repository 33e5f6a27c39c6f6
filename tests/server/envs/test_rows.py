"""The rows of envs that were made to be awkward, and the errors of those that break the rules."""

import json
import pickle

import numpy as np
import pytest

from marl import spaces
from marl.errors import ArenaError
from marl.rows import concatenate
from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.columns import json_safe
from marl_server.envs.interface import Actions
from tests.server.envs.playing import hosted, outcomes, schedule, toy
from tests.toy_envs import SPACES, Counter


def all_rows(config, seat, plan=None):
    played = outcomes(config, plan or schedule())
    return concatenate([o.rows[seat] for o, _ in played if seat in o.rows])


def test_a_final_row_keeps_its_observation_though_the_reset_reuses_the_buffer():
    outcome, _ = list(outcomes(toy("Counter", length=1), schedule(2, 4)))[1]
    rows = outcome.rows["agent_0"]
    assert rows.copy.tolist() == [0, 0, 1, 1]
    assert rows.episode.tolist() == [0, 2, 1, 3]
    assert rows.observation.ravel().tolist() == [1, 0, 1, 0]
    assert rows.acts.tolist() == [False, True, False, True]


def test_only_the_copies_that_are_given_actions_step():
    copies = open_copies(toy("Counter"), schedule(3, None))
    copies.start()
    outcome = copies.step({"agent_0": Actions(np.array([1]), np.array([2]))})
    rows = outcome.rows["agent_0"]
    assert (outcome.steps, rows.copy.tolist(), rows.reward.tolist()) == (1, [1], [2.0])


def test_a_long_run_plays_exactly_its_budget_of_episodes():
    assert sorted(hosted(toy("Counter", length=1), schedule(2, 601))) == list(range(601))


@pytest.mark.parametrize("kind", SPACES)
def test_values_of_every_space_reach_the_env_and_return_unchanged(kind):
    assert describe(toy("Echo", space=kind)).seats["agent_0"].action_space == SPACES[kind]
    for history in hosted(toy("Echo", space=kind), schedule(2, 3)).values():
        echoes = [row.observation for row in history.rows["agent_0"][1:]]
        np.testing.assert_equal(echoes, [move["agent_0"] for move in history.actions])


def test_seats_may_die_appear_late_or_never_play():
    (history,) = hosted(toy("Relay"), schedule()).values()
    seen = {name: [row.observation for row in rows] for name, rows in history.rows.items()}
    assert seen == {"0": [0, 1, 2], "1": [0, 1, 2, 3, 4], "2": [2, 3, 4]}
    endings = {name: rows[-1][-2:] for name, rows in history.rows.items()}
    assert endings == {"0": (True, False), "1": (False, True), "2": (False, True)}
    assert history.returns == {
        name: sum(move[name] + 1 for move in history.actions if name in move) for name in "0123"
    }


def test_a_seat_that_is_removed_without_a_word_is_terminated():
    (history,) = hosted(toy("Relay", fault="vanishes"), schedule()).values()
    assert [row.terminated for row in history.rows["1"]] == [False, False, False, True]


def test_turns_need_not_cycle_and_rewards_gather_between_them():
    (history,) = hosted(toy("Turns"), schedule()).values()
    seen = {name: [(r.observation, r.reward) for r in rows] for name, rows in history.rows.items()}
    assert seen == {"a": [(0, 0), (1, 0), (3, 1), (4, 0)], "b": [(2, 2), (4, 1)], "c": [(4, 4)]}
    assert history.actions == [{"a": 1}, {"a": 1}, {"b": 1}, {"a": 1}]


def test_the_final_state_is_read_before_the_dead_steps():
    assert all_rows(toy("Turns", grant_state=True), "b").state.tolist() == [[2], [4]]


def test_a_multi_discrete_mask_is_its_parts_side_by_side():
    assert all_rows(toy("Dials"), "agent_0").mask[0].tolist() == [False, True, True, False, True]


def test_info_is_given_only_if_granted_and_is_json():
    assert all_rows(toy("Counter"), "agent_0").info is None
    infos = all_rows(toy("Counter", grant_info=True), "agent_0").info
    assert infos.dtype == object
    assert (
        json.dumps(infos[:2].tolist()) == '[{}, {"count": 1.0, "note": "text", "history": [1.0]}]'
    )


def test_what_json_cannot_hold_is_made_plain():
    info = {1: (np.nan, np.int8(2), np.True_), "where": range(2)}
    assert json.dumps(json_safe(info)) == '{"1": [null, 2, true], "where": "range(0, 2)"}'


def test_the_numbers_in_the_last_info_are_reported_without_a_grant():
    *_, (outcome, _) = outcomes(toy("Counter"), schedule(2, 2))
    np.testing.assert_equal(outcome.finished.infos, {("agent_0", "count"): [3.0, 3.0]})


def test_observations_are_cast_and_contiguous(monkeypatch):
    strided = np.arange(4, dtype=np.float64)[::4]
    monkeypatch.setattr(Counter, "reset", lambda self, seed: (strided, {}))
    observation = open_copies(toy("Counter"), schedule()).start().rows["agent_0"].observation
    assert observation.dtype == np.float32
    assert observation.flags.c_contiguous and observation.flags.writeable


def test_an_env_that_writes_to_its_action_leaves_ours_alone(monkeypatch):
    def step(self, action):
        action[:] = 2
        return action, 0.0, False, False, {}

    monkeypatch.setattr("tests.toy_envs.Echo.step", step)
    copies, action = open_copies(toy("Echo"), schedule()), spaces.zeros(SPACES["box"], 1)
    copies.start()
    copies.step({"agent_0": Actions(np.array([0]), action)})
    assert not action.any()


def test_no_copy_is_closed_while_others_play(monkeypatch):
    closed = []
    copies = open_copies(toy("Counter", length=1), schedule(2, 3))
    monkeypatch.setattr(Counter, "close", lambda self: closed.append(self))
    copies.start()
    copies.step({"agent_0": Actions(np.array([0, 1]), np.array([0, 0]))})
    assert not closed
    copies.close()
    assert len(closed) == 2


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (toy("Faulty", fault="nan"), "agent_0's reward is NaN"),
        (toy("Faulty", fault="reward list"), "agent_0's reward is [1.0, 2.0], not a number"),
        (toy("Faulty", fault="shape"), "has the shape (2,), but its space is Box(0, inf, (1,)"),
        (toy("Faulty", fault="scalar"), "agent_0's observation has the shape ()"),
        (toy("Faulty", fault="no observation"), "gave agent_0 no observation"),
        (toy("Faulty", fault="late mask"), "has an action_mask, but reset() gave none"),
        (toy("Faulty", fault="old api"), "step() must return"),
        (toy("Dials", second=[0, 0, 0]), "agent_0 must act, but its action_mask allows no action"),
        (toy("Dials", second=[1]), "action_mask has 3 entries, but MultiDiscrete([2 3]) needs 5"),
        (toy("Relay", fault="pays the dead"), "0 got the reward 5.0 after it was terminated"),
        (toy("Relay", fault="revives"), "0 came back"),
        (toy("Relay", fault="stranger"), "9 is not among its possible_agents"),
    ],
)
def test_a_broken_rule_is_named_in_one_line(config, complaint):
    with pytest.raises(ArenaError, match=r"^env 'toy', episode 0: .*\Z") as caught:
        hosted(config, schedule())
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "observation", "complaint"),
    [
        ("text", "too long", "observation is 'too long', but its space is Text(1, 5)"),
        (
            "dict",
            {"position": [0, 0]},
            "observation is {'position': [0, 0]}, but its space is Dict",
        ),
        ("tuple", (0, ([0, 1, 0], [0])), "observation/1/0 has the shape (3,)"),
        ("box", "word", "observation is 'word'"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(monkeypatch, kind, observation, complaint):
    monkeypatch.setattr("tests.toy_envs.Echo.reset", lambda self, seed: (observation, {}))
    with pytest.raises(ArenaError) as caught:
        hosted(toy("Echo", space=kind), schedule())
    assert complaint in str(caught.value)


def test_an_envs_own_error_comes_with_its_own_traceback():
    with pytest.raises(ArenaError) as caught:
        hosted(toy("Faulty"), schedule())
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert message.startswith("env 'toy', episode 0")
    assert message.endswith("RuntimeError: the toy broke")
    assert "toy_envs.py" in message and "marl_server" not in message
