from unittest.mock import Mock

from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch import match


def test_learners_take_the_gpus_in_turn_whoever_sits_between_them(monkeypatch, tmp_path):
    agents = [("random", "auto"), ("ppo", "auto"), ("dqn", "cpu"), ("ppo", "auto")]
    entries = [
        AgentSpec((f"seat_{index}",), names.parse(agent), device=device)
        for index, (agent, device) in enumerate(agents)
    ]
    monkeypatch.setattr(match, "AgentProcess", start := Mock())
    for child in match.children(Mock(), list(zip(entries, "abcd", strict=True)), tmp_path):
        child.start()
    ranks = {call.args[2]: call.kwargs["rank"] for call in start.call_args_list}
    assert (ranks["b"], ranks["d"]) == (0, 1)
