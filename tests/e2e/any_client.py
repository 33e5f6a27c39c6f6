"""What the client of every language promises. A subclass names its random agent's command."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import marl_client
import marl_server
from marl.v1.play_pb2 import Clock
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_client.client import open_connection
from marl_client.services import TournamentClient
from tests.e2e.certificates import self_signed
from tests.e2e.commands import ROOT, Command

FLAKY = f"{ROOT}/tests/e2e/faulty_envs.py:Flaky"
TICKET = "f00dfacef00dface"


class AnyClient:
    @pytest.fixture(scope="class")
    @staticmethod
    def secure(tmp_path_factory):
        cert, key = self_signed(tmp_path_factory.mktemp("tls"))
        with marl_server.serve(tls_cert=cert, tls_key=key, envs={"flaky": FLAKY}) as server:
            yield server.address, cert

    def test_it_plays_over_tls_and_goes_on_after_void_episodes(self, command, secure, marl):
        address, cert = secure
        flags = ("--server", address, "--tls-ca", cert, "--episodes", 20, "--copies", 2)
        result = marl("eval", "flaky", "--seat", f"*=cmd:{command}", *flags, "--seed", 0, "--json")
        assert 0 < result.json()["voided"] == 20 - result.json()["episodes"] < 10

    def test_each_way_of_getting_tls_wrong_is_named(self, command, secure, tmp_path):
        address, cert = secure
        other, key = self_signed(tmp_path, "other", "DNS:other.invalid")
        (empty := tmp_path / "empty.pem").touch()
        with marl_server.serve(tls_cert=other, tls_key=key) as named, marl_server.serve() as plain:
            for server, ca, message in [
                (address, "", "hangs up. If it uses TLS, set MARL_TLS_CA"),
                (address, other, f"has no certificate that {other} vouches for"),
                (named.address, other, "has a certificate for another host name"),
                (plain.address, cert, "does not answer in TLS"),
                (address, empty, f"{empty} holds no certificate"),
                (address, tmp_path / "missing.pem", "cannot read the certificate"),
            ]:
                with started(command, server, TICKET, ca) as agent:
                    status, out, err = agent.result()
                assert (status, message in err, TICKET in out + err) == (1, True, False), err

    def test_an_entrant_outlives_a_restart_that_takes_longer_than_its_grace(
        self, command, tmp_path
    ):
        clock = Clock(move_seconds=0.001, reserve_seconds=600)  # The grace is half a move's time.
        env = encode_env("classic/tictactoe-v3", {})
        settings = TournamentSettings(env=env, blocks=1, clock=clock, wait_seconds=600)
        with ExitStack() as stack:
            servers = [stack.enter_context(marl_server.serve(data=tmp_path))]
            address = servers[0].address

            def restart_once(observation, mask):
                if len(servers) == 1 and observation["observation"].any():
                    servers[0].close()
                    servers.append(stack.enter_context(marl_server.serve(address, data=tmp_path)))
                return mask.argmax()

            connection = open_connection(address, None)
            stack.enter_context(connection.channel)
            cup = TournamentClient(connection, "cup")
            ours, theirs = cup.create(settings, [Entrant(name="a"), Entrant(name="b")]).entrants
            agent = stack.enter_context(started(command, address, theirs.ticket))
            with ThreadPoolExecutor() as threads, marl_client.connect(address) as client:
                playing = threads.submit(client.play, restart_once, ticket=ours.ticket)
                result = agent.result()
                assert (result.status, result.err) == (0, "")
                playing.result()
            assert len(servers) == 2
            assert [len(game.forfeits) for game in cup.games()] == [0, 0]

    def test_a_ticket_for_a_tournament_that_has_ended_says_so(self, command):
        settings = TournamentSettings(env=encode_env("classic/tictactoe-v3", {}), blocks=1)
        with marl_server.serve() as server, marl_client.connect(server.address) as client:
            cup = TournamentClient(client._connection, "cup")
            first, _ = cup.create(settings, [Entrant(name="a"), Entrant(name="b")]).entrants
            cup.stop()
            with started(command, server.address, first.ticket) as agent:
                result = agent.result()
        assert result.status == 1 and "the ticket's tournament has already ended" in result.err


def started(command, server, ticket, ca=""):
    program, *arguments = shlex.split(command)
    variables = {"MARL_SERVER": server, "MARL_TICKET": ticket, "MARL_TLS_CA": str(ca)}
    return Command(*arguments, program=program, env=os.environ | variables)
