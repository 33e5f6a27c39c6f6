from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Discrete

from marl import Agent, Decision, InputError, Lesson, Setup
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import WEIGHTS
from marl.learners.common.self_play import POOL, SelfPlay, pooled_side
from marl.learners.settings.on_policy import PPOSettings
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, SEATS, weights

SIDES = (("left",), ("right",))


@pytest.fixture(params=[name for name in ALGORITHMS if not ALGORITHMS[name].whole_side])
def algorithm(request):
    """Those that can hold both sides."""
    return request.param


def duel(seat, sides=SIDES, copies=32, seed=0, **settings):
    names = [name for side in sides for name in side]
    seats = {name: replace(seat, name=name, index=index) for index, name in enumerate(names)}
    return Setup(
        seats=seats, sides=sides, copies=copies, seed=seed, training=True, settings=settings
    )


class Clock(Agent):
    """Its weights are the step at which they were saved, and its action is its weights."""

    frozen_at = -1

    def __init__(self, setup):
        super().__init__(setup)
        self.remembered = []

    def act(self, rows):
        extras = {"own": np.ones(len(rows))} if self.setup.training else {}
        return Decision(np.full(len(rows), self.frozen_at), extras)

    def remember(self, transitions):
        self.remembered.append(transitions)

    def save(self):
        return {WEIGHTS: b"%d" % (self.step if self.setup.training else self.frozen_at)}

    def load(self, state):
        if not self.setup.training:
            self.frozen_at = int(state[WEIGHTS])


def clocks(sides=SIDES, **settings):
    """A self-playing `Clock`, and all those that it builds, the learner first."""
    built = []

    def build(setup, _):
        built.append(Clock(setup))
        return built[-1]

    seat = replace(toys.CHOOSING, action_space=Discrete(1001, start=-1), masked=False)
    setup = duel(seat, sides, copies=8, **settings)
    return SelfPlay(setup, PPOSettings.parse(settings), build), built


def movers(agent, step, lap, move=0):
    """[seats, copies]: the step of the version that moves, or -1 for the learner."""
    agent.step = step
    seats = agent.setup.seats.values()
    rows = (toys.random_rows(seat, count=8, lap=lap, move=move) for seat in seats)
    return np.array([agent.act(each).actions for each in rows])


@pytest.mark.parametrize(("share", "sides"), [(0.5, 2), (0.25, 2), (1.0, 2), (0.75, 3)])
def test_every_copy_meets_the_pool_in_its_share_of_episodes_on_each_side_alike(share, sides):
    by_lap = pooled_side(np.arange(24 * 16), 16, share, sides).reshape(24, 16)
    for side in range(sides):
        assert (by_lap == side).sum(axis=0).tolist() == [24 * share / sides] * 16


def test_one_version_plays_a_whole_side_and_the_learner_the_other():
    agent, _ = clocks((("a", "b"), ("c", "d")), pool=1, pool_share=1.0)
    a, b, c, d = movers(agent, step=0, lap=0).tolist()
    assert a == b == [0, -1] * 4
    assert c == d == [-1, 0] * 4


def test_a_version_finishes_its_episode_though_it_has_left_the_pool():
    agent, _ = clocks(pool=1, pool_every=10)
    first = movers(agent, step=0, lap=0)
    for move, step in enumerate((10, 20), 1):
        assert np.array_equal(movers(agent, step, lap=0, move=move), first)
    assert set(movers(agent, step=25, lap=1).flat) == {-1, 20}


def test_the_pool_is_the_latest_versions_and_each_is_met():
    agent, _ = clocks(pool=3, pool_every=100)
    met = [set(movers(agent, step=10 * lap, lap=lap).flat) - {-1} for lap in range(50)]
    assert all(len(versions) == 1 for versions in met)
    assert set.union(*met[:10]) == {0}
    assert set.union(*met[40:]) == {200, 300, 400}


def test_the_learner_remembers_all_its_own_moves_and_no_others():
    agent, (learner,) = clocks(pool=2)
    loop = toys.Loop(agent)
    for seat in agent.setup.seats.values():
        toys.Bandit(seat, lambda rows, _: np.zeros(len(rows))).play(loop, range(4))
    assert np.concatenate([each.action for each in learner.remembered]).tolist() == [-1] * 48


def test_the_learners_extras_are_not_given_for_a_past_versions_moves():
    agent, _ = clocks(pool=2)
    decision = agent.act(toys.random_rows(agent.setup.seats["left"], count=8))
    assert np.isnan(decision.extras["own"]).tolist() == (decision.actions == 0).tolist()
    assert 0 in decision.actions


def test_a_past_policy_samples_and_gives_its_own_probabilities():
    agent = pooled("ppo", pool_every=100, pool_share=1.0, lr=0.02)
    play(agent, range(20))
    rows = toys.random_rows(agent.setup.seats["left"], lap=20)
    past = pooled_side(rows.episode, 32, 1.0, 2) == 0
    first, second = agent.act(rows), agent.act(rows)
    assert not np.array_equal(first.actions[past], second.actions[past])
    # The first version is close to uniform over two legal actions, and the learner is not.
    distance = np.abs(np.exp(first.extras["log_prob"]) - 0.5)
    assert distance[past].max() < 0.02 < distance[~past].mean()


def pooled(algorithm, seed=0, **settings):
    settings = {**ONE_UPDATE[algorithm], "pool": 2, "pool_every": 2, **settings}
    return ALGORITHMS[algorithm].build(duel(SEATS[algorithm], seed=seed, **settings))


class OneLessonEach(toys.Loop):
    """A lesson is the latest transitions, which stand for every seat's if it is joint."""

    def _teach(self, transitions):
        if (request := self.agent.lessons) is None:
            return []
        seats = self.agent.setup.seats if request.joint else ()
        present = dict.fromkeys(seats, np.ones(len(transitions), bool))
        joint = dict.fromkeys(seats, transitions)
        return [self.agent.learn(Lesson(transitions, joint=joint, present=present))]


def play(agent, laps):
    seats = agent.setup.seats.values()
    for lap in laps:
        agent.step, loop = lap, OneLessonEach(agent)
        firsts = [toys.random_rows(seat, seed=lap, lap=lap) for seat in seats]
        taken = [loop.turn(rows) for rows in firsts]
        for first, actions in zip(firsts, taken, strict=True):
            reward, ended = actions.reshape(32, -1).sum(axis=1) * 1.0, first.acts
            final = {"move": first.move + 1, "reward": reward, "terminated": ended, "acts": ~ended}
            loop.turn(replace(first, **final))
    return agent


def test_self_play_follows_from_the_seed_and_resumes_bit_for_bit(algorithm):
    halfway = play(pooled(algorithm), range(5)).save()
    resumed = pooled(algorithm, seed=1)
    resumed.load(halfway)
    assert play(resumed, range(5, 9)).save() == play(pooled(algorithm), range(9)).save()
    assert weights(resumed) != halfway[WEIGHTS]


def test_its_weights_are_the_plain_learners_and_play_in_one_seat(algorithm):
    agent = play(pooled(algorithm), range(2))
    alone = replace(agent.setup, seats={"left": agent.setup.seats["left"]}, training=False)
    player = ALGORITHMS[algorithm].build(alone)
    player.load({WEIGHTS: weights(agent)})
    assert player.save() == {WEIGHTS: weights(agent)}


def test_a_pool_starts_anew_from_weights_that_are_loaded_alone():
    start, agent = weights(play(pooled("ppo"), range(2))), play(pooled("ppo", seed=1), range(3))
    agent.load({WEIGHTS: start})
    agent.act(toys.random_rows(agent.setup.seats["left"]))
    pool = safetensors.numpy.load(agent.save()[POOL])
    assert [data.tobytes() for name, data in pool.items() if name.isdecimal()] == [start]


def test_a_damaged_or_foreign_pool_is_named_and_changes_nothing():
    state, agent = play(pooled("ppo"), range(3)).save(), play(pooled("ppo", seed=1), range(1))
    before = agent.save()
    with pytest.raises(InputError, match=f"{POOL} is damaged"):
        agent.load({**state, POOL: state[POOL][:-1]})
    with pytest.raises(InputError, match=f"{POOL} was not saved with these weights"):
        agent.load({**state, POOL: before[POOL]})
    assert agent.save() == before


def test_a_pool_needs_seats_of_two_sides(algorithm):
    setup = duel(SEATS[algorithm], pool=2)
    with pytest.raises(InputError, match=rf"holds only left\. .* --group '\*={algorithm}'"):
        ALGORITHMS[algorithm].check(replace(setup, seats={"left": setup.seats["left"]}))
    with pytest.raises(InputError, match="only one side"):
        ALGORITHMS[algorithm].check(replace(setup, sides=(("left", "right"),)))
