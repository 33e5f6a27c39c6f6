"""Seats as single-agent envs."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pettingzoo
import pytest
from gymnasium.vector import AutoresetMode

import marl
from marl.agent import RandomAgent
from marl_client import seats

TICTACTOE = "classic/tictactoe-v3"


def lowest(observation, mask):
    return mask.argmax()


@pytest.fixture
def beside(client):
    """Plays other seats on threads, until the match ends."""
    with ThreadPoolExecutor() as pool:
        yield lambda agent, seat: pool.submit(client.play, agent, "m", seat)


@pytest.mark.parametrize(("seat", "other", "reward"), [(1, 2, 1), (2, 1, -1)])
def test_a_seat_sees_what_upstream_shows_it_and_the_loser_its_loss(
    client, beside, seat, other, reward
):
    client.create_match(TICTACTOE, name="m")
    beside(lowest, f"player_{other}")
    upstream, expected = pettingzoo.make("aec", TICTACTOE), []
    upstream.reset()
    while not any(upstream.terminations.values()):
        observation = upstream.observe(upstream.agent_selection)
        if upstream.agent_selection == f"player_{seat}":
            expected.append(observation["observation"].tolist())
        upstream.step(observation["action_mask"].argmax())

    with client.seat("m", f"player_{seat}") as env:
        for _ in range(2):
            (observation, _), seen, rewards, done = env.reset(), [], [], False
            while not done:
                assert observation in env.observation_space
                seen.append(observation["observation"].tolist())
                observation, earned, done, _, _ = env.step(env.action_masks().argmax())
                rewards.append(earned)
            assert seen == expected
            assert rewards == [0] * (len(seen) - 1) + [reward]


def test_reset_resigns_and_a_wrong_action_leaves_the_move_open(client, beside):
    client.create_match(TICTACTOE, name="m")
    beside(lowest, "player_2")
    with client.seat("m", "player_1") as env:
        with pytest.raises(marl.InputError, match="reset"):
            env.step(0)
        env.reset()
        env.step(4)
        with pytest.raises(marl.InputError, match="action 4 is masked"):
            env.step(4)
        assert env.step(8)[0]["observation"].sum() == 4
        assert env.reset()[0]["observation"].sum() == 0


def test_a_seat_is_truncated_by_the_budget_and_lets_the_match_finish(client, beside):
    client.create_match(TICTACTOE, name="m", steps=2)
    other = beside(lowest, "player_2")
    with client.seat("m", "player_1") as env:
        env.reset()
        env.step(4)
        assert env.step(8)[2:4] == (False, True)
        assert other.result()
        with pytest.raises(marl.ArenaError, match="has ended: it reached its budget"):
            env.reset()


@pytest.mark.parametrize(("budget", "moves"), [({"episodes": 1}, 4), ({"steps": 2}, 1)])
def test_a_seat_that_is_closed_at_the_budget_lets_the_match_finish(client, beside, budget, moves):
    client.create_match(TICTACTOE, name="m", **budget)
    other = beside(lowest, "player_2")
    with client.seat("m", "player_1") as env:
        env.reset()
        for _ in range(moves):
            env.step(env.action_masks().argmax())
    assert other.result()


def test_a_step_on_which_the_env_fails_is_truncated_and_the_seat_plays_on(client, beside):
    client.create_match("Brittle", name="m")
    beside(RandomAgent, "unit_[12]")
    with client.seat("m", "unit_0") as env:
        env.reset()
        assert env.step(4)[1:4] == (0, False, True)
        env.reset()
        assert [env.step(1)[1:3] for _ in range(3)] == [(1, False), (1, False), (1, True)]


def test_a_copy_of_a_vector_that_fails_is_truncated_and_the_rest_play_on(client, beside):
    client.create_match("Brittle", name="m", copies=2)
    moves = itertools.chain([4], itertools.repeat(0))
    beside(lambda observation, mask: next(moves), "unit_[01]")
    with contextlib.closing(client.seat_vector("m", "unit_2")) as envs:
        envs.reset()
        *_, truncated, infos = envs.step(np.ones(2, int))
        assert (truncated.tolist(), infos["final_obs"][0]) == ([True, False], 2)
        endings = [envs.step(np.ones(2, int))[2].tolist() for _ in range(3)]
    assert endings == [[False, False], [False, True], [True, False]]


def test_a_seat_that_waits_names_the_seat_that_it_waits_for(client, beside, monkeypatch):
    monkeypatch.setattr(seats, "WARN_SECONDS", 0.1)
    said = []

    def warn(message, **_):
        said.append(message)
        if len(said) == 1:
            beside(lowest, "player_1")

    monkeypatch.setattr(seats.warnings, "warn", warn)
    client.create_match(TICTACTOE, name="m")
    with client.seat("m", "player_2") as env:
        env.reset()
    assert "player_2 has waited 0.1 s for player_1 in match 'm'" in said[0]


def test_a_vector_has_every_copy_in_each_step_of_a_turn_based_game(client, beside):
    client.create_match(TICTACTOE, name="m", copies=5)
    beside(RandomAgent, "player_1")
    envs, endings = client.seat_vector("m", "player_2"), []
    observation, _ = envs.reset()
    for step in range(40):
        if step == 17:
            observation, _ = envs.reset()
            assert observation["observation"].sum(axis=(1, 2, 3)).tolist() == [1] * 5
        marks = observation["observation"].sum(axis=(1, 2, 3))
        observation, reward, done, _, infos = envs.step(envs.action_masks().argmax(axis=1))
        assert observation in envs.observation_space
        assert (
            observation["observation"].sum(axis=(1, 2, 3)) == np.where(done, 1, marks + 2)
        ).all()
        assert not reward[~done].any()
        for copy in np.flatnonzero(done):
            final = infos["final_obs"][copy]["observation"].sum()
            assert final == marks[copy] + (1 if reward[copy] == 1 else 2)
            endings.append(reward[copy])
    envs.close()
    assert {-1, 1} <= set(endings)


def test_two_vectors_share_a_parallel_match_but_not_a_turn_based_one(client):
    client.create_match("mpe/simple_spread-v4", name="m", kwargs={"N": 2}, copies=3)
    truncations, both = {}, threading.Barrier(2)

    def run(seat):
        envs = client.seat_vector("m", seat)
        envs.reset()
        truncations[seat] = [envs.step(np.ones(3, int))[3].sum() for _ in range(26)]
        both.wait()
        envs.close()

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, ["agent_0", "agent_1"]))
    assert truncations == dict.fromkeys(["agent_0", "agent_1"], [0] * 24 + [3, 0])

    client.delete_match("m")
    client.create_match(TICTACTOE, name="m", copies=2)
    with pytest.raises(marl.InputError, match=r"has 2 copies\. Use seat_vector"):
        client.seat("m", "player_1")
    first = client.seat_vector("m", "player_1")
    with pytest.raises(marl.InputError, match="only one player that joins `whole`"):
        client.seat_vector("m", "player_2")
    first.close()


def test_a_vector_resets_only_the_copies_in_its_reset_mask(client, beside):
    client.create_match("mpe/simple_spread-v4", name="m", kwargs={"N": 2}, copies=3)
    beside(RandomAgent, "agent_1")
    with contextlib.closing(client.seat_vector("m", "agent_0")) as env:
        assert env.metadata["autoreset_mode"] is env.autoreset_mode is AutoresetMode.SAME_STEP
        env.reset()
        before, *_ = env.step(np.ones(3, int))
        for chosen in ([True, False, False], [True, False, True]):
            after, _ = env.reset(options={"reset_mask": np.array(chosen)})
        np.testing.assert_array_equal(after[1], before[1])
        assert after[:, :2].any(axis=1).tolist() == [False, True, False]  # The velocities.
        ends = [env.step(np.ones(3, int))[3].tolist() for _ in range(25)]
        assert ends[-2:] == [[False, True, False], [True, False, True]]
        with pytest.raises(marl.InputError, match="reset_mask must be 3 booleans"):
            env.reset(options={"reset_mask": np.array([0, 1])})


def test_a_turn_based_vector_keeps_the_boards_that_it_does_not_reset(client, beside):
    client.create_match(TICTACTOE, name="m", copies=2)
    beside(lowest, "player_2")
    with contextlib.closing(client.seat_vector("m", "player_1")) as env:
        env.reset()
        env.step(np.array([4, 4]))
        boards = env.reset(options={"reset_mask": np.array([False, True])})[0]["observation"]
        assert boards.sum(axis=(1, 2, 3)).tolist() == [2, 0]
        assert env.step(np.array([8, 8]))[0]["observation"].sum(axis=(1, 2, 3)).tolist() == [4, 2]


def test_a_partial_reset_that_cannot_be_honoured_is_refused_and_changes_nothing(client, beside):
    class Learner(RandomAgent):
        lessons = marl.LessonRequest()

    client.create_match("mpe/simple_spread-v4", name="m", kwargs={"N": 2}, copies=2)
    beside(Learner, "agent_1")
    with contextlib.closing(client.seat_vector("m", "agent_0")) as env:
        env.reset()
        env.step(np.ones(2, int))
        with pytest.raises(marl.InputError, match="in a team that has no table"):
            env.reset(options={"reset_mask": np.array([True, False])})
        assert [env.step(np.ones(2, int))[3].all() for _ in range(24)][-1]
