import pytest

from marl.learners import ALGORITHMS
from marl_arena.agents import lineup
from marl_arena.training.config import TrainOptions
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from tests.e2e.commands import ROOT

CONFIGS = {path.stem: str(path) for path in sorted(ROOT.glob("examples/configs/*.toml"))}
OU = {"tau": 1e-3, "noise": "ou", "theta": 0.15, "saturation_penalty": 0}
CLASSIC = {
    "ddpg_duo": {"gamma": 0.99, "lr": 1e-3, "critic_lr": 3e-3, "sigma": 0.1, "rate": 1}
    | {"critic_weight_decay": 1e-4, "critic_max_grad_norm": 1, **OU},
    "maddpg": {"gamma": 0.95, "lr": 1e-4, "critic_lr": 1e-3, "sigma": 0.05, **OU},
    "ppo": {"lr": 3e-4, "anneal": False, "gamma": 0.99, "gae_lambda": 0.95, "clip": 0.2}
    | {"batch_size": 64, "epochs": 10, "value_weight": 0.5, "entropy_weight": 0.01},
    "dqn_pixels": {"gamma": 0.99, "epsilon": 1, "epsilon_min": 0.05, "epsilon_decay": 5e-4}
    | {"batch_size": 8, "capacity": 1_000, "lr": 1e-3, "anneal": False, "n_step": 1}
    | {"resize": None, "greyscale": False, "frames": 1},
    "a2c_replay": {"replay": True, "compile": True, "gamma": 0.95, "lr": 1e-3, "anneal": False}
    | {"weight_decay": 1e-5, "capacity": 3_000, "value_weight": 0.5, "entropy_weight": 1e-3},
}


def test_the_config_whose_env_needs_a_python_of_its_own_has_valid_settings():
    config = TrainOptions.of({"env": CONFIGS["mappo_smax"]})
    assert ALGORITHMS[config.algo].configure(config.set).recurrent == "gru"


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "mappo_smax"])
def test_a_config_seats_learners_that_suit_its_env(name):
    config = TrainOptions.of({"env": CONFIGS[name], "set": {"compile": False}})
    env = describe(EnvConfig(config.env, config.kw, config.factories(config.env)))
    entries = lineup.from_flags(env, config.seat, config.group)
    if config.algo:
        entries += lineup.from_algo(config.algo, env, lineup.free_seats(env, entries))
    lineup.resolve(env, entries, config.set, config.device, config.trust)
    assert {entry.agent.text for entry in entries} == {name.partition("_")[0]}


@pytest.mark.parametrize("name", CLASSIC)
def test_a_classic_agent_has_its_settings(name):
    config = TrainOptions.of({"env": CONFIGS[name]})
    settings = ALGORITHMS[config.algo].configure(config.set).model_dump()
    assert settings.items() >= CLASSIC[name].items()
