"""Sequences, the global state and stacked vectors in lessons, from a server on a socket."""

import itertools

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import marl_client
import marl_server
from marl import ArenaError, Decision, InputError, LessonRequest, Report, View
from marl.agent import RandomAgent
from marl.errors import LimitError
from marl.spaces import unstack
from tests.client.test_rejoining import relay
from tests.server.toys import ENVS
from tests.toy_envs import SPACES


def learner(view=None, **wishes):
    """An agent that keeps its transitions and its lessons."""

    class Keeper(RandomAgent):
        lessons = LessonRequest(**{"batch_size": 8, "warmup": 0, "capacity": 100} | wishes)

        def __init__(self, setup):
            super().__init__(setup)
            self.view, self.remembered, self.learned = view, [], []

        def remember(self, transitions):
            self.remembered.append(transitions)

        def learn(self, lesson):
            self.learned.append(lesson)

    return Keeper


def sequences(lessons, read):
    """The distinct sequences of a value, with None for padding."""
    found = set()
    for lesson in lessons:
        values = read(lesson).reshape(lesson.valid.shape)
        assert not values[~lesson.valid].any()
        found |= set(map(tuple, np.where(lesson.valid, values, None)))
    return found


def test_a_sequence_is_one_seats_own_moves_in_a_turn_based_game(client):
    client.create_match("Turns", name="m", copies=3, workers=1, episodes=12)
    learned = client.play(learner(sequence_length=2, burn_in=1), "m").learned
    assert {lesson.valid.shape for lesson in learned} == {(8, 3)}
    seen = sequences(learned, lambda lesson: lesson.transitions.next_observation)
    whole = {(None, 1, 3), (1, 3, 4), (3, 4, None), (None, 4, None)}  # The last is b's one move.
    assert seen == whole | {(None, 1, None), (1, 3, None)}  # The newest rows have no successor yet.
    for column in "seat", "copy", "episode":
        for steps in sequences(learned, lambda x, column=column: getattr(x.transitions, column)):
            assert len(set(steps) - {None}) == 1


def test_a_joint_sequence_has_the_state_and_goes_on_past_a_seats_death(client):
    client.create_match("Relay", name="m", copies=2, workers=1, episodes=8, grant_state=True)
    wishes = {"joint": True, "state": True, "sequence_length": 4, "warmup": 8}
    learned = client.play(learner(**wishes), "m").learned
    for lesson in learned:
        own, valid = lesson.transitions, lesson.valid.ravel()
        assert (own.state.dtype, own.state.shape) == (np.int32, (32, 1))
        assert (own.state[:, 0] == lesson.joint["1"].observation).all()
        assert (own.next_state[:, 0] == (own.state[:, 0] + 1) * valid).all()
    seats = np.array([1, 10, 100, 1000])
    present = sequences(learned, lambda lesson: seats @ list(lesson.present.values()))
    assert {steps for steps in present if None not in steps} == {(11, 11, 110, 110)}


def test_a_sequence_ends_where_its_episode_was_given_up(client):
    class Quitter(learner(sequence_length=4, warmup=6)):
        def act(self, rows):
            return Decision(super().act(rows), resign=rows.move == 2)

    client.create_match("Counter", name="m", kwargs={"length": 5}, episodes=9)
    seen = sequences(client.play(Quitter, "m").learned, lambda x: x.transitions.next_observation)
    assert seen == {(1, 2, None, None), (2, None, None, None), (1, None, None, None)}


def test_a_sequence_is_drawn_by_the_priority_of_its_first_step_after_the_burn_in(client):
    class Picky(learner(sequence_length=2, burn_in=1, priority_exponent=1, batch_size=64)):
        def learn(self, lesson):
            assert lesson.probabilities.shape == (64,)
            return Report(priorities=1 + lesson.transitions.move.reshape(64, 3)[:, 1])

    client.create_match("Counter", name="m", steps=30)
    client.play(Picky, "m")
    rows = client.table("m/agent_0").sample(200, seed=0)
    early = rows.ids < 6
    assert set(rows["move"][early]) == {0, 1, 2}
    assert np.ptp(rows.probabilities[early] / (1 + rows["move"][early])) < 1e-9


def test_sequences_are_the_same_however_often_the_connection_is_cut(server, client):
    def learned(through):
        client.create_match("Dice", name="m", copies=2, workers=1, steps=80)
        lessons = through.play(learner(sequence_length=3, burn_in=2, capacity=9), "m").learned
        return [(x.valid.tolist(), x.transitions.reward.tolist()) for x in lessons]

    with (
        relay(server.address, itertools.repeat(40_000)) as (address, cuts),
        marl_client.connect(address) as cut_off,
    ):
        broken = learned(cut_off)
    client.delete_match("m")
    assert broken == learned(client) and len(cuts) > 2


@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"text"}))
def test_stacked_observations_are_the_same_in_lessons_as_when_they_were_seen(client, name):
    client.create_match("Echo", name="m", kwargs={"space": name}, episodes=1)
    agent = client.play(learner(View(frames=2)), "m")
    space = agent.view.seat(agent.setup.seat).observation_space
    for lesson in agent.learned:
        for row, move in enumerate(lesson.transitions.move):
            drawn, seen = lesson.transitions[row : row + 1], agent.remembered[move]
            assert data_equivalence(drawn.observation, seen.observation, exact=True)
            assert data_equivalence(drawn.next_observation, seen.next_observation, exact=True)
    assert all(unstack(space, some.observation)[0] in space for some in agent.remembered)


def test_rows_that_a_client_adds_to_a_teams_table_come_back_as_they_were(client):
    client.create_match("Counter", name="m", steps=6)
    client.play(learner(View(frames=3), sequence_length=2, capacity=8), "m")
    table = client.table("m/agent_0")
    rows = dict(table.sample(5))
    rows["observation"], rows["next_observation"] = np.float32(np.arange(30).reshape(2, 5, 3))
    table.remember(rows)
    drawn = table.sample(200, seed=0)
    assert set(drawn.ids) == set(range(3, 11)) and drawn.keys() == rows.keys()
    own = drawn.ids >= 6
    for name, column in rows.items():
        assert np.array_equal(drawn[name][own], column[drawn.ids[own] - 6])
    assert drawn["observation"][drawn.ids == 5][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("env", "wishes", "error", "reason"),
    [
        ("Relay", {"sequence_length": 4, "n_step": 3}, InputError, "need n_step=1, not 3"),
        ("Relay", {"burn_in": 4}, InputError, "burn_in=4 without a sequence_length"),
        ("Relay", {"sequence_length": -1}, InputError, "not a valid request"),
        ("Relay", {"sequence_length": 2**32 - 1, "burn_in": 9}, InputError, "at most 10,000"),
        ("Relay", {"sequence_length": 9999, "batch_size": 10**5}, LimitError, "lesson_bytes"),
        ("Relay", {"state": True}, InputError, "only a joint table"),
        ("Relay", {"state": True, "joint": True}, InputError, "Add --grant-state"),
        ("Counter", {"state": True, "joint": True}, InputError, "and Counter has none"),
    ],
)
def test_lessons_that_cannot_be_given_are_refused_at_once(client, env, wishes, error, reason):
    client.create_match(env, name="m", steps=4)
    with pytest.raises(error, match=reason):
        client.play(learner(**wishes), "m")


def test_a_full_table_takes_as_many_whole_rows_again_in_the_memory_of_whole_rows():
    server = marl_server.serve(envs=ENVS)
    with server, marl_client.connect(server.address) as client:
        client.create_match("Counter", name="m", kwargs={"length": 100}, steps=150)
        client.play(learner(rate=0), "m")
        buffer = server._state.tables.get("m/agent_0").buffer
        rows = buffer.sample(buffer.capacity, np.random.default_rng(0)).columns
        client.table("m/agent_0").remember(rows)
        assert buffer.full_bytes <= buffer.capacity * (buffer.row_bytes + 8)


def test_a_table_that_short_episodes_take_past_the_limit_ends_its_match_and_says_why():
    server = marl_server.serve(envs=ENVS, limits={"table_bytes": 5_500})
    with server, marl_client.connect(server.address) as client:
        client.create_match("Counter", name="long", kwargs={"length": 100}, steps=150)
        client.play(learner(rate=0), "long")
        client.delete_match("long")
        client.create_match("Counter", name="short", kwargs={"length": 1}, steps=150)
        with pytest.raises(ArenaError, match=r"last observations .* limit table_bytes"):
            client.play(learner(rate=0), "short")
