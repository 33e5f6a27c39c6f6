"""What is trained, how it is scored, and what it should reach."""

import json
import operator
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


def common_return(run: Path) -> float:
    """The first seat's, in a game where all seats get the one reward."""
    result = marl_arena.evaluate(run, episodes=1_000, copies=100, trust=True, progress=False)
    return next(iter(result.returns.values())).mean


def exploitability(run: Path) -> float:
    return marl_arena.evaluate(run, exploitability=True, progress=False).exploitability


def smax_wins(run: Path) -> float:
    """The share of battles won. All the damage pays 1, and a win pays its survivors 1 more."""
    return fmean(max(game.values()) > 1.5 for game in _returns(run, {}, 1_000))


def losses_to_random(run: Path) -> float:
    """The share of games lost, in the seat where it is higher."""
    return max(_lost(run, "player_1", "player_2"), _lost(run, "player_2", "player_1"))


def _lost(run: Path, seat: str, other: str) -> float:
    return fmean(game[seat] < game[other] for game in _returns(run, {other: "random"}, 2_000))


def _returns(run: Path, seat: Mapping[str, str], episodes: int) -> list[dict[str, float]]:
    """Each episode's, by seat."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "games.jsonl")
        marl_arena.evaluate(
            run, seat=seat, episodes=episodes, copies=100, record=record, progress=False
        )
        return [json.loads(line)["returns"] for line in record.read_text().splitlines()]


_BOUNDS = {"at least": operator.ge, "at most": operator.le, "lost, under": operator.lt}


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
    bound: str = "at least"
    """How a score must compare with the target: a key of `_BOUNDS`."""
    seeds: tuple[int, ...] = SEEDS
    """A row whose run takes over ten minutes has only one."""
    curve: str | None = None
    """The seat whose return is drawn, where their sum would mislead."""

    def meets(self, score: float) -> bool:
        return _BOUNDS[self.bound](score, self.target)


def _default(name: str, env: str, algo: str, steps: int, target: float | None, **more: Any) -> Row:
    shown = ", ".join([env, *(f"{key}={value}" for key, value in more.get("kw", {}).items())])
    learner = algo + " from replay" * ("set" in more) + ", no sharing" * ("no_share" in more)
    return Row(name, shown, learner, {"env": env, "algo": algo, "steps": steps, **more}, target)


def _config(name: str, steps: int | None = None) -> dict[str, Any]:
    return {"env": CONFIGS / f"{name}.toml", "steps": steps}


def _tictactoe(algo: str, steps: int) -> Row:
    flags = _config(f"{algo}_tictactoe", steps)
    names = f"tictactoe-{algo}", "classic/tictactoe-v3", f"{algo} self-play"
    return Row(*names, flags, 0.02, losses_to_random, "{:.2%}", "lost, under", curve="player_1")


_SPREAD, _TALK = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
_DUO = {"N": 2, "continuous_actions": True}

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
        _default("pendulum-sac", "Pendulum-v1", "sac", 20_000, -170),
        Row("hopper-ppo", "Hopper-v5", "ppo", _config("ppo_hopper", 1_000_000), 2_000, seeds=(0,)),
        Row(
            "blind-cartpole-ppo",
            "CartPole-v1 without velocities",
            "recurrent ppo",
            _config("ppo_recurrent", 200_000),
            475,
        ),
        Row(
            "cue-dqn",
            "examples/cue.py",
            "recurrent dqn",
            _config("dqn_cue", 200_000),
            0.95,
            form="{:.1%}",
        ),
        _default("speaker-maddpg", _TALK, "maddpg", 500_000, -16, kw={"continuous_actions": True}),
        _default("spread-mappo", _SPREAD, "mappo", 2_000_000, -32, kw={"N": 3}),
        Row(
            "spread-qmix",
            f"{_SPREAD}, N=3",
            "qmix",
            _config("qmix_spread", 2_000_000),
            -28,
            seeds=(0,),
        ),
        Row(
            "two-step-qmix",
            "examples/two_step.py",
            "qmix",
            _config("qmix_two_step", 20_000),
            8,
            common_return,
            curve="agent_0",
        ),
        Row(
            "foraging-qmix",
            "Foraging-8x8-2p-2f-coop-v3",
            "qmix",
            _config("qmix_foraging", 2_000_000),
            0.8,
            form="{:.2f}",
            seeds=(0,),
        ),
        Row(
            "smax-mappo",
            "jaxmarl/HeuristicEnemySMAX, map=2s3z",
            "recurrent mappo",
            _config("mappo_smax"),
            None,
            smax_wins,
            "{:.1%}",
            seeds=(0,),
        ),
        Row(
            "kuhn-ppo",
            "openspiel/kuhn_poker",
            "ppo self-play",
            _config("ppo_kuhn", 2_000_000),
            0.05,
            exploitability,
            "{:.3f}",
            "at most",
            curve="player_0",
        ),
        _tictactoe("ppo", 1_000_000),
        _tictactoe("dqn", 300_000),
        Row("catch-dqn", "examples/catch.py", "dqn", _config("dqn_catch"), 0.9, form="{:.1%}"),
        _default("duo-ddpg", _SPREAD, "ddpg", 40_000, -17, kw=_DUO),
        _default("duo-ddpg-alone", _SPREAD, "ddpg", 40_000, None, kw=_DUO, no_share=True),
    )
}
