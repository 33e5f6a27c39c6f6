"""Wrong input gets status 2 and one line that says why, and the server goes on serving."""

import socket

import pytest

from tests.e2e.commands import BOTS, SPREAD

DDPG = ("train", *SPREAD, "--algo", "ddpg")
TALK = ("train", "mpe/simple_speaker_listener-v4", "--kw", "continuous_actions=true")
CASES = {
    "env": (("train", "mpe/simple_sprad-v4", "--algo", "ppo"), "mean 'mpe/simple_spread-v4'?"),
    "argument": ((*DDPG, "--kw", "max_cycle=3"), "Did you mean 'max_cycles'?"),
    "setting": ((*DDPG, "--set", "gama=0.9"), "Did you mean 'gamma'?"),
    "value": ((*DDPG, "--set", "gamma=2"), "gamma=2 is not allowed"),
    "algorithm": (("train", *SPREAD, "--algo", "dddpg"), "Did you mean 'ddpg'?"),
    "agent": (("eval", *SPREAD, "--seat", "*=randon"), "Did you mean 'random'?"),
    "glob": ((*DDPG, "--seat", "agent0=random"), "Did you mean 'agent_0'?"),
    "device": ((*DDPG, "--device", "gpu"), "no device 'gpu'"),
    "steps": ((*DDPG, "--steps", 0), "steps must be a whole number from 1"),
    "period": ((*DDPG, "--checkpoint-every", -1), "checkpoint_every must be a whole number"),
    "nothing": (("train",), "say what to train"),
    "config": (("train", "none.toml"), "cannot read none.toml"),
    "resume": (("train", "--resume", "none"), "none is not a run"),
    "resume anew": (("train", "--resume", "none", "--seed", 1), "takes no seed"),
    "init": ((*DDPG, "--set", "init=none"), "none is not a run"),
    "network": ((*DDPG, "--set", "network=none.py:Net"), "no file 'none.py'"),
    "listen": ((*DDPG, "--listen", "127.0.0.1:0"), "--listen is for a private server"),
    "compare": (("compare", "a=none-*"), "no run matches 'none-*'"),
    "seat twice": ((*DDPG, "--seat", "*0=ppo", "--group", "agent_0=ppo"), "agent_0 is taken"),
    "seat left": (("train", *SPREAD, "--seat", "agent_0=ddpg"), "no agent is given for agent_1"),
    "discrete": (("train", "CartPole-v1", "--algo", "ddpg"), "ddpg needs continuous actions"),
    "team": ((*TALK, "--algo", "ddpg", "--team", "*"), "spaces"),
    "group": ((*TALK, "--group", "*=ddpg"), "their spaces differ"),
    "team and none": ((*DDPG, "--team", "*", "--no-share"), "contradict"),
    "action": (("eval", "counter", "--seat", f"*={BOTS}:out_of_range"), "7 is outside Discrete(3)"),
    "record": (("eval", "counter", "--seat", "*=random", "--record", "."), "cannot write"),
    "run": (("eval", "runs/none"), "runs/none is not a run"),
    "match": (("agent", "random", "--match", "none"), "no match 'none'"),
    "agent's setting": (("agent", "ppo", "--match", "none", "--set", "lrr=1"), "mean 'lr'?"),
    "match's env": (("match", "create", "CartPol-v1", "--name", "m"), "mean 'CartPole-v1'?"),
}


@pytest.mark.parametrize(("arguments", "message"), CASES.values(), ids=CASES)
def test_bad_input_is_named_and_leaves_nothing_behind(marl, served, tmp_path, arguments, message):
    before = marl("match", "list", "--json").json()["matches"]
    result = marl(*arguments)
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not any(tmp_path.iterdir())
    assert marl("match", "list", "--json").json()["matches"] == before


@pytest.mark.parametrize("arguments", [DDPG, ("match", "list"), ("agent", "ppo", "--match", "m")])
def test_a_server_that_is_not_there_is_named_with_the_remedy(marl, arguments):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    result = marl(*arguments, "--server", address)
    assert result.status == 2
    assert f"no server answers at {address}. Start one with `marl serve`" in result.err
