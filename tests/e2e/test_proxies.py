"""The client of every language, behind a reverse proxy."""

import shlex
import sys
from contextlib import closing

import pytest

import marl_client
import marl_server
from marl.system import addresses
from marl_arena.checks.client_under_test import Relay
from marl_server.rpc.matches import MatchService
from tests.e2e.certificates import self_signed
from tests.e2e.commands import ROOT, Command, built
from tests.e2e.proxies import proxy

TICTACTOE = "classic/tictactoe-v3"
NODE_AGENT = ROOT / "clients/node/dist/examples/random-agent.js"
COMMANDS = {
    "python": lambda: f"{shlex.quote(sys.executable)} -m marl_client random --match m --seat",
    "cpp": lambda: f"{built(ROOT / 'clients/cpp/build/random_agent')} m",
    "node": lambda: f"node {built(NODE_AGENT)} --match m --seat",
}


@pytest.fixture(scope="module")
def server():
    with marl_server.serve() as server:
        yield server.address


@pytest.fixture
def client(server):
    with marl_client.connect(server) as client:
        client.create_match(TICTACTOE, name="m", episodes=2)
        yield client
        client.delete_match("m")


@pytest.fixture
def start(monkeypatch):
    """Starts a language's random agent, in these seats of the match."""

    def start(language, address, seats="*", ca=""):
        monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
        monkeypatch.setenv("MARL_SERVER", address)
        monkeypatch.setenv("MARL_TLS_CA", str(ca))
        program, *arguments = shlex.split(COMMANDS[language]())
        return Command(*arguments, seats, program=program)

    return start


@pytest.mark.parametrize("language", COMMANDS)
@pytest.mark.parametrize("name", ["nginx", "haproxy"])
def test_a_player_rejoins_when_the_proxy_resets_its_stream(
    server, client, start, name, language, tmp_path
):
    """The proxy loses the server, and keeps its connection to the player."""

    def cut_and_move(observation, mask):
        cable.cut()
        return mask.argmax()

    with (
        closing(Relay(addresses.split(server)[1])) as cable,
        proxy(name, cable.address, tmp_path) as address,
        start(language, address, "player_2") as agent,
    ):
        client.play(cut_and_move, "m", "player_1")
        result = agent.result()
    assert result.status == 0, result.err


@pytest.mark.parametrize("language", COMMANDS)
def test_a_fault_in_the_server_still_ends_a_player_at_once(start, language, tmp_path, monkeypatch):
    calls = []

    async def fail(self, requests, context):
        calls.append(None)
        yield 1 / 0

    monkeypatch.setattr(MatchService, "Play", fail)
    with (
        marl_server.serve() as server,
        proxy("nginx", server.address, tmp_path) as address,
        start(language, address) as agent,
    ):
        status, _, err = agent.result()
    assert (status, "ZeroDivisionError; the log has more" in err, len(calls)) == (1, True, 1), err


@pytest.mark.parametrize(
    ("language", "kind", "version", "refusal"),
    [
        ("python", "P-256", 1.3, None),
        ("python", "ed25519", 1.3, "has an Ed25519 key, which gRPC cannot use"),
        ("python", "P-521", 1.3, "has a P-521 key, which gRPC cannot use"),
        ("cpp", "ed25519", 1.3, None),
        ("cpp", "P-521", 1.3, None),
        ("cpp", "P-521", 1.2, "such as P-521"),
        ("node", "ed25519", 1.3, None),
        ("node", "P-521", 1.3, None),
    ],
)
def test_a_proxys_key_works_or_is_named(
    server, client, start, language, kind, version, refusal, tmp_path
):
    cert, key = self_signed(tmp_path, kind=kind)
    tls = f"ssl; ssl_certificate {cert}; ssl_certificate_key {key}; ssl_protocols TLSv{version}"
    with (
        proxy("nginx", server, tmp_path, tls) as address,
        start(language, address, ca=cert) as agent,
    ):
        status, _, err = agent.result()
    assert (status > 0 and refusal in err) if refusal else status == 0, err
    if refusal and language == "python":
        assert len(err.splitlines()) == 1, err  # gRPC's own complaints are left out.
