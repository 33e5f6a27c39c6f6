"""VDN, QMIX and recurrent DQN, through a real server."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import marl_arena
import marl_client
import marl_server
from examples.cue import BLANK, CUES, QUESTION
from examples.two_step import TwoStep
from marl import Agent
from marl.learners import ALGORITHMS
from marl.learners.common.checkpoints import WEIGHTS
from marl_arena.agents.policy import Policy
from tests.e2e.commands import ROOT
from tests.server.toys import ENVS

pytestmark = pytest.mark.usefixtures("forked")

EXAMPLES = {"cue": f"{ROOT}/examples/cue.py:Cue", "two": f"{ROOT}/examples/two_step.py:TwoStep"}
TALK = "mpe/simple_speaker_listener-v4"
QUICK = {"warmup": 32, "batch_size": 8, "hidden": [8], "burn_in": 2, "sequence_length": 3}


@pytest.fixture(scope="module")
def train():
    """Trains one learner in this process, in all the seats, and returns it."""

    def train(env, algorithm, steps, kwargs=None, **settings):
        class Built(Agent):
            def __new__(cls, setup):
                return ALGORITHMS[algorithm].build(setup)

        client.create_match(env, name="m", copies=16, workers=1, steps=steps, kwargs=kwargs, seed=0)
        try:
            return client.play(Built, "m", settings=settings)
        finally:
            client.delete_match("m")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with (
        marl_server.serve(envs=ENVS | EXAMPLES) as server,
        marl_client.connect(server.address) as client,
    ):
        yield train
    torch.set_num_threads(threads)


def policy(learner, seat):
    seat = learner.setup.seats[seat]
    setup = replace(learner.setup, seats={seat.name: seat}, training=False)
    agent = ALGORITHMS[learner.settings.algorithm].build(setup)
    agent.load(learner.save())
    return Policy(lambda copies: agent, seat, remembers=True)


@pytest.mark.parametrize(("algorithm", "payoff"), [("qmix", 8), ("vdn", 7)])
def test_under_uniform_exploration_qmix_solves_the_two_step_game_and_vdn_does_not(
    train, algorithm, payoff
):
    settings = {"epsilon_min": 1, "warmup": 256, "hidden": [32], "lr": 0.01, "tau": 0.2}
    learner = train("two", algorithm, 2_000, rate=0.2, **settings)
    policies = {seat: policy(learner, seat) for seat in learner.setup.seats}
    env = TwoStep()
    observations, _ = env.reset()
    while env.agents:
        observations, rewards, *_ = env.step(
            {s: policies[s].act(observations[s]) for s in policies}
        )
    assert rewards == {"agent_0": payoff, "agent_1": payoff}


def test_recurrent_dqn_recalls_a_cue_and_forgets_it_with_the_episode(train):
    memory = {"recurrent": "lstm", "burn_in": 2, "sequence_length": 3, "priority_exponent": 0.6}
    settings = {"warmup": 256, "hidden": [16], "lr": 0.03, "n_step": 1, "rate": 0.1}
    player = policy(train("cue", "dqn", 2_000, {"delay": 2}, **memory, **settings), "agent_0")
    for cue in range(CUES):
        player.reset()
        assert [player.act(seen) for seen in (cue, BLANK, QUESTION)][-1] == cue


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        pytest.param("classic/tictactoe-v3", "dqn", {"pool": 2, "pool_every": 50}, id="self-play"),
        pytest.param("Relay", "qmix", {"priority_exponent": 0.6}, id="seats die and come late"),
    ],
)
def test_a_memory_is_trained_whenever_its_seats_move(train, env, algorithm, settings):
    learner = train(env, algorithm, 320, recurrent="gru", **QUICK, **settings)
    untrained = ALGORITHMS[algorithm].build(learner.setup)
    before, after = (safetensors.numpy.load(x.save()[WEIGHTS]) for x in (untrained, learner))
    assert not np.array_equal(*(each["critic.0.cell.weight_hh_l0"] for each in (before, after)))


def test_a_run_of_unequal_seats_resumes_plays_one_seat_and_enters_a_tournament(served, tmp_path):
    run, quiet = tmp_path / "run", {"progress": False}
    settings = QUICK | {"recurrent": "gru"}
    first = marl_arena.train(
        TALK, algo="qmix", steps=200, copies=4, set=settings, out=run, eval_episodes=0, **quiet
    )
    longer = marl_arena.train(resume=run, steps=400, eval_episodes=4, **quiet)
    assert longer.learners[0].updates > first.learners[0].updates > 0
    assert [team.seats for team in longer.teams] == [["speaker_0", "listener_0"]]
    assert longer.evaluation.episodes == 4
    assert marl_arena.load(run, "listener_0").act(np.zeros(11)) in range(5)
    entrants = {"qmix": run, "random": "random"}
    result = marl_arena.tournament(TALK, entrants, blocks=1, out=tmp_path / "cup", **quiet)
    assert {(entry.name, entry.forfeits) for entry in result.standings} == {
        ("qmix", 0),
        ("random", 0),
    }
