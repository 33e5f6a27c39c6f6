"""Whole tournaments in the sandbox, and `stdio:` bots in each command."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import marl_server
from tests.arena.policies import write_model
from tests.e2e import test_sandbox
from tests.e2e.certificates import self_signed
from tests.e2e.commands import MARL, ROOT, built, run
from tests.e2e.test_sandbox import folder, holding
from tests.e2e.test_tournaments import PATIENT, TICTACTOE, by_name, table

pytestmark = test_sandbox.pytestmark
EXAMPLES = ROOT / "examples/bots"
QUICK = ("--sandbox", "--blocks", 1, "--seed", 1, "--out", "cup", "--json")
PERL = f"stdio:{EXAMPLES / 'any_legal.pl'}"


def forfeits(result):
    return {name: standing["forfeits"] for name, standing in by_name(result.json()).items()}


def test_every_kind_of_entrant_plays_in_the_sandbox(marl):
    write_model(Path("policy.onnx"), TICTACTOE, hidden=[8])
    for name in ("python", "c"):
        Path(name).mkdir()
    for copy in ("lowest.py", "python/helper.py"):
        shutil.copy(EXAMPLES / "lowest.py", copy)
    Path("python/bot.py").write_text("from helper import act\n")
    subprocess.run(["cc", "-Wall", "-Werror", "-o", "c/play", EXAMPLES / "lowest.c"], check=True)
    entrants = {
        "file": EXAMPLES / "lowest.py",
        "module": "lowest:act",
        "folder": "python",
        "play": "c",
        "run": folder("grpc", "exec python -m marl_client random"),
        "cmd": f"cmd:{sys.executable} -m marl_client {shlex.quote(str(EXAMPLES / 'lowest.py'))}",
        "stdio": PERL,
        "model": "policy.onnx",
        "trained": "policy",
    }
    named = (f"{name}={agent}" for name, agent in entrants.items())
    result = marl("tournament", TICTACTOE, *named, "--gauntlet", "file", *PATIENT, *QUICK)
    assert forfeits(result) == dict.fromkeys(entrants, 0)
    assert (by_name(result.json())["play"]["wins"], by_name(result.json())["file"]["games"]) == (
        1,
        16,
    )


def test_stockfish_beats_random_at_chess_in_the_sandbox(marl):
    engine = built(Path("/usr/games/stockfish"), "apt-get install stockfish")
    fish = f"fish=stdio:python {shlex.quote(str(EXAMPLES / 'uci.py'))} {engine} 2000"
    result = marl("tournament", "classic/chess-v6", fish, "chance=random", *PATIENT, *QUICK)
    assert forfeits(result) == {"fish": 0, "chance": 0}
    assert by_name(result.json())["fish"]["wins"] == 2


def test_a_hog_loses_only_its_own_games_and_the_forfeit_names_the_reason(marl):
    hog = folder("hog", f"read -r line; {holding(300)}", name="play")
    entrants = (f"hog={hog}", f"honest={PERL}", "--memory", "128M")
    assert forfeits(marl("tournament", TICTACTOE, *entrants, *PATIENT, *QUICK)) == {
        "hog": 2,
        "honest": 0,
    }
    for game in table("cup/games.csv"):
        assert "it ran out of memory (limit 128 MiB)" in str(game)


def test_a_sandbox_reaches_a_shared_server_that_has_tls(marl):
    cert, key = self_signed(Path.cwd())
    Path("token").write_text("secret")
    with marl_server.serve(token="secret", tls_cert=cert, tls_key=key) as server:
        flags = ("--server", server.address, "--token-file", "token", "--tls-ca", cert)
        result = marl("tournament", TICTACTOE, "a=random", f"b={PERL}", *flags, *PATIENT, *QUICK)
    assert forfeits(result) == {"a": 0, "b": 0}


@pytest.mark.skipif(os.getuid() != 0, reason="all the other tests ran as an ordinary user")
def test_an_ordinary_user_has_the_same_sandbox_with_rlimits(tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "notes").write_text("0\n")
    forker = "read -r line; for i in $(seq 300); do sleep 60 & done; wait"
    folder(tmp_path / "forker", forker, name="play")
    folder(tmp_path / "honest", "test -e ../notes || exec ./any_legal.pl", name="play")
    shutil.copy(EXAMPLES / "any_legal.pl", tmp_path / "honest")
    entrants = ("forker=forker", "honest=honest")
    # In a view of its own, the folders that are root's alone hold only what the command needs.
    needed = [Path(at).resolve() for at in (sys.base_prefix, sys.prefix, ROOT, tmp_path)]
    closed = {at for path in needed for at in path.parents if not at.stat().st_mode & 0o001}
    view = ["--dev-bind", "/", "/", *(word for at in sorted(closed) for word in ("--tmpfs", at))]
    for path in needed:
        view += [word for at in reversed(path.parents) for word in ("--dir", at)]
        view += ["--bind", path, path]
    user = ("setpriv", "--reuid", 65534, "--regid", 65534, "--clear-groups", "env", "HOME=/none")
    words = (*view, *user, MARL, "tournament", TICTACTOE, *entrants, *PATIENT, *QUICK)
    result = run(*words, program="bwrap", cwd=tmp_path)
    assert forfeits(result) == {"forker": 2, "honest": 0}
    assert "rlimits" in result.err
    assert "too many processes" in (tmp_path / "cup/games.csv").read_text()


def test_a_stdio_bot_plays_the_same_moves_in_eval_and_from_the_light_client(marl):
    flags = ("--episodes", 8, "--copies", 1, "--seed", 3, "--json")
    direct = marl("eval", TICTACTOE, "--seat", f"*={PERL}", *flags).json()
    client = f"cmd:{sys.executable} -m marl_client {PERL}"
    seats = ("--seat", f"player_1={client}", "--seat", f"player_2={PERL}")
    assert marl("eval", TICTACTOE, *seats, *flags).json()["returns"] == direct["returns"]
