"""Makes a new folder of fixtures, in today's formats: `python -m tests.compatibility.storing NAME`.

Those in `stored/` are never made again, or changed.
"""

import contextlib
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

import marl_arena
import marl_client
import marl_server
from marl import actions as sampling
from marl import spaces
from marl_arena.runs.run import Run

STORED = Path(__file__).with_name("stored")
SPREAD = "mpe/simple_spread-v4"
SMALL = {"hidden": [4], "capacity": 64, "warmup": 16, "batch_size": 8, "rate": 0.1}
RUNS = {
    "discrete": ({"N": 2}, ["dqn", "a2c"]),
    "continuous": ({"N": 5, "continuous_actions": True}, ["ddpg", "td3", "maddpg", "ppo", "mappo"]),
}
VARIANTS = {
    "images": (
        "user_code:Pixels",
        "ddpg",
        SMALL | {"capacity": 8, "resize": [20, 20], "greyscale": True, "frames": 2},
    ),
    "network": ("mpe/simple-v3", "dqn", SMALL | {"network": "user_code:Network"}),
    "pool": (
        "classic/tictactoe-v3",
        "ppo",
        {"hidden": [4], "rollout": 16, "horizon": 1, "pool": 2, "pool_every": 20},
    ),
}
ALL_RUNS = [*RUNS, *VARIANTS]
ROWS = {"x": np.arange(12, dtype=np.float32).reshape(6, 2), "done": np.arange(6) % 2 == 0}


def actions(run):
    """What each seat's weights do with one fixed observation."""
    count = RUNS[run][0]["N"]
    policies = [marl_arena.load(run, seat=f"agent_{index}") for index in range(count)]
    return [np.ravel(policy.act(np.linspace(-1, 1, 6 * count))).tolist() for policy in policies]


def trajectories(run):
    """What each seat's weights do with a seeded episode of observations, all actions allowed."""
    played = {}
    for name, seat in Run.open(Path(run)).env.seats.items():
        policy, space = marl_arena.load(run, seat=name, trust=True), seat.observation_space
        drawn = sampling.sample(space, 16, None, np.random.default_rng(0))
        mask = np.ones(spaces.mask_size(seat.action_space)) if seat.masked else None
        played[name] = [
            np.ravel(policy.act(o, mask)).tolist() for o in spaces.unstack(space, drawn)
        ]
    return played


def final_return(run):
    return marl_arena.compare({run: run}).groups[run].final.mean


def standings(tournament):
    keys = ("name", "wins", "draws", "losses", "forfeits")
    return [[asdict(line)[key] for key in keys] for line in tournament.standings]


def store():
    shutil.copy(Path(__file__).with_name("user_code.py"), ".")
    options = {"steps": 100, "copies": 2, "checkpoint_every": 50}
    for run, (kw, algorithms) in RUNS.items():
        seats = {f"agent_{index}": algorithm for index, algorithm in enumerate(algorithms)}
        marl_arena.train(SPREAD, kw=kw, seat=seats, set=SMALL, out=run, no_share=True, **options)
    for run, (env, algorithm, settings) in VARIANTS.items():
        marl_arena.train(env, group={"*": algorithm}, set=settings, out=run, **options)
    for run in ALL_RUNS:
        shutil.rmtree(f"{run}/tensorboard")
    marl_arena.evaluate(
        "classic/tictactoe-v3", seat={"*": "random"}, episodes=2, record="record.jsonl"
    )
    entrants = {"a": "random", "b": "random"}
    played = marl_arena.tournament("classic/tictactoe-v3", entrants, blocks=2, seed=0, out="cup")
    with marl_server.serve(data="data") as server, marl_client.connect(server.address) as client:
        table = client.create_table("memory", 4, priority_exponent=1.0)
        table.remember(ROWS)
        table.update_priorities([2, 3, 4, 5], [1, 2, 3, 4])
    expected = {
        "actions": {run: actions(run) for run in RUNS},
        "standings": standings(played),
        "trajectories": {run: trajectories(run) for run in ALL_RUNS},
        "returns": {run: final_return(run) for run in ALL_RUNS},
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for drawn in [*Path().rglob("*.png"), *Path().rglob("*.html")]:
        drawn.unlink()


if __name__ == "__main__":
    (folder := STORED / sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(folder):
        store()
