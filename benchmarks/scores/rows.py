"""What is trained, how it is scored, and what it should reach."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import marl_arena

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "examples" / "configs"
SEEDS = (0, 1, 2)


def mean_return(run: Path) -> float:
    """Summed over the seats. For the catch game it is the share of balls caught."""
    return marl_arena.evaluate(
        run, episodes=1_000, copies=100, trust=True, progress=False
    ).total.mean


def losses_to_random(run: Path) -> float:
    """The share of games lost, in the seat where it is higher."""
    return max(_lost(run, "player_1", "player_2"), _lost(run, "player_2", "player_1"))


def _lost(run: Path, seat: str, other: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "games.jsonl")
        marl_arena.evaluate(
            run, seat={other: "random"}, episodes=2_000, copies=100, record=record, progress=False
        )
        games = [json.loads(line)["returns"] for line in record.read_text().splitlines()]
    return fmean(game[seat] < game[other] for game in games)


@dataclass(frozen=True)
class Row:
    name: str
    env: str
    learner: str
    flags: Mapping[str, Any]
    """For `marl_arena.train`."""
    target: float | None
    score: Callable[[Path], float] = mean_return
    form: str = "{:.1f}"

    def meets(self, score: float) -> bool:
        return score < self.target if self.counts_losses else score >= self.target

    @property
    def counts_losses(self) -> bool:
        return self.score is losses_to_random


def _default(name: str, env: str, algo: str, steps: int, target: float | None, **more: Any) -> Row:
    shown = ", ".join([env, *(f"{key}={value}" for key, value in more.get("kw", {}).items())])
    learner = algo + " from replay" * ("set" in more) + ", no sharing" * ("no_share" in more)
    return Row(name, shown, learner, {"env": env, "algo": algo, "steps": steps, **more}, target)


def _tictactoe(algo: str, steps: int) -> Row:
    flags = {"env": CONFIGS / f"{algo}_tictactoe.toml", "steps": steps}
    env, learner = "classic/tictactoe-v3", f"{algo} self-play"
    return Row(f"tictactoe-{algo}", env, learner, flags, 0.02, losses_to_random, "{:.2%}")


_SPREAD, _TALK = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
_DUO = {"N": 2, "continuous_actions": True}
_CATCH = {"env": CONFIGS / "dqn_catch.toml"}

ROWS = {
    row.name: row
    for row in (
        _default("cartpole-dqn", "CartPole-v1", "dqn", 100_000, 475),
        _default("cartpole-ppo", "CartPole-v1", "ppo", 100_000, 475),
        _default("cartpole-a2c", "CartPole-v1", "a2c", 500_000, 475),
        _default("cartpole-a2c-replay", "CartPole-v1", "a2c", 500_000, 475, set={"replay": True}),
        _default("acrobot-dqn", "Acrobot-v1", "dqn", 100_000, -90),
        _default("pendulum-ddpg", "Pendulum-v1", "ddpg", 20_000, -170),
        _default("pendulum-td3", "Pendulum-v1", "td3", 20_000, -170),
        _default("speaker-maddpg", _TALK, "maddpg", 500_000, -16, kw={"continuous_actions": True}),
        _default("spread-mappo", _SPREAD, "mappo", 2_000_000, -32, kw={"N": 3}),
        _tictactoe("ppo", 1_000_000),
        _tictactoe("dqn", 300_000),
        Row("catch-dqn", "examples/catch.py", "dqn", _CATCH, 0.9, form="{:.1%}"),
        _default("duo-ddpg", _SPREAD, "ddpg", 40_000, -17, kw=_DUO),
        _default("duo-ddpg-alone", _SPREAD, "ddpg", 40_000, None, kw=_DUO, no_share=True),
    )
}
