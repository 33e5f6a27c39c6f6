"""Encrypted connections, and learners on other machines."""

import csv
import json
import pickle
import shlex
import signal
import socket
import ssl
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import safetensors.numpy

import marl_client
import marl_server
from marl.errors import InputError
from marl.replay.buffer import ReplayBuffer
from tests.e2e.certificates import self_signed
from tests.e2e.commands import COUNTER, QUICK, SPREAD, Command, wait_until


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    return *self_signed(folder), *self_signed(folder, "other", "DNS:other.invalid")


@pytest.fixture(scope="module")
def secure(pems):
    with marl_server.serve(tls_cert=pems[0], tls_key=pems[1], envs={"counter": COUNTER}) as server:
        yield server.address


def test_commands_their_agents_and_pickled_envs_use_tls(marl, secure, pems):
    flags = ("--seat", "*=random", "--episodes", 2, "--server", secure, "--tls-ca", pems[0])
    assert marl("eval", "counter", *flags, "--json").json()["episodes"] == 2
    with marl_client.connect(secure, tls_ca=pems[0]) as client:
        env = client.make("gymnasium", "counter")
        with env, pickle.loads(pickle.dumps(env)) as twin:
            assert twin.reset(seed=1)[0] == [0]


def test_a_private_servers_own_agents_need_no_name_in_its_certificate(marl, pems, monkeypatch):
    monkeypatch.setenv("MARL_TLS_CA", str(pems[0]))
    flags = ("--tls-cert", pems[2], "--tls-key", pems[3], "--blocks", 1, "--json")
    assert marl("tournament", COUNTER, "a=random", "b=random", *flags).json()["games"] == 2


def test_each_way_of_getting_tls_wrong_is_named(secure, address, pems):
    cert, key, other, other_key = pems
    for server, ca, message in [
        (secure, None, "If it uses TLS, give --tls-ca"),
        (secure, other, "a certificate that .*other.pem vouches for"),
        (secure.replace("127.0.0.1", "localhost"), cert, "under that host name"),
        (address, cert, "does not answer in TLS"),
        (secure, key, "holds no certificate"),
        (secure, "missing.pem", "cannot read the certificate"),
    ]:
        with pytest.raises(InputError, match=message):
            marl_client.connect(server, tls_ca=ca)
    for files, message in [
        ((cert, None), "needs both"),
        ((cert, other_key), "not a certificate and its own unencrypted key"),
        ((cert, "missing.key"), "cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            marl_server.serve(tls_cert=files[0], tls_key=files[1])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ed25519", "an Ed25519 key"),
        ("P-521", "a P-521 key"),
        ("ed448", "an Ed448 key"),
        ("P-224", "a rare kind of key"),
        ("rsa-pss", "a rare kind of key"),
    ],
)
def test_a_key_that_grpc_cannot_use_is_refused_by_name_at_the_start(marl, tmp_path, kind, name):
    cert, key = self_signed(tmp_path, kind=kind)
    tls = ("--tls-cert", cert, "--tls-key", key, "--web", "127.0.0.1:0")
    result = marl("tournament", COUNTER, "a=random", "b=random", *tls)
    assert (result.status, f"{cert} has {name}, which gRPC cannot use" in result.err) == (2, True)
    with pytest.raises(InputError, match="RSA, or ECDSA with P-256 or P-384"):
        marl_server.serve(tls_cert=cert, tls_key=key)


@pytest.mark.parametrize(("kind", "issuers"), [("rsa", "ed25519"), ("P-384", "P-521")])
def test_only_the_servers_own_key_need_be_usable_in_a_chain(tmp_path, kind, issuers):
    issuer = self_signed(tmp_path, "issuer", kind=issuers)
    cert, key = self_signed(tmp_path, kind=kind, issuer=issuer)
    cert.write_text(key.read_text() + cert.read_text() + issuer[0].read_text())
    with (
        marl_server.serve(tls_cert=cert, tls_key=key, web="127.0.0.1:0") as server,
        marl_client.connect(server.address, tls_ca=issuer[0]) as client,
    ):
        assert len(client.create_table("t", 1)) == 0
        trusting = ssl.create_default_context(cafile=issuer[0])
        trusting.verify_flags &= ~ssl.VERIFY_X509_STRICT  # These have no key usage.
        with urlopen(f"{server.web_url}health", context=trusting) as page:
            assert page.read() == b"ok\n"


def saved():
    """The last checkpoint's steps, its table, and each learner's count of optimiser steps."""
    last = max(Path("run/checkpoints").iterdir(), key=lambda folder: int(folder.name))
    table = ReplayBuffer.from_bytes((last / "tables/0.safetensors").read_bytes())
    states = [safetensors.numpy.load_file(path) for path in sorted(last.glob("players/*/train*"))]
    updates = [int(state["actor_optimiser/steps"]) for state in states]
    return json.loads((last / "match.json").read_text())["steps"], table, updates


def test_remote_learners_resume_over_tls_with_their_tickets_and_no_shared_disk(marl, pems):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        listen = ("--listen", f"127.0.0.1:{unused.getsockname()[1]}")
    hosting, tickets = (
        (*listen, "--tls-cert", pems[0], "--tls-key", pems[1]),
        Path("run/tickets.csv"),
    )

    def lines():
        wait_until(tickets.exists)
        rows = list(csv.DictReader(tickets.read_text().splitlines()))
        tickets.unlink()
        return [shlex.split(row["command"])[3:] for row in rows]

    def learners(stack):
        for folder, line in zip(("left", "right"), first, strict=True):
            Path(folder).mkdir(exist_ok=True)
            yield stack.enter_context(Command("agent", "ddpg", *line, *QUICK, cwd=folder))

    with ExitStack() as stack:
        flags = ("--seat", "*=remote", "--steps", 10**9, "--out", "run")
        training = stack.enter_context(Command("train", *SPREAD, *flags, *hosting))
        first = lines()
        both, metrics = list(learners(stack)), Path("run/metrics.csv")
        wait_until(lambda: metrics.exists() and "actor_loss" in metrics.read_text())
        training.send_signal(signal.SIGTERM)
        assert [job.result().status for job in (training, *both)] == [130, 1, 1]
    steps, table, updates = saved()

    with ExitStack() as stack:
        flags = ("--resume", "run", "--steps", steps + 320, "--json")
        training = stack.enter_context(Command("train", *flags, *hosting))
        assert lines() == first
        assert [job.result().status for job in list(learners(stack))] == [0, 0]
        result = training.result().json()
    later_steps, later_table, later_updates = saved()

    assert later_steps == result["steps"] == steps + 320
    assert later_table.inserted == table.inserted + 2 * 320
    slots = np.arange(len(table))
    np.testing.assert_equal(later_table._columns.read(slots), table._columns.read(slots))
    assert later_updates == [learner["updates"] for learner in result["learners"]]
    assert all(0 < before < after for before, after in zip(updates, later_updates, strict=True))
    assert not [*Path("left").iterdir(), *Path("right").iterdir()]
