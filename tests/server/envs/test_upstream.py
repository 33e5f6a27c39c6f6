"""Hosted envs against the same envs played by upstream's own loops."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.interface import EnvConfig, EpisodeSchedule
from marl_server.envs.registry import all_entries
from tests.server.envs.playing import (
    assert_same,
    hosted,
    outcomes,
    schedule,
    skip_if_no_wheel,
    upstream,
)

adapted = partial(EnvConfig, fast=False)
"""A config for the upstream env itself, even where it has a fast form."""
FAMILIES = ("classic/", "butterfly/", "sisl/", "mpe/")
SHORTER = {
    "butterfly/cooperative_pong-v6": {"max_cycles": 12},
    "butterfly/knights_archers_zombies-v11": {"max_cycles": 60, "spawn_delay": 3},
    "butterfly/pistonball-v6": {"max_cycles": 6, "n_pistons": 5},
    "classic/go-v6": {"board_size": 5},
    "sisl/multiwalker-v10": {"max_cycles": 40},
    "sisl/pursuit-v6": {"max_cycles": 6},
}
CASES = [
    *(
        (id, SHORTER.get(id, {"max_cycles": 8} if api == "parallel" else {}))
        for id, api in sorted((id, entry.api) for id, entry in all_entries().items())
        if id.startswith(FAMILIES)
    ),
    ("classic/hanabi-v5", {"players": 4, "hand_size": 4}),
    ("classic/texas_holdem-v4", {"num_players": 4}),
    ("classic/texas_holdem_no_limit-v6", {"num_players": 3}),
    ("mpe/simple_spread-v4", {"N": 2, "continuous_actions": True}),
    ("Acrobot-v1", {"max_episode_steps": 20}),
    ("Blackjack-v1", {}),
    ("CartPole-v1", {}),
    ("FrozenLake-v1", {}),
    ("LunarLander-v3", {}),
    ("Pendulum-v1", {"max_episode_steps": 20}),
    ("Taxi-v4", {"max_episode_steps": 20}),
]


def check_against_upstream(config, plan):
    skip_if_no_wheel(config.id)
    env = describe(config)
    histories = hosted(config, plan)
    assert sorted(histories) == list(range(plan.episodes))
    for episode, seed in enumerate(plan.seeds(np.arange(plan.episodes)).tolist()):
        assert_same(histories[episode], upstream(env, seed, histories[episode].actions))
    return histories


@pytest.mark.parametrize(("id", "kwargs"), CASES, ids=[id for id, _ in CASES])
def test_every_row_is_what_a_new_upstream_env_gives(id, kwargs):
    check_against_upstream(adapted(id, kwargs), schedule(copies=2, episodes=3))


@pytest.mark.parametrize(
    ("id", "kwargs"),
    [
        ("butterfly/knights_archers_zombies-v11", {"spawn_delay": 2, "max_zombies": 30}),
        ("sisl/multiwalker-v10", {"terminate_on_fall": False, "max_cycles": 150}),
    ],
)
def test_a_seat_that_dies_early_gets_its_final_row_then(id, kwargs):
    histories = check_against_upstream(adapted(id, kwargs), schedule(episodes=3))
    assert any(len(set(map(len, history.rows.values()))) > 1 for history in histories.values())


def test_an_env_that_remembers_earlier_episodes_is_built_anew():
    config = adapted("BipedalWalker-v3", {"max_episode_steps": 300})
    check_against_upstream(config, schedule(episodes=6))


def test_a_leduc_seat_that_never_moved_gets_one_final_row_with_its_winnings():
    histories = check_against_upstream(adapted("classic/leduc_holdem-v4"), schedule(4, 24))
    idle = [rows for h in histories.values() for rows in h.rows.values() if len(rows) == 1]
    assert idle
    assert all(row.terminated and row.reward > 0 for (row,) in idle)


def test_loser_receives_the_reward_from_the_winners_move():
    (game,) = hosted(adapted("classic/connect_four-v3"), schedule()).values()
    (winner,) = game.actions[-1]
    finals = {name: rows[-1].reward for name, rows in game.rows.items()}
    assert finals == {name: 1 if name == winner else -1 for name in game.rows}


@pytest.mark.parametrize("id", ["CartPole-v1", "classic/leduc_holdem-v4", "mpe/simple_push-v3"])
def test_episodes_are_the_same_whatever_the_copies_and_workers(id):
    alone = hosted(adapted(id), schedule(copies=1, episodes=7))
    shared = {}
    for first in ([0], [1, 2]):
        shared |= hosted(adapted(id), EpisodeSchedule(7, 3, np.array(first), 7))
    assert alone.keys() == shared.keys()
    for episode, history in alone.items():
        assert_same(history, shared[episode])


def test_a_resumed_copy_begins_at_its_own_first_episode():
    config = adapted("CartPole-v1")
    resumed = hosted(config, EpisodeSchedule(7, 3, np.array([6, 1, 11]), 8))
    assert sorted(resumed) == [1, 4, 6, 7]
    assert_same(resumed[6], hosted(config, schedule(episodes=7))[6])


@pytest.mark.parametrize("id", ["butterfly/cooperative_pong-v6", "butterfly/pistonball-v6"])
def test_pictures_are_not_frozen(id):
    (history,) = hosted(adapted(id, SHORTER[id]), schedule()).values()
    assert any(
        (rows[1].observation != rows[-1].observation).any() for rows in history.rows.values()
    )


def test_the_state_is_given_only_if_granted_and_present():
    def opening(id, grant):
        with closing(open_copies(adapted(id, grant_state=grant), schedule())) as copies:
            return list(copies.start().rows.values())

    rows = opening("mpe/simple_spread-v4", grant=True)
    everything = np.concatenate([seat.observation for seat in rows], axis=1)
    assert all(np.array_equal(seat.state, everything) for seat in rows)
    assert opening("mpe/simple_spread-v4", grant=False)[0].state is None
    assert opening("classic/tictactoe-v3", grant=True)[0].state is None


def test_no_two_episodes_or_matches_begin_alike():
    def openings(seed):
        outcome, _ = next(outcomes(adapted("CartPole-v1"), schedule(4, 4, seed)))
        return outcome.rows["agent_0"].observation

    assert len(np.unique(np.concatenate([openings(0), openings(1)]), axis=0)) == 8
