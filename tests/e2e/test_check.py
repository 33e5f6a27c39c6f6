"""`marl check`, on clients, envs and bots that keep the rules and that break them."""

import json
import re
import shlex
import sys

import pytest

from marl_arena.checks.client import RULES
from tests.e2e.commands import ROOT

ENVS, TOYS = ROOT / "tests/e2e/faulty_envs.py", ROOT / "tests/toy_envs.py"


def faulty(*faults):
    return "cmd:" + shlex.join([sys.executable, f"{ROOT}/tests/e2e/faulty_client.py", *faults])


def having(status, result):
    rules = json.loads(result.out)["rules"]
    return {rule["rule"]: rule["detail"] for rule in rules if rule["status"] == status}


def test_our_own_client_passes_every_rule_in_the_manual(marl):
    result = marl("check", "--agent", "random", "--json")
    assert result.json()["passed"]
    manual = (ROOT / "docs/check.md").read_text().split("\n## ")[1]
    assert list(having("pass", result)) == re.findall(r"^\| `([\w-]+)` \|", manual, re.MULTILINE)


def test_each_fault_of_a_client_fails_its_own_rule_and_no_other(marl):
    client = faulty("doubles", "ignores-masks", "no-parts", "forgets", "exit-status")
    result = marl("check", "--agent", client, "--json")
    failed = having("fail", result)
    assert result.status == 1
    assert result.err == "error: the check failed: dtypes, masks, parts-out, repeats, end\n"
    assert len(having("pass", result)) == len(RULES) - 5
    assert "9007199254740992 is outside" in failed["dtypes"]
    assert "is masked as illegal" in failed["masks"]
    assert "gRPC refuses over 4 MiB" in failed["parts-out"]
    assert "differs from its first" in failed["repeats"]
    assert "exited with an error" in failed["end"]


def test_a_client_that_never_answers_is_waited_for_once(marl):
    result = marl("check", "--agent", faulty("silent"), "--timeout", 1)
    assert result.status == 1
    assert re.search(r"^FAIL  turns +\w+ was due, and did not come in 1 s$", result.out, re.M)
    assert result.out.count("\nskip ") == len(RULES) - 2


def test_a_program_that_never_joins_fails_with_its_log(marl):
    result = marl("check", "--agent", "cmd:echo no such library")
    assert result.status == 1
    assert result.out.startswith("FAIL  join ")
    assert result.out.endswith("the agent's log when 'join' failed:\nno such library\n")


@pytest.mark.parametrize(
    ("arguments", "faults"),
    [
        (
            [f"{ENVS}:Careless"],
            {
                "observations": "episode 0, move 2: agent_0's observation[0] is 2.0, outside 0.0",
                "seeds": "episode 1, move 1: agent_0's reward differs",
            },
        ),
        (
            [f"{ENVS}:Endless", "--max-steps", 20, "--agent", "random"],
            {"observations": "holds a NaN", "endings": "episode 0 had not ended"},
        ),
        ([f"{ENVS}:Hanging", "--timeout", 0.1], {"steps": "its step took over 0.1 s"}),
        ([f"{TOYS}:Dials", "--kw", "second=[0,0,0]"], {"steps": "allows no action"}),
        ([f"{TOYS}:Unhostable"], {"builds": "a Sequence space (at /cards) cannot be hosted"}),
    ],
)
def test_an_envs_faults_are_named(marl, monkeypatch, arguments, faults):
    monkeypatch.syspath_prepend(ROOT)
    result = marl("check", *arguments, "--json")
    failed = having("fail", result)
    assert (result.status, failed.keys()) == (1, faults.keys())
    assert all(words in failed[rule] for rule, words in faults.items()), failed


def test_a_bot_that_fails_on_a_sound_env_has_its_log_shown(marl, tmp_path):
    (tmp_path / "bot.py").write_text("def act(observation, mask):\n    print('so 7')\n    return 7")
    result = marl("check", f"{TOYS}:Turns", "--agent", "bot.py")
    assert (result.status, result.err) == (1, "error: the check failed: legal\n")
    assert "action 7 is outside Discrete(2)" in result.out
    assert "\nnote  sides " in result.out
    assert "the agent's log when 'legal' failed:\nso 7\n" in result.out


@pytest.mark.parametrize(
    "arguments", [[], ["--agent", "dqn"], ["--agent", "random", "--kw", "a=1"]]
)
def test_a_check_that_cannot_be_made_is_wrong_usage(marl, arguments):
    result = marl("check", *arguments)
    assert (result.status, result.out) == (2, "")
    assert "ENV" in result.err
