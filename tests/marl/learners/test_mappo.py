from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from marl import InputError, Seat, Setup, spaces
from marl.learners import ALGORITHMS
from marl.learners.mappo import CentralInputs
from marl.learners.settings.requirements import is_readable
from marl.replay.transitions import TransitionAssembler
from tests.marl.learners.toys import Loop, build, rows_of, weights

PAIR = [Seat(f"agent_{i}", i, Discrete(2), Discrete(2)) for i in range(2)]
STATE = Dict(cue=Discrete(2), spare=Box(0, 1, (3,)))
SCREEN = Box(0, 255, (16, 16, 3), np.uint8)
COPIES = 128


def mappo(state_space, seed=0, **settings):
    setup = Setup(
        seats={seat.name: seat for seat in PAIR},
        state_space=state_space,
        copies=COPIES,
        seed=seed,
        training=True,
        settings={"rollout": 2 * COPIES, "horizon": 1, "batch_size": 64, **settings},
    )
    return ALGORITHMS["mappo"].build(setup)


def play(learner, laps, reward):
    """Episodes of one move. Each seat sees a cue of its own, and `STATE` holds a third."""
    loop, space = Loop(learner), learner.setup.state_space
    for lap in laps:
        cues = np.random.default_rng(lap).integers(2, size=(3, COPIES))
        state = None if space is None else spaces.zeros(space, COPIES)
        if space is STATE:
            state["cue"] = cues[2]
        taken = [loop.turn(replace(rows_of(s, cues[s.index], lap=lap), state=state)) for s in PAIR]
        for seat in PAIR:
            earned = reward(seat.index, cues, np.array(taken))
            final = rows_of(seat, cues[seat.index], lap=lap, move=1, reward=earned, terminated=True)
            loop.turn(replace(final, state=state))
    return loop.reports


def both_echo(seat, cues, taken):
    return (taken == cues[:2]).all(axis=0)


@pytest.mark.parametrize("state_space", [STATE, None, SCREEN], ids=["state", "none", "screen"])
def test_a_team_learns_and_its_actor_plays_alone_without_the_state(state_space):
    learner = mappo(state_space)
    play(learner, range(8), both_echo)
    player = build("mappo", PAIR[1], training=False)
    player.load(learner.save())
    assert player.act(rows_of(PAIR[1], np.array([0, 1]))).tolist() == [0, 1]


@pytest.mark.parametrize(("state_space", "unexplained"), [(STATE, 0), (None, 1)], ids=str)
def test_the_critic_predicts_what_only_the_state_shows(state_space, unexplained):
    reports = play(mappo(state_space), range(8), lambda seat, cues, taken: 1_000 * cues[2])
    assert reports[-1].metrics["critic_loss"] == pytest.approx(unexplained, abs=0.1)


def test_without_a_state_the_critic_predicts_what_only_another_seat_saw():
    reports = play(mappo(None), range(15), lambda seat, cues, taken: cues[0])
    assert reports[-1].metrics["critic_loss"] < 0.05


def test_a_glimpse_holds_nothing_from_after_the_move_or_from_another_episode():
    """Three seats take turns, and each observes the number of the turn."""
    seats = [Seat(f"player_{i}", i, Box(0, 99, (1,)), Discrete(2)) for i in range(3)]
    setup = Setup(seats={seat.name: seat for seat in seats})
    inputs = CentralInputs(setup)
    assemblers, seen = [TransitionAssembler(seat, 1) for seat in seats], []
    for lap in range(2):
        for turn in range(6):
            rows = rows_of(seats[turn % 3], np.float32([[turn + 1]]), lap=lap, move=turn // 3)
            if transitions := assemblers[turn % 3].observe(rows):
                completed = inputs.complete(transitions)
                seen.append([*completed.state[0], *completed.next_state[0]])
            inputs.begin(rows)
    assert seen == [[0, 0, 2, 3], [0, 1, 3, 4], [1, 2, 4, 5]] * 2


def test_a_critic_reads_numbers_but_no_text_or_screens():
    assert is_readable(STATE)
    assert not any(map(is_readable, [None, SCREEN, Dict(cue=Discrete(2), note=Text(3))]))


@pytest.mark.parametrize("state_space", [STATE, None], ids=["state", "none"])
def test_an_unfinished_rollout_is_resumed_with_its_states(state_space):
    learner, resumed = (mappo(state_space, seed, horizon=2) for seed in (0, 1))
    assert len(play(learner, range(3), both_echo)) == 1
    resumed.load(learner.save())
    assert play(resumed, [3], both_echo) == play(learner, [3], both_echo) != []
    assert resumed.save() == learner.save()


def test_a_critic_for_another_state_is_refused_but_the_weights_are_not():
    saved, learner = mappo(STATE), mappo(None, seed=1)
    before = learner.save()
    with pytest.raises(InputError, match="critic was saved for another state"):
        learner.load(saved.save())
    assert learner.save() == before
    learner.load({"weights.safetensors": weights(saved)})
    assert weights(learner) == weights(saved)


def test_the_critic_sees_the_other_seats_stacked_frames():
    seats = {seat.name: replace(seat, observation_space=Box(0, 1, (3,))) for seat in PAIR}
    learner = ALGORITHMS["mappo"].build(Setup(seats=seats, training=True, settings={"frames": 2}))
    rows = rows_of(seats["agent_0"], np.ones((1, 6), np.float32))
    assert len(learner.act(rows).actions) == 1
    assert learner._central_inputs.space.shape == (6,)
