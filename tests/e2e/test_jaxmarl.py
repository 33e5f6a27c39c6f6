"""JaxMARL's envs, in their own Python environment, against its own loop there."""

import json
import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import marl_client
import marl_server
from marl.agent import RandomAgent
from marl.envs.families import family_of
from marl.wire.envs import encode_env
from marl_client.client import open_stream
from marl_client.play import play
from marl_client.services import MatchClient, match_settings
from tests.e2e.commands import ROOT, built, run

SMAX = "HeuristicEnemySMAX"
GAMES = {
    SMAX: {"map": "2s3z"},
    "hanabi": {"num_colors": 2},
    "overcooked": {"layout": "asymm_advantages", "max_steps": 6},
}


def test_rows_are_upstreams_and_smax_trains(tmp_path, monkeypatch):
    """One test, so that each env is compiled once."""
    family = family_of("jaxmarl/")
    python = sys.executable if family.installed else family.own_python
    built(Path(python or f"{sys.prefix}-jaxmarl"), "make jaxmarl")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # It compiles sooner.
    with marl_server.serve() as server, marl_client.connect(server.address) as client:
        games = {name: played(client, name) for name in reversed(GAMES)}
        flags = ("--kw", "map=2s3z", "--algo", "mappo", "--copies", 2, "--steps", 200, "--json")
        flags += ("--eval-episodes", 2, "--server", server.address, "--out", tmp_path / "run")
        assert run("train", f"jaxmarl/{SMAX}", *flags).json()["steps"] == 200

    given = {name: (GAMES[name], [game[:2] for game in games[name]]) for name in games}
    loop = [python, ROOT / "tests/e2e/jaxmarl_loop.py", tmp_path / "theirs"]
    subprocess.run(loop, input=pickle.dumps(given), check=True)
    for name, theirs in pickle.loads((tmp_path / "theirs").read_bytes()).items():
        assert len(theirs) == 3
        for (_, _, ours), episode in zip(games[name], theirs, strict=True):
            assert ours.keys() == episode.keys()
            for seat, rows in ours.items():
                for row, (observation, mask, reward, done) in zip(rows, episode[seat], strict=True):
                    np.testing.assert_allclose(row.observation[0], observation, atol=1e-4)
                    assert (row.mask is None and mask is None) or (row.mask[0] == mask).all()
                    assert row.reward[0] == pytest.approx(reward, abs=1e-5)
                    is_timed = name == "overcooked"
                    assert (row.terminated[0], row.truncated[0]) == (
                        done > is_timed,
                        done & is_timed,
                    )


def played(client, name):
    """Each of three episodes' seed, actions, and rows by seat."""
    rows = defaultdict(lambda: defaultdict(list))

    class Observer:
        def on_start(self, start, agent): ...
        def on_progress(self, progress): ...
        def on_rows(self, step, all_rows):
            for some in all_rows:
                for i, episode in enumerate(some.episode):
                    rows[episode][some.seat].append(some[i : i + 1])

    matches = MatchClient(client._connection)
    settings = match_settings(name=name, copies=2, episodes=3, seed=0, record=True)
    settings.env.CopyFrom(encode_env(f"jaxmarl/{name}", GAMES[name]))
    matches.create(settings)
    stream, join = open_stream(client._connection, name, [], None)
    play(stream, join, RandomAgent, device="cpu", settings={}, about={}, observer=Observer())
    records = [json.loads(line) for page in matches.results(name, 0) for line in page.records]
    return [(record["seed"], record["actions"], rows[record["episode"]]) for record in records]
