from unittest.mock import Mock

from marl.v1 import match_pb2 as pb
from marl_arena import notation, supervision
from marl_arena.lineup import Entry


def test_learners_take_the_gpus_in_turn_whoever_sits_between_them(monkeypatch, tmp_path):
    players = [("random", "auto"), ("ppo", "auto"), ("dqn", "cpu"), ("ppo", "auto")]
    entries = [
        Entry((f"seat_{index}",), notation.parse(agent), device=device)
        for index, (agent, device) in enumerate(players)
    ]
    monkeypatch.setattr(supervision, "Matches", matches := Mock())
    monkeypatch.setattr(supervision, "AgentProcess", start := Mock())
    matches().create.return_value.tickets = list("abcd")
    supervision.Supervisor(Mock(), pb.MatchSettings(), entries).start_players(tmp_path)
    ranks = {call.args[2]: call.kwargs["rank"] for call in start.call_args_list}
    assert (ranks["b"], ranks["d"]) == (0, 1)
