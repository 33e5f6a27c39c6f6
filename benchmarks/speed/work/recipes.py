"""The training settings, from which both our learners and Stable-Baselines3's are configured."""

from marl.learners.settings.off_policy import DDPGSettings
from marl.learners.settings.on_policy import PPOSettings

PPO_ENV = "mpe/simple_spread-v4"
PPO_SEATS = 3
PPO_COPIES = 128
PPO_MINIBATCHES = 4
_HORIZON = 25  # One episode.
_ROLLOUT = _HORIZON * PPO_COPIES * PPO_SEATS
PPO = PPOSettings(
    hidden=(64, 64),
    horizon=_HORIZON,
    rollout=_ROLLOUT,
    batch_size=_ROLLOUT // PPO_MINIBATCHES,
    epochs=4,
    anneal=False,
)

DDPG_ENV = "Pendulum-v1"
DDPG_COPIES = 16
DDPG = DDPGSettings(hidden=(64, 64), batch_size=256, rate=0.25, warmup=256, noise="gaussian")
