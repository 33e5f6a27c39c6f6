"""PPO and MAPPO with a memory, and with their seats told to them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from marl import Seat, Setup, actions
from marl.learners import ALGORITHMS
from tests.e2e.commands import ROOT
from tests.marl.learners.test_devices import Elsewhere
from tests.marl.learners.toys import CHOOSING, STEERING, Loop, build, frozen, random_rows, rows_of

OWN = ROOT / "examples/my_network.py"
MEMORIES = {
    "gru": {"recurrent": "gru"},
    "lstm": {"recurrent": "lstm"},
    "custom": {"recurrent": "custom", "network": f"{OWN}:MinGRU"},
    "gru after a user's network": {"recurrent": "gru", "network": f"{OWN}:Residual"},
}
SMALL = {"hidden": [16], "rollout": 64, "horizon": 1, "epochs": 1, "chunk_length": 3}
COPIES = 6


def pair(seat=CHOOSING):
    return seat, replace(seat, name="agent_1", index=1)


def ragged(seats, ticks):
    """Rows as a turn-based env gives them: seats move in no order, die, and lose episodes."""
    rng = np.random.default_rng(0)
    episode, move = np.arange(COPIES), np.zeros((len(seats), COPIES), np.int32)
    alive = np.ones(move.shape, bool)
    for tick in range(ticks):
        for seat in seats:
            ends, how = rng.random(COPIES) < 0.15, rng.integers(3, size=COPIES)
            rows = replace(
                random_rows(seat, 2 * tick + seat.index, COPIES, reward=rng.normal(size=COPIES)),
                episode=episode.copy(),
                move=move[seat.index].copy(),
                terminated=ends & (how == 0),
                truncated=ends & (how == 1),
                void=ends & (how == 2),
                acts=~ends,
            )
            moves = alive[seat.index] & (rng.random(COPIES) < 0.7)
            move[seat.index] += moves
            alive[seat.index] &= ~(moves & ends)
            if moves.any():
                yield rows[moves]
        over = ~alive.any(axis=0)
        episode, move[:, over], alive[:, over] = episode + COPIES * over, 0, True


def sharpened(learner):
    """A new policy is almost uniform, whatever it remembers. This one is not."""
    rng = np.random.default_rng(0)
    with torch.no_grad():
        for weight in learner.networks["actor"].parameters():
            weight += torch.tensor(rng.normal(0, 0.2, weight.shape), dtype=weight.dtype)
    return learner


@pytest.mark.parametrize(
    ("algorithm", "memory"), [("ppo", "gru"), ("mappo", "lstm"), ("ppo", "custom")]
)
def test_a_cue_is_recalled_three_moves_later(algorithm, memory):
    seat, rng, blank = (
        Seat("a", 0, Discrete(3), Discrete(2)),
        np.random.default_rng(0),
        np.full(64, 2),
    )

    def play(loop, lap):
        cue = rng.integers(2, size=64)
        for move, observation in enumerate([cue, blank, blank, blank]):
            answer = loop.turn(rows_of(seat, observation, lap=lap, move=move))
        loop.turn(rows_of(seat, blank, lap=lap, move=4, reward=answer == cue, terminated=True))
        return np.mean(answer == cue)

    settings = {"hidden": [16], "rollout": 256, "horizon": 1, "epochs": 3, "lr": 0.01}
    loop = Loop(build(algorithm, seat, copies=64, **settings | MEMORIES[memory]))
    for lap in range(25):
        play(loop, lap)
    assert play(Loop(frozen(loop.agent, copies=64)), 0) == 1


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("seat", [CHOOSING, STEERING], ids=["masked", "continuous"])
def test_learning_reads_each_move_as_acting_did(seat, memory):
    """So the ratios are 1 until the weights move, in spite of padding, gaps and shuffling."""
    settings = SMALL | MEMORIES[memory] | {"lr": 1e-30, "batch_size": 20, "normalise": False}
    loop = Loop(sharpened(build("mappo", *pair(seat), copies=COPIES, agent_id=True, **settings)))
    for rows in ragged(pair(seat), 50):
        loop.turn(rows)
    assert len(loop.reports) >= 2
    assert max(report.metrics["kl"] for report in loop.reports) < 1e-7


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_state_is_of_one_seat_copy_and_episode(memory):
    """Each episode gets the same chances if it is played alone, by a new agent."""
    learner = sharpened(build("ppo", *pair(), **SMALL | MEMORIES[memory]))

    def chances(player, turns):
        for rows in filter(None, (rows.acting() for rows in turns)):
            keys = ((rows.seat, *key) for key in zip(rows.episode, rows.move, strict=True))
            yield from zip(keys, player.probabilities(rows), strict=True)
            player.act(rows)

    turns = list(ragged(pair(), 30))
    together = dict(chances(frozen(learner), turns))
    for name, episode in sorted({key[:2] for key in together})[::4]:
        own = [rows[rows.episode == episode] for rows in turns if rows.seat == name]
        for key, alone in chances(frozen(learner), own):
            assert alone == pytest.approx(together[key], abs=1e-5)


def test_an_agent_that_rejoins_mid_episode_begins_with_nothing_in_mind():
    learner = sharpened(build("ppo", **SMALL, recurrent="gru"))
    player, rows = frozen(learner), random_rows(CHOOSING, 1)
    fresh = player.probabilities(rows)
    player.act(random_rows(CHOOSING, 2))
    assert not np.allclose(player.probabilities(replace(rows, move=rows.move + 1)), fresh)
    later = replace(rows, episode=rows.episode + 32, move=rows.move + 5)
    assert np.array_equal(player.probabilities(later), fresh)


@pytest.mark.parametrize(
    ("algorithm", "memory"), [("ppo", "gru"), ("ppo", "custom"), ("mappo", "lstm")]
)
def test_resuming_in_the_middle_of_episodes_is_bit_for_bit(algorithm, memory):
    settings = SMALL | MEMORIES[memory] | {"magnet_weight": 0.1, "copies": COPIES}
    turns = list(ragged([CHOOSING], 80))
    whole, broken = (Loop(build(algorithm, **settings)) for _ in range(2))
    for number, rows in enumerate(turns):
        if number == 41:
            saved, broken.agent = broken.agent.save(), build(algorithm, seed=1, **settings)
            broken.agent.load(saved)
        whole.turn(rows)
        broken.turn(rows)
    assert len(whole.reports) >= 3
    assert broken.agent.save() == whole.agent.save()


def test_past_versions_keep_their_own_states_out_of_the_learners_rollouts():
    settings = SMALL | {"recurrent": "gru", "pool": 2, "pool_every": 5, "lr": 1e-30}
    setup = Setup(
        seats={seat.name: seat for seat in pair()},
        sides=(("agent_0",), ("agent_1",)),
        copies=COPIES,
        training=True,
        settings=settings | {"normalise": False},
    )
    loop = Loop(ALGORITHMS["ppo"].build(setup))
    sharpened(loop.agent._learner)
    for loop.agent.step, rows in enumerate(ragged(pair(), 60)):
        loop.turn(rows)
    assert len(loop.reports) >= 2
    assert max(report.metrics["kl"] for report in loop.reports) < 1e-7


def test_recurrent_training_keeps_to_the_device(monkeypatch):
    monkeypatch.setattr(actions, "conform", lambda space, taken, rows: taken)
    settings = SMALL | {"recurrent": "gru", "agent_id": True, "magnet_weight": 0.1}
    with Elsewhere() as mode:
        loop = Loop(build("ppo", copies=COPIES, device="meta", **settings))
        for rows in ragged([CHOOSING], 30):
            loop.turn(rows)
        loop.agent.load(loop.agent.save())
    assert mode.called >= {"gru", "_fused_adam_"}
    assert not [name for name in mode.called if name.endswith("on the CPU")]


@pytest.mark.parametrize(("agent_id", "best"), [(True, 1.0), (False, 0.5)])
def test_shared_weights_act_apart_only_if_told_their_seat(agent_id, best):
    seats, same = pair(Seat("agent_0", 0, Discrete(1), Discrete(2))), np.zeros(32, int)

    def play(loop, lap):
        right = [loop.turn(rows_of(seat, same, lap=lap)) == seat.index for seat in seats]
        for seat, reward in zip(seats, right, strict=True):
            loop.turn(rows_of(seat, same, lap=lap, move=1, reward=reward, terminated=True))
        return np.mean(right)

    loop = Loop(build("mappo", *seats, agent_id=agent_id, **SMALL))
    for lap in range(10):
        play(loop, lap)
    assert play(Loop(frozen(loop.agent)), 0) == best
