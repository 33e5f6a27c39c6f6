"""`marl watch`, on each of the three things that it takes."""

import json

from PIL import Image, ImageSequence

import marl_arena
from tests.e2e.commands import COUNTER

BOARD = "classic/tictactoe-v3"


def durations(path):
    with Image.open(path) as gif:
        return [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]


def test_a_run_shows_the_episode_that_eval_plays(marl, served):
    small = {"kw": {"N": 2, "max_cycles": 4, "continuous_actions": True}, "steps": 8, "copies": 1}
    marl_arena.train("mpe/simple_spread-v4", group={"*": "random"}, out="run", **small)
    film = marl("watch", "run", "--json").json()
    evaluated = marl("eval", "run", "--episodes", 1, "--json").json()["returns"]
    assert {seat: round(evaluated[seat]["mean"] - r, 4) for seat, r in film["returns"].items()} == {
        "agent_0": 0,
        "agent_1": 0,
    }
    assert sum(durations("run/episode.gif")) == 4 * 100 + 1500  # Equal frames are merged.


def test_a_tournaments_game_has_a_frame_for_each_move(marl):
    def first(observation, mask):
        return mask.argmax()

    marl_arena.tournament(BOARD, {"a": first, "b": first}, blocks=1, move_time=0, out="cup")
    film = marl("watch", "cup", "--game", 2, "--json").json()
    assert film["returns"] == {"player_1": 1, "player_2": -1}
    assert len(durations("cup/game-2.gif")) == 8
    assert "--game ID" in marl("watch", "cup").err


def test_a_record_is_checked_before_it_is_believed(marl, tmp_path, address):
    def watch(*flags, **changes):
        record = {"version": 1, "env": "CartPole-v1", "kwargs": {}, "api": "gymnasium", "seed": 1}
        record |= {"episode": 0, "actions": [{"agent_0": 1}] * 3, "returns": {"agent_0": 3}}
        (tmp_path / "a.jsonl").write_text(json.dumps(record | changes))
        return marl("watch", "a.jsonl", *flags)

    for changes, advice in [({"env": COUNTER}, "--trust"), ({"actions": 1}, "not a record")]:
        result = watch(**changes)
        assert (result.status, advice in result.err) == (2, True)
    assert "draws no pictures" in watch("--server", address, env="counter").err
    assert "step 0 of the record" in watch("--server", address, actions=[{"x": 1}]).err
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert "another game" in watch("--server", address, returns={"agent_0": 9}).err
    assert watch("--server", address).err == ""


def test_an_upstream_env_that_needs_a_screen_says_so_in_one_line(marl, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    record = {"version": 1, "env": "rware-tiny-2ag-v2", "kwargs": {}, "api": "gymnasium"}
    record |= {"seed": 1, "episode": 0, "actions": [], "returns": {}}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    status, _, complaint = marl("watch", "a.jsonl")
    assert (status, complaint.count("\n")) == (2, 1)
    assert complaint.startswith("error: env 'rware-tiny-2ag-v2' cannot draw: ")
