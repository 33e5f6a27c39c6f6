"""A server in this process, with matches and tournaments in which a person has a seat."""

import threading
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
from gymnasium.spaces import Discrete

import marl
import marl_client
import marl_server
from marl.agent import Decision
from marl.ratings.standings import assess
from marl.v1 import tournament_pb2 as pb
from marl.wire.envs import decode_groups, encode_env, encode_groups
from marl.wire.games import decode_game
from marl_arena.launch.match import unique_name
from marl_arena.tournaments.command import settings_of
from marl_client.connection import Connection
from marl_client.services import MatchClient, TournamentClient, match_settings
from tests.server.tournaments.field import TOYS

TICTACTOE, LEDUC = "classic/tictactoe-v3", "classic/leduc_holdem-v4"
SECRET = "the hidden card is an ace"
"""What `Brittle` and `crashing` raise."""


def lowest(observation, mask):
    return 0 if mask is None else mask.argmax()


def crashing(observation, mask):
    raise RuntimeError(SECRET)


def crashing_once_begun(observation, mask):
    """In tic-tac-toe, at its second move."""
    return (crashing if mask.sum() < 8 else lowest)(observation, mask)


class Resigning(marl.Agent):
    def act(self, rows):
        return Decision(np.zeros(len(rows), int), resign=np.ones(len(rows), bool))


class Painted(marl.BatchedEnv):
    """Its picture grows brighter with each of its three steps."""

    possible_agents = ("a",)
    observation_spaces = action_spaces = dict.fromkeys("a", Discrete(4))

    def __init__(self, num_envs, hides=False, render_mode=None):
        self.num_envs, self.hides_information, self._time = num_envs, hides, np.zeros(num_envs, int)

    def reset(self, copies, seeds):
        self._time[copies] = 0
        return marl.TimeStep({"a": self._time[copies]})

    def step(self, actions):
        self._time += 1
        step = marl.TimeStep({"a": self._time.copy()})
        step.rewards, step.terminated = {"a": np.ones(self.num_envs)}, self._time == 3
        return step

    def render(self, copy):
        return np.full((32, 32, 3), 80 * self._time[copy], np.uint8)


def serve():
    return marl_server.serve(web="127.0.0.1:0", envs=TOYS | {"Painted": f"{__name__}:Painted"})


class Host:
    """The operator of one match or tournament. Bots play on threads."""

    def __init__(self, server, connection, stack):
        self.server, self.name, self._stack = server, unique_name("test"), stack
        self.matches = MatchClient(connection)
        self.tournaments = TournamentClient(connection, self.name)

    def match(self, env, agents, kwargs=None, max_episode_steps=None, **settings):
        """`agents` is by seat, with None for a person. Returns the people's tickets."""
        settings = match_settings(
            name=self.name,
            env=encode_env(env, kwargs or {}, max_episode_steps),
            players=encode_groups([seat] for seat in agents),
            **settings,
        )
        tickets = list(zip(agents.values(), self.matches.create(settings).tickets, strict=True))
        self._stack.callback(self.matches.discard, self.name)
        for agent, ticket in tickets:
            self.play(agent, ticket)
        return [ticket for agent, ticket in tickets if agent is None]

    def tournament(self, env, bots, kwargs=None, max_episode_steps=None, blocks=1, **rules):
        """Returns the ticket of "me". A bot that is None never joins. `rules` are the flags."""
        settings = settings_of(blocks, **rules)
        settings.env.CopyFrom(encode_env(env, kwargs or {}, max_episode_steps))
        entrants = [pb.Entrant(name="me", agent="human"), *(pb.Entrant(name=n) for n in bots)]
        me, *others = self.tournaments.create(settings, entrants).entrants
        self._stack.callback(self.tournaments.stop)
        for presence in others:
            self.play(bots[presence.entrant.name], presence.ticket)
        return me.ticket

    def resume(self, bots):
        for presence in self.tournaments.resume([]).entrants:
            self.play(bots.get(presence.entrant.name), presence.ticket)

    def standing(self):
        """That of "me", as the operator works it out."""
        status, games = self.tournaments.status(), [*map(decode_game, self.tournaments.games())]
        assessment = assess(status.settings.format, decode_groups(status.sides), ["me"], games)
        return next(standing for standing in assessment.standings if standing.name == "me")

    def play(self, agent, ticket):
        def play():
            with marl_client.connect(self.server.address) as client, suppress(Exception):
                client.play(agent, ticket=ticket)

        if agent:
            threading.Thread(target=play, daemon=True).start()


@contextmanager
def hosted(server):
    connection = Connection(server.address, None)
    with connection.channel, ExitStack() as stack:
        yield Host(server, connection, stack)
