"""`stdio:` programs: the line that they are sent, and what is said of each way to fail."""

import json
import os
import shlex
import shutil
import sys

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import marl
from marl.actions import ActionError
from marl.description import Seat
from marl.errors import ArenaError, InputError
from marl_arena.agents import names
from marl_arena.agents.policy import asking
from marl_client import stdio
from marl_client.names import parse_bot
from marl_client.stdio import StdioAgent
from tests.e2e.commands import alive, wait_until

SEAT = Seat("agent_0", 0, Discrete(5), Discrete(3))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says why a thread waits")


def shell(script):
    return f"stdio:sh -c {shlex.quote(script)}"


def agent(text, seat=SEAT, seed=0):
    return StdioAgent(parse_bot(text), marl.Setup(seats={seat.name: seat}, seed=seed))


def rows(count=1):
    return asking(SEAT, np.arange(count), 0, np.zeros(count, np.int64), None)


def test_a_line_has_one_rows_fields_and_the_answers_become_the_batch(tmp_path):
    seen = Dict(board=Box(0, 1, (2, 1)), turn=Discrete(9))
    seat = Seat("évadé", 0, seen, Tuple([Discrete(4), Box(-1, 1, (2,))]))
    observation = {"board": np.array([[[0.5], [1]], [[0], [0]]]), "turn": np.array([7, 8])}
    given = asking(seat, np.array([4, 5]), 2, observation, np.array([[True, False]] * 2))
    given.reward[0] = -1.5
    script = f'while read -r l; do printf "%s\\n" "$l" >> {tmp_path}/l; echo "[3, [0.5, -1]]"; done'
    choices, forces = agent(shell(script), seat).act(given)
    assert (choices.tolist(), forces.tolist()) == ([3, 3], [[0.5, -1]] * 2)
    first, second = map(json.loads, (tmp_path / "l").read_text().splitlines())
    assert list(first.items()) == [
        ("seat", "évadé"),
        ("episode", 4),
        ("move", 2),
        ("observation", {"board": [[0.5], [1]], "turn": 7}),
        ("mask", [True, False]),
        ("reward", -1.5),
    ]
    assert second["episode"] == 5


def test_it_has_its_seed_and_no_ticket(monkeypatch):
    monkeypatch.setenv("MARL_TICKET", "1")
    script = 'read -r line; case $line in *\\"mask\\":\\ null*) echo $MARL_TICKET$MARL_SEED; esac'
    assert agent(shell(script), seed=42).act(rows()).tolist() == [42]


@pytest.mark.parametrize(
    ("script", "kind", "cause"),
    [
        ("read l; echo thinking", ActionError, "answered 'thinking'.*standard error"),
        ("read l; echo null", ActionError, "answered 'null'"),
        ("read l; echo", ActionError, "answered ''"),
        ("read l; printf '%9999s\\n' | tr ' ' [", ActionError, r"answered '\[{80}'"),
        ("head -c 2000000 /dev/zero", ActionError, "flooded its output.*no newline"),
        ("read l; exit 3", ArenaError, "exited with 3 before it answered$"),
        ("sleep 30 & read l; exit 3", ArenaError, "exited with 3"),
        ("true", ArenaError, "exited with 0 .* must read lines until"),
        ("read l; kill -SEGV $$", ArenaError, r"died \(Segmentation fault"),
        ("exec >&-; sleep 30", ArenaError, "closed its standard output"),
        pytest.param("perl -ne 'print qq(0\\n)'", ArenaError, "flush it", marks=on_linux),
        pytest.param("while read l; do printf 0; done", ArenaError, "newline", marks=on_linux),
        pytest.param("sleep 30", ArenaError, "neither answered nor run for 0.3 s", marks=on_linux),
        pytest.param("yes 0", ArenaError, "does not read its input", marks=on_linux),
    ],
)
def test_a_program_that_gives_no_action_is_told_why(script, kind, cause, monkeypatch):
    monkeypatch.setattr(stdio, "_ASLEEP_SECONDS", 0.3 if script == "sleep 30" else 60)
    monkeypatch.setattr(stdio, "_EXIT_SECONDS", 0.2 if script.startswith("exec") else 1)
    with pytest.raises(kind, match=cause):
        agent(shell(script)).act(rows(2000 if script == "yes 0" else 1))


def test_a_program_that_takes_its_time_is_waited_for():
    script = "read l; for i in 1 2 3 4; do x=$(sleep 0.1; echo 2); done; echo $x"
    assert agent(shell(script)).act(rows()).tolist() == [2]


def test_a_folders_play_runs_in_it_and_ends_with_its_agent_as_do_its_children(tmp_path):
    (tmp_path / "play").write_text("#!/bin/sh\nsleep 30 & echo $! > child; read l; echo 1; cat\n")
    (tmp_path / "play").chmod(0o755)
    player = agent(str(tmp_path))
    assert player.act(rows()).tolist() == [1]
    child = psutil.Process(int((tmp_path / "child").read_text()))
    del player
    wait_until(lambda: not alive(child))


def test_a_program_ends_with_its_match(client, tmp_path):
    script = f"while read l; do echo 0; done; touch {tmp_path}/ended"
    client.create_match("CartPole-v1", name="m", steps=3)

    class Program(StdioAgent):
        def __init__(self, setup):
            super().__init__(parse_bot(shell(script)), setup)

    kept = client.play(Program, "m")
    assert kept and (tmp_path / "ended").exists()


def test_a_zip_or_a_folder_whose_play_cannot_run_as_it_is_is_an_agent(tmp_path):
    (tmp_path / "alice").mkdir()
    (tmp_path / "alice/play").write_bytes(b"#!/bin/sh\r\nread l; echo 2\r\n")
    for text in (tmp_path / "alice", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "alice")):
        player = StdioAgent(names.parse(text), marl.Setup(seats={SEAT.name: SEAT}))
        assert player.act(rows()).tolist() == [2]


def test_a_script_with_no_interpreter_is_told_so(tmp_path):
    (tmp_path / "play").write_bytes(b"#!/bin/sh\r\necho 0\r\n")
    (tmp_path / "play").chmod(0o755)
    with pytest.raises(InputError, match=r"cannot start play: .*carriage return"):
        agent(os.fspath(tmp_path))


class Forgetful(marl.Agent):
    def act(self, rows):
        rows.observation.sum()


@pytest.mark.parametrize("bot", [lambda observation, mask: None, Forgetful])
def test_a_bot_that_forgets_to_return_is_told_that(client, bot):
    client.create_match("CartPole-v1", name="m", steps=3)
    with pytest.raises(ActionError, match=r"agent_0: act returned None.*`return`"):
        client.play(bot, "m")
