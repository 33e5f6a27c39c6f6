"""Stable-Baselines3's PPO, unmodified, learns CartPole through a seat.

python examples/sb3_cartpole.py [STEPS]
"""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import marl_client
import marl_server

steps = int(sys.argv[1]) if sys.argv[1:] else 30_000

with marl_server.serve() as server, marl_client.connect(server.address) as client:
    client.create_match("CartPole-v1", name="pole")
    with client.seat("pole", "agent_0") as env:
        model = PPO("MlpPolicy", env, seed=0, device="cpu").learn(steps)
        mean, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=5)
print(f"mean return: {mean:.0f}")
