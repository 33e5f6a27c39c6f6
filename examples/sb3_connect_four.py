"""sb3-contrib's MaskablePPO learns connect four, against a random opponent in another process.

python examples/sb3_connect_four.py [STEPS]
"""

import subprocess
import sys
from pathlib import Path

from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy

import marl_client
import marl_server

steps = int(sys.argv[1]) if sys.argv[1:] else 20_000
marl = Path(sys.executable).with_name("marl")

with marl_server.serve() as server, marl_client.connect(server.address) as client:
    client.create_match("classic/connect_four-v3", name="c4")
    # Random play wins 44% of its games from the second seat, which the learner takes.
    join = ["--server", server.address, "--match", "c4", "--seat", "player_0"]
    opponent = subprocess.Popen([marl, "agent", "random", *join], stderr=subprocess.DEVNULL)
    with opponent, client.seat("c4", "player_1") as env:
        model = MaskablePPO("MultiInputPolicy", env, seed=0, device="cpu").learn(steps)
        returns, _ = evaluate_policy(model, model.get_env(), 200, return_episode_rewards=True)
print(f"won: {sum(earned > 0 for earned in returns) / len(returns):.0%}")
