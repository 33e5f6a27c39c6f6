"""MADDPG among teammates. What it does alone is tested with DDPG."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Text, Tuple

from marl import InputError, Lesson, Seat, Setup, Transitions, actions, batch
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import WEIGHTS
from tests.marl.learners import toys
from tests.marl.learners.toys import VECTOR, random_rows, weights

ROWS = 64
ALWAYS, EVEN, FIRST_HALF = np.ones(ROWS, bool), np.arange(ROWS) % 2 == 0, np.arange(ROWS) < ROWS / 2
LEVER = Box(-1, 1, (1,))
ME = Seat("me", 1, VECTOR, LEVER)
# An absent seat's zeros lie outside both of these spaces.
STEERER = Seat("mate", 0, Discrete(3, start=1), Box(1, 3, (1,)))
CHOOSER = Seat("mate", 0, VECTOR, Discrete(2, start=1))


def member(seats, teammates, seed=0, **settings):
    setup = Setup(
        seats={seat.name: seat for seat in seats},
        teammates={seat.name: seat for seat in teammates},
        copies=ROWS,
        seed=seed,
        training=True,
        settings={"hidden": [32], "gamma": 0.5, "tau": 0.2, "lr": 5e-3} | settings,
    )
    return ALGORITHMS["maddpg"].build(setup)


def random_steps(seat, rng, discount):
    now, then = (random_rows(seat, rng.integers(2**32), ROWS) for _ in range(2))
    return Transitions(
        seat=np.full(ROWS, seat.index),
        copy=now.copy,
        episode=now.episode,
        move=now.move,
        observation=now.observation,
        mask=now.mask,
        action=actions.sample(seat.action_space, ROWS, now.mask, rng),
        reward=np.zeros(ROWS),
        discount=np.full(ROWS, discount, np.float32),
        next_observation=then.observation,
        next_mask=then.mask,
        last=np.zeros(ROWS, bool),
    )


def teach(learner, rule, lessons=range(150), *, discount=1.0, present=None, shared=None):
    """Reports on lessons of random play, which `rule` rewards. `present` is for absentees."""
    team, reports = {**learner.setup.teammates, **learner.setup.seats}, []
    present = dict.fromkeys(team, ALWAYS) | (present or {})
    for rng in map(np.random.default_rng, lessons):
        joint = {name: random_steps(seat, rng, discount) for name, seat in team.items()}
        rule(**joint)
        for name, steps in joint.items():
            for array in batch.arrays(steps._columns()):
                array[~present[name]] = 0
        first = joint[learner.setup.seat.name]
        reports.append(learner.learn(Lesson(first, None, shared or {}, joint, present)))
    return reports


def final_value(reports):
    return -np.mean([report.metrics["actor_loss"] for report in reports[-20:]])


def paid_by_the_mate(me, mate):
    """0 for the mate's lowest action and 1 for its highest. In the table, that averages 0.75."""
    low, high = (1, 3) if mate.action.ndim == 2 else (1, 2)
    mate.action[::2] = high
    me.reward = (mate.action.ravel() - low) / (high - low)


def offer_of_the_lowest_action(seats, **settings):
    """What a member shares once it has learnt to play low."""

    def pays_for_low(**joint):
        for steps in joint.values():
            steps.reward = -1.0 * steps.action.ravel()

    learner = member(seats, [], seed=1, lr=0.02, **settings)
    return teach(learner, pays_for_low, range(60), discount=0)[-1].shared


@pytest.mark.parametrize("mate", [STEERER, CHOOSER], ids=["continuous", "discrete"])
def test_the_future_is_played_by_the_actor_that_a_teammate_shares(mate):
    shared = {"mate": offer_of_the_lowest_action([mate])}
    value = final_value(teach(member([ME], [mate]), paid_by_the_mate, shared=shared))
    assert value == pytest.approx(0.75 + 0, abs=0.1)


@pytest.mark.parametrize("mate", [STEERER, CHOOSER], ids=["continuous", "discrete"])
def test_a_teammate_that_never_shares_is_expected_to_play_as_it_has(mate):
    value = final_value(teach(member([ME], [mate]), paid_by_the_mate))
    assert value == pytest.approx(0.75 + 0.75, abs=0.1)


def test_an_actor_is_taken_for_each_seat_that_shares_it_and_only_if_it_fits():
    def trained(shared):
        learner = member([ME], [STEERER])
        teach(learner, paid_by_the_mate, range(3), shared=shared)
        return weights(learner)

    twin = replace(STEERER, name="twin", index=2)
    unaided = trained({})
    assert trained({"twin": offer_of_the_lowest_action([twin, STEERER])}) != unaided
    assert trained({"twin": offer_of_the_lowest_action([twin])}) == unaided
    assert trained({"mate": offer_of_the_lowest_action([STEERER], hidden=[8])}) == unaided
    assert trained({"mate": {"mood": np.ones(3)}}) == unaided


def test_shared_weights_reach_a_network_that_moves_its_own_in_memory():
    network = f"{Path(toys.__file__).with_name('nets.py')}:Constrained"

    def trained(later_seed):
        learner = member([ME], [STEERER], network=network)
        for lesson, seed in enumerate((1, later_seed)):
            mate = member([STEERER], [], seed=seed, network=network)
            offer = dict(teach(mate, lambda **_: None, [0])[0].shared)
            (report,) = teach(learner, paid_by_the_mate, [lesson], shared={"mate": offer})
        return report.metrics["critic_loss"]

    assert trained(later_seed=1) != trained(later_seed=2)


def test_the_critic_sees_what_only_a_teammate_observes():
    def rule(me, mate):
        me.reward = mate.observation[:, 0] * me.observation[:, 0] * 4.0

    *_, last = teach(member([ME], [CHOOSER]), rule, range(200), discount=0)
    assert last.metrics["critic_loss"] < 0.2  # Blind to the mate, it would be 1.8.


def test_multi_discrete_actions_are_learnt_within_their_masks():
    seat = Seat("me", 1, VECTOR, MultiDiscrete([2, 3]), masked=True)

    def rule(me, mate):
        me.reward = 1.0 * (me.action[:, 0] == (me.observation[:, 0] > 0)) + me.action[:, 1]

    learner = member([seat], [STEERER])
    teach(learner, rule, discount=0)
    rows = random_rows(seat, count=ROWS)
    actions.conform(seat.action_space, learner.act(rows), rows)
    first, second = toys.frozen(learner).act(rows).T
    free = rows.mask[:, :2].all(axis=1)
    assert (first == (rows.observation[:, 0] > 0))[free].mean() > 0.9
    assert (second[rows.mask[:, 4]] == 2).all()
    assert (second[~rows.mask[:, 4]] < 2).all()


def test_a_seat_learns_only_from_the_steps_that_it_was_in():
    def rule(me, mate):
        me.reward[:] = 1

    learner = member([ME], [STEERER])
    value = final_value(teach(learner, rule, present={"me": EVEN, "mate": FIRST_HALF}))
    assert value == pytest.approx(0.5 * 2, abs=0.1)  # Worth 2, in half of the rows.


def test_lessons_without_the_learner_change_nothing_of_its_actor():
    learner = member([ME], [STEERER])
    before = weights(learner)
    teach(learner, paid_by_the_mate, range(3), present={"me": ~ALWAYS})
    assert weights(learner) == before


def test_a_teammate_that_has_terminated_is_absent_from_the_next_step():
    def rule(me, mate):
        """Company pays 1, and always ends."""
        me.reward, mate.discount[:] = 1.0 * EVEN, 0

    value = final_value(teach(member([ME], [STEERER]), rule, present={"mate": EVEN}))
    assert value == pytest.approx(0.5, abs=0.05)


def test_one_actor_serves_each_of_its_seats_own_rewards():
    """The seats are opponents: each would have the other do the opposite of what pays itself."""
    rival = replace(ME, name="rival", index=2)

    def rule(me, rival, mate):
        aim, rivals_aim = (each.action[:, 0] * each.observation[:, 0] for each in (me, rival))
        me.reward, rival.reward = aim - 2 * rivals_aim, rivals_aim - 2 * aim

    learner = member([ME, rival], [CHOOSER])
    teach(learner, rule, range(200), discount=0)
    rows = random_rows(rival, count=ROWS)
    assert (toys.frozen(learner).act(rows)[:, 0] * rows.observation[:, 0]).mean() > 0.4


def test_a_member_resumes_bit_for_bit_with_what_it_has_learnt_of_a_teammate():
    learner, resumed = (member([ME], [CHOOSER], seed) for seed in (0, 1))
    teach(learner, paid_by_the_mate, range(10))
    resumed.load(learner.save())
    for each in (learner, resumed):
        teach(each, paid_by_the_mate, range(10, 20))
    assert resumed.save() == learner.save()


def test_another_team_can_start_from_the_weights_but_cannot_resume():
    state, other = member([ME], [CHOOSER]).save(), member([ME], [STEERER], seed=1)
    before = other.save()
    with pytest.raises(InputError, match=r"critic is for me in the team mate \(Box.* with init"):
        other.load(state)
    assert other.save() == before
    other.load({WEIGHTS: state[WEIGHTS]})
    assert weights(other) == state[WEIGHTS]


@pytest.mark.parametrize(
    "space",
    [
        {"observation_space": Text(3)},
        {"action_space": Tuple([Discrete(2)])},
        {"action_space": Box(0, np.inf, (1,))},
    ],
    ids=str,
)
def test_a_teammate_that_no_critic_can_read_is_named(space):
    with pytest.raises(InputError, match=r"maddpg needs .* seat mate "):
        member([ME], [replace(CHOOSER, **space)])
