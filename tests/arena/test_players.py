from unittest.mock import Mock

from marl_arena import notation, players
from marl_arena.lineup import Entry


def test_learners_take_the_gpus_in_turn_whoever_sits_between_them(monkeypatch, tmp_path):
    agents = [("random", "auto"), ("ppo", "auto"), ("dqn", "cpu"), ("ppo", "auto")]
    entries = [
        Entry((f"seat_{index}",), notation.parse(agent), device=device)
        for index, (agent, device) in enumerate(agents)
    ]
    monkeypatch.setattr(players, "AgentProcess", start := Mock())
    local = players.LocalPlayers(Mock(), "m", restarts=False)
    local.stop_tending()
    local.start(list(zip(entries, "abcd", strict=True)), tmp_path)
    ranks = {call.args[2]: call.kwargs["rank"] for call in start.call_args_list}
    assert (ranks["b"], ranks["d"]) == (0, 1)
