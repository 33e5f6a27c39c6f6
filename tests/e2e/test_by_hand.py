"""`marl serve`, `marl match` and `marl agent`, as if in separate terminals."""

import pickle
import signal

import pytest

import marl_arena
from marl_arena.runs import metrics
from tests.e2e.commands import BOTS, QUICK, SPREAD, Command, listening, run, wait_until

pytestmark = pytest.mark.usefixtures("served")


def listed(marl, name):
    matches = marl("match", "list", "--json").json()["matches"]
    return next((match for match in matches if match["name"] == name), None)


def test_an_agent_per_seat_learns_and_the_finished_match_can_be_deleted(marl):
    created = marl("match", "create", *SPREAD, "--name", "duo", "--steps", 400, "--json").json()
    assert created["teams"] == [["agent_0", "agent_1"]]
    agent = ("agent", "ddpg", "--match", "duo", *QUICK, "--json")
    with (
        Command(*agent, "--seat", "agent_0", "--set", "agent_0.lr=0.01") as first,
        Command(*agent, "--seat", "agent_1") as second,
    ):
        played = [first.result().json(), second.result().json()]
    assert all(one["steps"] == 400 and one["updates"] for one in played)
    assert listed(marl, "duo")["state"] == "finished"
    assert marl("match", "delete", "duo").status == 0
    assert listed(marl, "duo") is None


def test_a_taken_seat_is_refused_and_its_holder_plays_on(marl):
    marl("match", "create", *SPREAD, "--name", "taken", "--steps", 32, "--json").json()
    agent = ("agent", "random", "--match", "taken", "--json", "--seat")
    with Command(*agent, "agent_0") as holder:
        assert holder.stderr.readline() == "joined taken as agent_0\n"
        refused = marl(*agent, "agent_0")
        assert refused.status == 2
        assert "agent_0" in refused.err
        assert "taken" in refused.err
        assert run(*agent, "agent_1").json()["steps"] == holder.result().json()["steps"] == 32


def test_a_match_can_grant_the_state(marl, tmp_path):
    marl("match", "create", *SPREAD, "--name", "state", "--steps", 16, "--grant-state")
    run("agent", f"{BOTS}:Diarist", "--match", "state", f"--set=file={tmp_path}/d", "--json").json()
    assert pickle.loads((tmp_path / "d").read_bytes()).state.shape == (16, 24)


def test_what_an_agent_prints_stays_out_of_the_json(marl):
    marl("match", "create", "counter", "--name", "noisy", "--steps", 16, "--json").json()
    result = run("agent", f"{BOTS}:Constant", "--match", "noisy", "--json")
    assert result.json()["seats"] == ["agent_0"]
    assert "thinking" in result.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_agent_saves_its_run(marl, tmp_path, number):
    marl("match", "create", "counter", "--name", number.name, "--json").json()
    with Command("agent", "random", "--match", number.name, "--out", "run") as agent:
        wait_until(lambda: listed(marl, number.name)["episodes"] > 32)
        agent.send_signal(number)
        result = agent.result()
    assert result.status == 130, result.err
    assert marl_arena.load(tmp_path / "run").act([0.0]) in range(3)


def test_an_agent_checkpoints_as_it_goes_and_when_its_own_code_fails(marl, tmp_path):
    marl("match", "create", "counter", "--name", "brittle", "--copies", 2, "--json").json()
    flags = ("--set", "at=50", "--checkpoint-every", 20, "--out", "run")
    result = run("agent", f"{BOTS}:Brittle", "--match", "brittle", *flags)
    assert (result.status, "it has snapped" in result.err) == (1, True)
    saved = {
        int(folder.name): sorted(path.name for path in (folder / "players/0").iterdir())
        for folder in (tmp_path / "run/checkpoints").iterdir()
    }
    assert saved == {20: ["weights"], 40: ["weights"], 50: ["rest", "weights"]}


def test_an_agent_saves_when_its_server_comes_back_without_its_match(tmp_path):
    with listening() as server:
        address = ("--server", server.address)
        run("match", "create", "counter", "--name", "doomed", *address, "--json").json()
        flags = ("--match", "doomed", "--checkpoint-every", 0, "--out", tmp_path, *address)
        with Command("agent", f"{BOTS}:Tally", *flags) as agent:
            wait_until(lambda: metrics.has_lines(tmp_path / "metrics.csv"))
            server.stop(signal.SIGKILL)
            with listening("--listen", server.address):
                result = agent.result()
    assert result.status != 0
    (weights,) = tmp_path.glob("checkpoints/*/players/0/weights")
    assert int(weights.read_text()) > 0
