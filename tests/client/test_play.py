"""`client.play`, against a server on a loopback socket."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import data_equivalence

import marl
import marl_client
from marl import spaces
from marl.agent import RandomAgent
from marl.errors import ArenaError, NotFoundError
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_client.play import LearningLoop
from marl_client.services import TournamentClient
from tests.toy_envs import SPACES


class Diarist(RandomAgent):
    """Keeps all that it is given."""

    lessons = marl.LessonRequest(batch_size=4, warmup=0, capacity=50)

    def __init__(self, setup):
        super().__init__(setup)
        self.calls, self.remembered, self.learned = [], [], []

    def act(self, rows):
        self.calls.append("act")
        return super().act(rows)

    def remember(self, transitions):
        self.calls.append("remember")
        self.remembered.append(transitions)

    def learn(self, lesson):
        self.calls.append("learn")
        self.learned.append(lesson)


@pytest.mark.parametrize("name", SPACES)
def test_space_crosses_a_match_as_observation_action_and_lesson(client, name):
    client.create_match("Echo", name="m", kwargs={"space": name}, copies=2, workers=1, episodes=2)
    agent = client.play(Diarist, "m")
    assert agent.setup.seat.action_space == agent.setup.seat.observation_space == SPACES[name]
    assert (len(agent.remembered), len(agent.learned)) == (3, 6)
    for some in agent.remembered + [lesson.transitions for lesson in agent.learned]:
        assert data_equivalence(some.next_observation, some.action, exact=True)
        assert all(seen in SPACES[name] for seen in spaces.unstack(SPACES[name], some.observation))


@pytest.mark.parametrize("name", SPACES)
def test_function_is_called_with_the_envs_own_observation(client, name):
    seen = []

    def repeat(observation, mask):
        seen.append(observation in SPACES[name] and mask is None)
        return observation

    client.create_match("Echo", name="m", kwargs={"space": name}, episodes=1)
    client.play(repeat, "m")
    assert seen == [True] * 3


def test_function_is_given_the_mask(client):
    masks = []
    client.create_match("Turns", name="m", episodes=1)
    client.play(lambda _, mask: masks.append(mask.tolist()) or mask.argmax(), "m")
    assert masks == [[False, True]] * 4


def test_messages_over_four_mebibytes_cross_both_ways(client):
    class Mirror(Diarist):
        lessons = None

        def act(self, rows):
            return rows.observation[:, ::-1]

    client.create_match("Wide", name="m", episodes=1)
    (step,) = client.play(Mirror, "m").remembered
    assert np.array_equal(step.observation[0], np.arange(5_000_000) % 251)
    assert np.array_equal(step.next_observation[0], step.observation[0, ::-1])


def test_loop_remembers_then_acts_then_learns(client):
    client.create_match("Counter", name="m", episodes=1)
    agent = client.play(Diarist, "m", settings={"lr": 1})
    assert agent.calls == ["act", *["remember", "act", "learn"] * 2, "remember", "learn"]
    assert agent.setup.settings == {"lr": 1}


def test_only_act_is_called_unless_training(client):
    client.create_match("Counter", name="m", episodes=1, training=False)
    assert client.play(Diarist, "m").calls == ["act"] * 3


@pytest.mark.parametrize("mapping", [dict, MappingProxyType])
def test_teammate_gets_tensors_as_they_were_when_reported(client, mapping):
    class Sharer(Diarist):
        weights = np.zeros(1)

        def act(self, rows):
            self.weights[0] = -1
            return super().act(rows)

        def learn(self, lesson):
            self.weights[0] = 5
            return marl.Report(shared=mapping({"actor": self.weights}))

    client.create_match("Squads", name="m", steps=6)
    with ThreadPoolExecutor() as pool:
        pool.submit(client.play, Sharer, "m", "unit_0")
        pool.submit(client.play, RandomAgent, "m", "unit_2")
        teammate = client.play(Diarist, "m", "unit_1")
    assert teammate.learned[-1].shared["unit_0"]["actor"].tolist() == [5]


def test_metrics_are_logged_as_they_were_when_reported():
    setup = marl.Setup(seats={"a": marl.Seat("a", 0, Discrete(2), Discrete(2))})
    loop, reused = LearningLoop(RandomAgent(setup), setup), {}
    for loss in (1.0, 3.0):
        reused["loss"] = loss
        loop._collect(marl.Report(MappingProxyType(reused)))
    assert loop.progress().metrics == {"loss": 2.0}


def test_live_teams_table_can_be_sampled(client):
    class Peeker(Diarist):
        def learn(self, lesson):
            self.learned.append(client.table("m/agent_0").sample(64))

    client.create_match("Counter", name="m", steps=3)
    last = client.play(Peeker, "m").learned[-1]
    assert (last["next_observation"] == last["observation"] + 1).all()
    assert set(last["move"]) == {0, 1, 2}


def test_agent_that_raises_tells_the_others_why(client):
    client.create_match("Turns", name="m")
    with ThreadPoolExecutor() as pool:
        other = pool.submit(client.play, RandomAgent, "m", ["b", "c"])
        with pytest.raises(ZeroDivisionError):
            client.play(lambda observation, mask: 1 / 0, "m", "a")
        with pytest.raises(marl.ArenaError, match="a left: ZeroDivisionError"):
            other.result()


def test_agent_that_cannot_be_built_frees_its_seat(client):
    class Broken(marl.Agent):
        def __init__(self, setup):
            raise OSError("no weights")

    client.create_match("Counter", name="m", episodes=1)
    with pytest.raises(OSError, match="no weights"):
        client.play(Broken, "m")
    assert len(client.play(Diarist, "m").remembered) == 3


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("action", "reason"), [(7, "7 is outside"), (None, "Discrete")])
def test_wrong_action_raises_with_the_reason(client, training, action, reason):
    client.create_match("Counter", name="m", training=training)
    with pytest.raises(marl.InputError, match=reason):
        client.play(lambda observation, mask: action, "m")


def test_priorities_of_the_wrong_shape_are_named(client):
    class Careless(Diarist):
        def learn(self, lesson):
            return marl.Report(priorities=1.0)

    client.create_match("Counter", name="m", steps=5)
    with pytest.raises(marl.InputError, match="one value for each id"):
        client.play(Careless, "m")


def test_wrong_arguments_are_named(client):
    client.create_match("Counter", name="m")
    with pytest.raises(marl.InputError, match="function of"):
        client.play(lambda observation: 0, "m")
    with pytest.raises(NotFoundError, match="Did you mean 'agent_0'"):
        client.play(RandomAgent, "m", "agent0")
    with pytest.raises(marl.InputError, match="copies must be"):
        client.create_match("Counter", name="other", copies=0)


def test_absent_server_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(marl.InputError, match="no server answers"):
            marl_client.connect(f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_ticket_for_a_tournament_that_has_ended_says_so(server):
    settings = TournamentSettings(env=encode_env("classic/tictactoe-v3", {}), blocks=1)
    with marl_client.connect(server.address) as client:
        hosted = TournamentClient(client._connection, "over")
        first, _ = hosted.create(settings, [Entrant(name="a"), Entrant(name="b")]).entrants
        hosted.stop()
        with pytest.raises(ArenaError, match="the ticket's tournament has already ended"):
            client.play(lambda observation, mask: 0, ticket=first.ticket)
