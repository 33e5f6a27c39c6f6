import numpy as np

from marl import Transitions
from marl.learners.common.rollout_buffer import RolloutBuffer, continues
from tests.marl.learners.toys import STEERING


def transition(seat, episode, move, last=False):
    """In a match of two copies."""
    return Transitions(
        seat=np.int32([seat]),
        copy=np.int32([episode % 2]),
        episode=np.int64([episode]),
        move=np.int32([move]),
        observation=np.zeros((1, 2), np.float32),
        mask=None,
        action=np.zeros((1, 2), np.float32),
        reward=np.zeros(1),
        discount=np.ones(1, np.float32),
        next_observation=np.zeros((1, 2), np.float32),
        next_mask=None,
        last=np.array([last]),
    )


def trajectories(*arrivals):
    rollout = RolloutBuffer(STEERING)
    for arrival in arrivals:
        rollout.add(transition(*arrival))
    drained = rollout.drain()
    assert len(rollout) == 0
    rows = np.stack([drained.seat, drained.episode, drained.move], axis=1)
    parts = np.split(rows, np.flatnonzero(~continues(drained)) + 1)[:-1]
    return [list(map(tuple, part.tolist())) for part in parts]


def test_seats_and_copies_that_take_turns_are_told_apart():
    assert trajectories((0, 0, 0), (0, 1, 2), (1, 1, 4), (0, 0, 1), (0, 1, 3), (1, 1, 5)) == [
        [(0, 0, 0), (0, 0, 1)],
        [(0, 1, 2), (0, 1, 3)],
        [(1, 1, 4), (1, 1, 5)],
    ]


def test_a_trajectory_breaks_at_a_gap_at_its_last_move_and_where_its_episode_was_void():
    found = trajectories((0, 0, 0), (0, 0, 2), (0, 0, 3, True), (0, 2, 0), (0, 4, 1))
    assert found == [[(0, 0, 0)], [(0, 0, 2), (0, 0, 3)], [(0, 2, 0)], [(0, 4, 1)]]


def test_an_episode_that_is_played_again_is_a_new_trajectory():
    episode = [(0, 0, 0), (0, 0, 1)]
    assert trajectories(*episode, *episode) == [episode, episode]


def test_a_state_that_the_learner_does_not_read_is_not_kept():
    rollout, given = RolloutBuffer(STEERING), transition(0, 0, 0)
    given.state = given.next_state = np.zeros((1, 9))
    rollout.add(given)
    assert rollout.drain().state is None


def test_a_rollout_keeps_no_array_of_the_callers():
    rollout, given = RolloutBuffer(STEERING), transition(0, 0, 0)
    rollout.add(given)
    given.observation[:] = 7
    assert not rollout.drain().observation.any()
