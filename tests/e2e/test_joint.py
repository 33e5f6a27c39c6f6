"""Joint tables on a real server, and MADDPG on them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import marl_arena
import marl_client
import marl_server
from marl import InputError, LessonRequest, Report
from marl.agent import RandomAgent
from tests.e2e.commands import QUICK, ROOT, run
from tests.server.toys import ENVS

pytestmark = pytest.mark.usefixtures("forked")

SIGNALS = f"{ROOT}/tests/e2e/signals.py:Signals"


class Member(RandomAgent):
    """Keeps its lessons, and tells its teammates how many it has had."""

    def __init__(self, setup):
        super().__init__(setup)
        self.lessons = LessonRequest(batch_size=16, warmup=0, joint=True, **setup.settings)
        self.learned = []

    def learn(self, lesson):
        self.learned.append(lesson)
        return Report(shared={"count": np.array(len(self.learned))})


@pytest.fixture
def client():
    with marl_server.serve(envs=ENVS) as server, marl_client.connect(server.address) as client:
        yield client


def play(client, env, players, **options):
    """Each of the players takes the seats that match its glob, and all are one team."""
    client.create_match(env, name="m", teams=["*"], copies=2, workers=1, episodes=8, **options)
    with ThreadPoolExecutor(len(players)) as pool:
        return list(pool.map(client.play, players.values(), ["m"] * len(players), players))


def test_a_lesson_has_every_seats_part_of_the_same_steps(client):
    players = {"unit_[01]": Member, "unit_2": RandomAgent, "referee": Member}
    pair, _, referee = play(client, "Squads", players, kwargs={"referee": True})
    assert len(pair.learned) == 2 * len(referee.learned) == 2 * 8 * 3
    for learner in (pair, referee):
        for lesson in learner.learned:
            assert list(lesson.joint) == ["unit_0", "unit_1", "unit_2", "referee"]
            for index, (name, steps) in enumerate(lesson.joint.items()):
                assert lesson.present[name].all()
                assert (steps.observation == index).all()
                assert np.array_equal(steps.reward, steps.action)
                assert np.array_equal(steps.episode, lesson.transitions.episode)
                assert np.array_equal(steps.move, lesson.transitions.move)
    assert (referee.learned[-1].transitions.seat == 3).all()
    assert list(referee.learned[-1].shared) == ["unit_0"]
    assert 0 < referee.learned[-1].shared["unit_0"]["count"] < len(pair.learned)


def test_seats_that_die_come_late_or_never_play_are_absent(client):
    (learner,) = play(client, "Relay", {"*": Member})
    for lesson in learner.learned:
        step = lesson.joint["1"].observation
        expected = {"0": step < 2, "1": step < 4, "2": step >= 2, "3": step < 0}
        for name, steps in lesson.joint.items():
            assert np.array_equal(lesson.present[name], expected[name])
            assert np.array_equal(steps.next_observation, (step + 1) * expected[name])
            assert np.array_equal(steps.reward, (steps.action + 1) * expected[name])
    assert set(learner.learned[-1].joint["1"].observation) == {0, 1, 2, 3}


@pytest.mark.parametrize(("env", "settings"), [("Turns", {}), ("Squads", {"n_step": 2})])
def test_a_joint_table_needs_single_steps_that_all_take_together(client, env, settings):
    client.create_match(env, name="m", episodes=1)
    with pytest.raises(InputError, match="n_step=1 and an env whose seats move at the same time"):
        client.play(Member, "m", settings=settings)


def test_maddpg_is_refused_on_a_turn_based_env(marl, served, tmp_path):
    result = marl("train", "classic/tictactoe-v3", "--group", "*=maddpg", "--out", "run")
    assert result.status == 2
    assert "whose seats move at the same time" in result.err
    assert "Traceback" not in result.err
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def signals(tmp_path_factory):
    """The folder and the result of a run in which one process holds both listeners."""
    path = tmp_path_factory.mktemp("runs") / "signals"
    players = ("--seat", "speaker=maddpg", "--group", "listener_*=maddpg")
    settings = ("--set", "warmup=64", "--set", "batch_size=64", "--set", "rate=0.125")
    budget = ("--steps", 1600, "--copies", 16, "--workers", 1, "--device", "cpu")
    return path, run("train", SIGNALS, *players, *settings, *budget, "--out", path, "--json").json()


def test_unequal_seats_in_two_processes_learn_from_one_table(signals):
    _, trained = signals
    assert trained["teams"] == [{"seats": ["speaker", "listener_0", "listener_1"], "rows": 1600}]
    speaker, listeners = trained["learners"]
    assert speaker["pid"] != listeners["pid"]
    assert trained["evaluation"]["total"]["mean"] > 2.8


def test_an_actor_plays_without_its_team(signals):
    path, _ = signals
    speaker = marl_arena.load(path, seat="speaker")
    assert [speaker.act(1), speaker.act(2)] == [0, 1]
    assert marl_arena.load(path, seat="listener_1").act([-1])[0] < -0.9
    seats = {"speaker": path, "listener_*": "random"}
    returns = marl_arena.evaluate(SIGNALS, seat=seats, episodes=8, progress=False).returns
    assert returns["speaker"].mean == 1


def test_a_learner_trains_beside_a_teammate_that_shares_nothing(marl, served):
    players = ("--seat", "speaker_0=random", "--seat", "listener_0=maddpg", "--team", "*")
    budget = ("--steps", 400, "--copies", 8, "--out", "run", "--json")
    trained = marl("train", "mpe/simple_speaker_listener-v4", *players, *QUICK, *budget).json()
    assert trained["teams"] == [{"seats": ["speaker_0", "listener_0"], "rows": 400}]
    assert trained["learners"][0]["updates"] > 0
