import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

from marl import InputError, Rows, Seat, View, batch
from marl.replay.adder import TableLayout, TransitionAdder, no_rows, split_columns
from marl.replay.buffer import ReplayBuffer
from marl.replay.preprocessing import ImagePreprocessor

SEAT = Seat("a", 0, Box(0, 1000, ()), Discrete(2))


def rows_of(seat, *rows):
    """Each row is (copy, episode, move, observation, reward, how it ends)."""
    copy, episode, move, observation, reward, ending = map(np.array, zip(*rows, strict=True))
    return Rows(
        seat=seat.name,
        copy=copy.astype(np.int32),
        episode=episode,
        move=move.astype(np.int32),
        observation=observation.astype(seat.observation_space.dtype),
        mask=None,
        reward=reward.astype(float),
        terminated=ending == "terminated",
        truncated=ending == "truncated",
        void=ending == "void",
        acts=ending == "",
    )


def added(layout, seats, *ticks):
    """All the rows of a table that has been shown these ticks, in two copies."""
    adder = TransitionAdder(layout, seats, 2)
    table = ReplayBuffer(100, packing=adder.packing)
    table.prepare(none := no_rows(layout, seats))
    for tick in ticks:
        adder.add(table, {rows.seat: rows for rows in tick})
        for rows in tick:
            adder.acted(rows.seat, np.ones(rows.acts.sum(), int), {})
    if not table.inserted:
        return none
    sample = table.sample(1000, np.random.default_rng(0))
    return batch.take(sample.columns, np.unique(sample.ids, return_index=True)[1])


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-9, 9), min_size=1, max_size=6),
            st.sampled_from(["terminated", "truncated", "void"]),
        ),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 4),
)
def test_n_step_transitions_are_the_discounted_sums_within_each_episode(episodes, n):
    expected, ended, ticks = {}, [], []
    for number, (rewards, ending) in enumerate(episodes):
        episode = 2 * number + 1
        ticks.append([*ended, (1, episode, 0, 0, 0, "")])
        ticks += [[(1, episode, m, m, r, "")] for m, r in enumerate(rewards[:-1], 1)]
        ended = [(1, episode, len(rewards), len(rewards), rewards[-1], ending)]
        known = rewards[:-1] if ending == "void" else rewards
        for move in range(len(known)):
            span = known[move : move + n]
            last = ending != "void" and move + n >= len(known)
            discount = 0.0 if last and ending == "terminated" else 0.5 ** (len(span) - 1)
            total = sum(reward * 0.5**i for i, reward in enumerate(span))
            expected[episode, move] = (total, discount, move + len(span), last)

    shown = ([rows_of(SEAT, *tick)] for tick in [*ticks, ended])
    rows = added(TableLayout(n_step=n, gamma=0.5), [SEAT], *shown)
    names = "episode", "move", "reward", "discount", "next_observation", "last"
    got = list(zip(*(rows[name] for name in names), strict=True))
    assert sorted(got) == sorted(key + row for key, row in expected.items())
    assert (rows["observation"] == rows["move"]).all()


def test_a_joint_row_has_each_seats_part_of_one_step_and_says_who_was_absent():
    other = Seat("b", 3, Box(0, 1000, (2,)), Discrete(5))
    first = (
        rows_of(SEAT, (0, 0, 0, 10, 0, ""), (1, 1, 0, 11, 0, "")),
        rows_of(other, (1, 1, 0, [5, 6], 0, "")),
    )
    second = (
        rows_of(SEAT, (0, 0, 1, 20, 1, ""), (1, 1, 1, 21, 2, "")),
        rows_of(other, (1, 1, 1, [7, 8], 3, "terminated")),
    )
    columns = added(layout := TableLayout(joint=True), [SEAT, other], first, second)
    a, b = split_columns(columns, [SEAT, other]).values()
    assert a["present"].tolist() == [True, True]
    assert a["observation"].tolist() == [10, 11]
    assert b["present"].tolist() == [False, True]
    assert b["next_observation"].tolist() == [[0, 0], [7, 8]]
    assert b["reward"].tolist() == [0, 3]
    assert columns.keys() == no_rows(layout, [SEAT, other]).keys()


PICTURED = Seat("a", 0, Box(0, 255, (32, 64, 3), np.uint8), Discrete(2))


def picture(colour):
    return np.full((32, 64, 3), colour)


def test_a_view_averages_pixels_and_weighs_colours_as_the_eye_does():
    image = picture((255, 0, 0))
    image[:, 32::2] = 0
    viewer = ImagePreprocessor(View(size=(16, 16), greyscale=True), PICTURED, 1)
    seen = viewer(rows_of(PICTURED, (0, 0, 0, image, 0, ""))).observation
    assert (seen.shape, seen.dtype) == ((1, 16, 16, 1), np.uint8)
    assert seen[0, 0, :, 0].tolist() == [76] * 8 + [38] * 8


def test_stacked_frames_stay_within_their_episode_and_copy():
    viewer = ImagePreprocessor(View(greyscale=True, frames=3), PICTURED, 2)

    def seen(*rows):
        given = [(c, e, m, picture(grey), 0, ending) for c, e, m, grey, ending in rows]
        return viewer(rows_of(PICTURED, *given)).observation[:, 0, 0].tolist()

    assert seen((0, 0, 0, 1, ""), (1, 1, 0, 5, "")) == [[1, 1, 1], [5, 5, 5]]
    assert seen((0, 0, 1, 2, "")) == [[1, 1, 2]]
    assert seen((0, 0, 2, 3, "truncated"), (0, 2, 0, 9, ""), (1, 1, 1, 6, "")) == [
        [1, 2, 3],
        [9, 9, 9],
        [5, 5, 6],
    ]
    assert seen((0, 2, 1, 8, "")) == [[9, 9, 8]]


def test_a_view_changes_only_the_images_of_a_dict():
    space = Dict({"screen": PICTURED.observation_space, "speed": Box(0, 1, (2,))})
    viewed = View(size=(16, 20), frames=2).seat(Seat("a", 0, space, Discrete(2)))
    screen = Box(0, 255, (16, 20, 6), np.uint8)
    assert viewed.observation_space == Dict({"screen": screen, "speed": space["speed"]})


def test_an_observation_without_images_is_stacked_whole_along_its_last_axes():
    parts = [Box(-1, 9, (2,)), Box(0, 9, ()), Discrete(9, start=1), MultiBinary((1, 2)), Text(1)]
    viewer = ImagePreprocessor(View(frames=2), Seat("a", 0, Tuple(parts), Discrete(2)), 1)
    stacked = [Box(-1, 9, (4,)), Box(0, 9, (2,)), MultiDiscrete([9, 9], start=[1, 1])]
    assert viewer.seat.observation_space == Tuple([*stacked, MultiBinary((1, 4)), Text(1)])

    def seen(move, *values):
        rows = rows_of(SEAT, (0, 0, move, 0, 0, ""))
        rows.observation = tuple(np.array([value]) for value in values)
        return [array[0].tolist() for array in viewer(rows).observation]

    assert seen(0, [1, 2], 3, 4, [[0, 1]], "a") == [[1, 2, 1, 2], [3, 3], [4, 4], [[0, 1] * 2], "a"]
    assert seen(1, [5, 6], 7, 8, [[1, 1]], "b") == [
        [1, 2, 5, 6],
        [3, 7],
        [4, 8],
        [[0, 1, 1, 1]],
        "b",
    ]


def test_a_view_with_nothing_to_apply_to_is_refused():
    with pytest.raises(InputError, match=r"for uint8 images, and seat a observes Box\(0, 1000"):
        View(greyscale=True, frames=4).seat(SEAT)
    with pytest.raises(InputError, match="for images and numbers, and seat a observes Text"):
        View(frames=4).seat(Seat("a", 0, Text(3), Discrete(2)))


def test_a_view_that_would_take_gigabytes_a_row_is_refused():
    with pytest.raises(InputError, match="pixels in all its frames"):
        View(size=(4096, 4096), frames=64)
