"""The fast forms against the upstream envs, outcome by outcome."""

import dataclasses
from contextlib import closing

import mpe2
import numpy as np
import pettingzoo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marl.actions import sample
from marl.rows import merge
from marl.wire.envs import decode_description, encode_description
from marl_server.envs.batched import BatchedCopies
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.fast.forms import FORMS, OneOf, fast_rules
from marl_server.envs.fast.seeding import draw
from marl_server.envs.interface import Actions, EnvConfig, EpisodeSchedule
from marl_server.envs.serial import SerialCopies
from tests.server.envs.playing import schedule

SPREAD, TAG = "mpe/simple_spread-v4", "mpe/simple_tag-v4"
TICTACTOE, CONNECT_FOUR = "classic/tictactoe-v3", "classic/connect_four-v3"


def at_random(seat, rows, rng):
    return sample(seat.action_space, len(rows), rows.mask, rng)


def towards(column):
    """A continuous policy that heads for the point which it observes from this column on."""

    def choose(seat, rows, rng):
        x, y = (4 * rows.observation[:, column : column + 2] - rows.observation[:, :2]).T
        return np.stack([0 * x, -x, x, -y, y], axis=1).clip(0, 1)

    return choose


def play_both(config, plan, choose=at_random, share=1.0):
    """Give both forms the same actions, for a share of the waiting copies. Returns the outcomes."""
    seats, rng = describe(config).seats, np.random.default_rng(0)
    fast = open_copies(config, plan)
    upstream = open_copies(dataclasses.replace(config, fast=False), plan)
    assert (type(fast), type(upstream)) == (BatchedCopies, SerialCopies)
    with closing(fast), closing(upstream):
        ours, theirs = [fast.start()], [upstream.start()]
        waiting = {}
        while True:
            for name, rows in theirs[-1].rows.items():
                rows = rows.acting()
                waiting[name] = merge([waiting.get(name, rows[:0]), rows])
            if not any(waiting.values()):
                break
            chosen, actions = rng.random(plan.stride) < share, {}
            for name, rows in waiting.items():
                now, waiting[name] = rows[chosen[rows.copy]], rows[~chosen[rows.copy]]
                if now:
                    actions[name] = Actions(now.copy, choose(seats[name], now, rng))
            ours.append(fast.step(actions))
            theirs.append(upstream.step(actions))
    assert_alike(ours, theirs, "outcomes")  # Only now, to show that no step spoils earlier rows.
    return ours


def assert_alike(ours, theirs, where):
    assert type(ours) is type(theirs), where
    if dataclasses.is_dataclass(ours):
        for name in (field.name for field in dataclasses.fields(ours)):
            assert_alike(getattr(ours, name), getattr(theirs, name), f"{where}.{name}")
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs), where
        for key in ours:
            assert_alike(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, list):
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{where}[{i}]")
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.flags.c_contiguous, where
        close = abs(ours - theirs) <= 1e-6 if ours.dtype.kind == "f" else ours == theirs
        assert close.all(), where
    else:
        assert ours == theirs, where


def finished(outcomes, column):
    return np.concatenate([getattr(o.finished, column) for o in outcomes if o.finished])


def values(domain):
    if isinstance(domain, OneOf):
        return st.sampled_from(domain.values)
    whole = st.integers(int(domain.low), int(domain.high))
    return whole if isinstance(domain.low, int) else whole | st.floats(domain.low, domain.high)


@st.composite
def recipes(draw, id):
    form = FORMS[id]
    optional = {name: values(domain) for name, domain in (form.arguments | form.inert).items()}
    short = {"max_cycles": st.integers(1, 5)} if "max_cycles" in optional else {}
    optional.pop("max_cycles", None)
    kwargs = draw(st.fixed_dictionaries(short, optional=optional))
    return EnvConfig(id, kwargs, grant_info=draw(st.booleans()), grant_state=draw(st.booleans()))


@st.composite
def schedules(draw):
    """Some of a match's copies, which are unevenly far along, and may have no episode left."""
    before, after = draw(st.integers(0, 2)), draw(st.integers(0, 1))
    rounds = np.array(draw(st.lists(st.integers(0, 2), min_size=1, max_size=4)))
    stride = before + len(rounds) + after
    first = before + np.arange(len(rounds)) + stride * rounds
    return EpisodeSchedule(
        draw(st.integers(0, 2**63)), stride, first, draw(st.integers(stride, 3 * stride))
    )


@pytest.mark.parametrize("id", FORMS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data(), plan=schedules(), share=st.sampled_from([1.0, 0.6]))
def test_any_admitted_arguments_and_schedule_give_upstreams_outcomes(id, data, plan, share):
    play_both(data.draw(recipes(id)), plan, share=share)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("id", [id for id in FORMS if id.startswith("mpe/")])
def test_many_copies_with_default_arguments_give_upstreams_outcomes(id, continuous):
    config = EnvConfig(id, {"continuous_actions": True} if continuous else {}, grant_state=True)
    play_both(config, schedule(copies=13, episodes=15))


@pytest.mark.parametrize(
    ("id", "kwargs"),
    [(SPREAD, {"N": 12}), (TAG, {"num_good": 4, "num_adversaries": 8, "num_obstacles": 4})],
)
def test_the_most_crowded_worlds_give_upstreams_outcomes(id, kwargs):
    play_both(EnvConfig(id, kwargs), schedule())


@pytest.mark.parametrize(("id", "neighbour"), [(SPREAD, 10), (TAG, 8)])
def test_a_long_brawl_does_not_drift_from_upstream(id, neighbour):
    config = EnvConfig(id, {"continuous_actions": True, "max_cycles": 200})
    play_both(config, schedule(2, 2), towards(neighbour))


def test_prey_that_runs_away_pays_upstreams_fine_up_to_its_cap():
    outcomes = play_both(EnvConfig(TAG), schedule(2, 2), lambda _, rows, rng: np.full(len(rows), 2))
    assert min(outcome.rows["agent_0"].reward.min() for outcome in outcomes) <= -10


@pytest.mark.parametrize(
    ("id", "kwargs"),
    [(SPREAD, {"N": 1}), (TAG, {"num_adversaries": 1, "num_obstacles": 0})],
)
def test_success_terminates_an_episode_even_on_its_last_step(id, kwargs):
    kwargs = kwargs | {"terminate_on_success": True, "continuous_actions": True, "max_cycles": 6}
    outcomes = play_both(EnvConfig(id, kwargs), schedule(4, 60), towards(4))
    rows = [outcome.rows["agent_0"] for outcome in outcomes]
    assert any((part.terminated & (part.move == 6)).any() for part in rows)
    assert any((part.terminated & (part.move < 6)).any() for part in rows)
    assert any(part.truncated.any() for part in rows)


@pytest.mark.parametrize(("id", "results"), [(TICTACTOE, {-1, 0, 1}), (CONNECT_FOUR, {-1, 1})])
def test_many_games_end_as_they_do_upstream(id, results):
    outcomes = play_both(EnvConfig(id), schedule(copies=20, episodes=100))
    assert set(finished(outcomes, "returns")[:, 0]) >= results


def test_a_balanced_pole_does_not_drift_from_upstream_in_500_steps():
    def balance(seat, rows, rng):
        return (rows.observation @ [0.1, 0.3, 3, 1] > 0).astype(np.int64)

    outcomes = play_both(EnvConfig("CartPole-v1"), schedule(13, 13), balance)
    assert finished(outcomes, "length").tolist() == [500] * 13


def test_a_pole_that_falls_on_its_last_step_ends_both_ways_as_upstream():
    outcomes = play_both(EnvConfig("CartPole-v1", {"max_episode_steps": 14}), schedule(4, 60))
    rows = [outcome.rows["agent_0"] for outcome in outcomes]
    assert any((part.terminated & part.truncated).any() for part in rows)


def test_a_full_connect_four_board_is_a_draw():
    columns = np.array(list(map(int, "046366223061003014622325632403454415551151")))

    def scripted(seat, rows, rng):
        return columns[2 * rows.move + seat.index]

    outcomes = play_both(EnvConfig(CONNECT_FOUR), schedule(), scripted)
    assert finished(outcomes, "length").tolist() == [42]
    assert not finished(outcomes, "returns").any()


@pytest.mark.parametrize("count", [0, 1, 11, 12, 300])
@pytest.mark.parametrize(("picks", "choices"), [(0, 2), (1, 3), (2, 3), (3, 2**31 + 1)])
def test_streams_are_numpys_own(count, picks, choices):
    """With 2³¹ + 1 choices, NumPy rejects every other pick."""
    seeds = np.append([0, 2**31 - 1], schedule().seeds(np.arange(count)))[:count]
    picked, drawn = draw(seeds, 9, picks, choices)
    assert (picked.shape, drawn.shape) == ((picks, count), (9, count))
    for i, rng in enumerate(map(np.random.default_rng, seeds)):
        assert picked[:, i].tolist() == [rng.integers(choices) for _ in range(picks)]
        assert drawn[:, i].tolist() == rng.random(9).tolist()


@pytest.mark.parametrize(
    "kwargs",
    [
        {"N": 13},
        {"N": 3.0},
        {"N": True},
        {"N": [3]},
        {"max_cycles": 0},
        {"max_cycles": 2.5},
        {"local_ratio": np.float32(0.3)},
        {"local_ratio": float("nan")},
        {"continuous_actions": 1},
        {"benchmark_data": True},
        {"curriculum": True},
        {"num_agent_neighbors": 1},
        {"unheard_of": None},
    ],
    ids=str,
)
def test_it_steps_aside_for_an_untested_argument(kwargs):
    assert fast_rules(EnvBuilder.of(EnvConfig(SPREAD, kwargs))) is None


@pytest.mark.parametrize("package", [mpe2, pettingzoo])
def test_it_stays_for_an_untested_version_that_plays_alike(package, monkeypatch):
    monkeypatch.setattr(package, "__version__", "99.0.0")
    assert all(describe(EnvConfig(id)).fast for id in FORMS)


@pytest.mark.parametrize(
    ("config", "fast"),
    [
        (EnvConfig(SPREAD, {"N": 2}), True),
        (EnvConfig(SPREAD, {"radius": 0.5}), False),
        (EnvConfig(SPREAD, fast=False), False),
        (EnvConfig(SPREAD, factories={SPREAD: "tests.toy_envs:Counter"}), False),
        (EnvConfig("Acrobot-v1"), False),
    ],
)
def test_the_description_says_which_form_is_opened(config, fast):
    assert decode_description(encode_description(describe(config))).fast == fast
    with closing(open_copies(config, schedule())) as copies:
        assert isinstance(copies, BatchedCopies) == fast
