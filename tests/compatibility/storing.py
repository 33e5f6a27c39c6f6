"""Makes a new folder of fixtures, in today's formats: `python -m tests.compatibility.storing NAME`.

Those in `stored/` are never made again, or changed.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

import marl_arena
import marl_client
import marl_server
from marl import actions as sampling
from marl import spaces
from marl.agent import RandomAgent
from marl.replay.buffer import ReplayBuffer
from marl_arena import ladder
from marl_arena.ladder.folder import LadderFolder
from marl_arena.runs.run import Run
from marl_client.services import MatchClient
from tests.e2e.commands import wait_until

STORED = Path(__file__).with_name("stored")
SPREAD = "mpe/simple_spread-v4"
TICTACTOE = "classic/tictactoe-v3"
SMALL = {"hidden": [4], "capacity": 64, "warmup": 16, "batch_size": 8, "rate": 0.1}
ON_POLICY = {"hidden": [4], "rollout": 16, "horizon": 1}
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
    "pool": (TICTACTOE, "ppo", ON_POLICY | {"pool": 2, "pool_every": 20}),
    "lstm": ("CartPole-v1", "ppo", ON_POLICY | {"recurrent": "lstm"}),
    "pipelined": (SPREAD, "mappo", ON_POLICY | {"recurrent": "gru"}),
    "sequences": ("CartPole-v1", "dqn", SMALL | {"recurrent": "gru"}),
    "qmix": (SPREAD, "qmix", SMALL | {"recurrent": "gru"}),
    "vdn": (SPREAD, "vdn", SMALL),
    "sac": ("Pendulum-v1", "sac", SMALL),
}
FLAGS = {
    "lstm": {"eval_every": 50},
    "pipelined": {"pipeline": True},
    "sac": {"max_episode_steps": 10},
}
ALL_RUNS = [*RUNS, *VARIANTS]
ROWS = {"x": np.arange(12, dtype=np.float32).reshape(6, 2), "done": np.arange(6) % 2 == 0}
BOTS = {
    "lowest.py": "def act(observation, mask):\n    return mask.argmax()\n",
    "highest.py": "def act(observation, mask):\n    return mask.nonzero()[0][-1]\n",
    "stubborn.py": "def act(observation, mask):\n    return 4\n",
}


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


def evaluations(run):
    """Each kept evaluation's episodes, by step."""
    opened = Run.open(Path(run))
    return {
        str(step): [
            [match.lengths.tolist(), {seat: each.tolist() for seat, each in match.returns.items()}]
            for match in [*opened.validation(step), *opened.evaluation(step)]
        ]
        for step in opened.steps()
    }


def table_sums(run):
    """The sum of each column of each of its tables, over a seeded sample."""
    paths = sorted(Path(run).glob("checkpoints/100/tables/*"))
    tables = [ReplayBuffer.from_bytes(path.read_bytes()) for path in paths]
    drawn = [table.sample(64, np.random.default_rng(0))[0] for table in tables]
    return [{name: column.sum().item() for name, column in each.items()} for each in drawn]


def store_runs():
    shutil.copy(Path(__file__).with_name("user_code.py"), ".")
    options = {"steps": 100, "copies": 2, "checkpoint_every": 50, "eval_episodes": 2}
    for run, (kw, algorithms) in RUNS.items():
        seats = {f"agent_{index}": algorithm for index, algorithm in enumerate(algorithms)}
        marl_arena.train(SPREAD, kw=kw, seat=seats, set=SMALL, out=run, no_share=True, **options)
    for run, (env, algorithm, settings) in VARIANTS.items():
        more = FLAGS.get(run, {})
        marl_arena.train(env, group={"*": algorithm}, set=settings, out=run, **options, **more)
    for run in ALL_RUNS:
        shutil.rmtree(f"{run}/tensorboard")
    marl_arena.export("lstm", out="lstm.onnx")
    return {
        "actions": {run: actions(run) for run in RUNS},
        "trajectories": {run: trajectories(run) for run in ALL_RUNS},
        "returns": {run: final_return(run) for run in ALL_RUNS},
        "evaluations": evaluations("lstm"),
        "tables": {run: table_sums(run) for run in ALL_RUNS},
    }


def store_server():
    with marl_server.serve(data="data") as server, marl_client.connect(server.address) as client:
        table = client.create_table("memory", 4, priority_exponent=1.0)
        table.remember(ROWS)
        table.update_priorities([2, 3, 4, 5], [1, 2, 3, 4])
        client.create_match("CartPole-v1", name="played", steps=100, copies=2)
        client.play(RandomAgent, match="played")
        client.create_match("CartPole-v1", name="waiting", steps=10, copies=2, pipeline=True)
        return {"episodes": MatchClient(client._connection).get("played").episodes}


def store_competitions(bots):
    for name, code in BOTS.items():
        (bots / name).write_text(code)
    entrants = {"a": "random", "b": "random"}
    cup = marl_arena.tournament(TICTACTOE, entrants, blocks=2, seed=0, out="cup")
    handed_in = marl_arena.tournament(TICTACTOE, bots, blocks=1, sandbox=True, out="class")
    with ladder.serve(TICTACTOE, {"base": "random"}, out="ladder", blocks=1):
        (ada,) = ladder.invite("ladder", ["Ada"]).participants
        for games, name in zip((2, 4, 4), BOTS, strict=True):
            ladder.submit(bots / name, link=ada.link)
            wait_until(lambda: len(LadderFolder("ladder").tournament().games) >= games)  # noqa: B023
    return {
        "standings": standings(cup),
        "class": standings(handed_in),
        "ladder": standings(ladder.standings("ladder")),
    }


def store():
    marl_arena.evaluate(TICTACTOE, seat={"*": "random"}, episodes=2, record="record.jsonl")
    with tempfile.TemporaryDirectory() as bots:
        expected = store_runs() | store_server() | store_competitions(Path(bots))
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    Path("compare.csv").unlink()
    for drawn in [path for kind in ("png", "gif", "html") for path in Path().rglob(f"*.{kind}")]:
        drawn.unlink()


if __name__ == "__main__":
    (folder := STORED / sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(folder):
        store()
