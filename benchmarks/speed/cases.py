"""What is compared with what, and the ratio that each comparison should reach."""

from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.speed.comparison import Comparison, Target
from benchmarks.speed.measurement import Measurement

Case = Callable[[float], list[Comparison]]
"""Given the seconds for which each measurement should run."""

SPREAD = "mpe/simple_spread-v4"
CONNECT_FOUR = "classic/connect_four-v3"
CARTPOLE = "CartPole-v1"

_SIMULATORS = "benchmarks.speed.work.simulators"
_BARE = "the bare upstream loop"
_STEPS = "steps/s"
_BATCHES = "batches/s"
_MILLION = 1_000_000

_at_least = partial(Target, "at least")
_at_most = partial(Target, "at most")


def spread(seconds: float) -> list[Comparison]:
    work = "simple_spread, fast, 1,024 copies, three clients"
    ours = _hosted(SPREAD, copies=1_024, episodes=15_000 * seconds)
    return [Comparison(work, ours, _BARE, _bare_spread(seconds), _STEPS, _at_least(130))]


def connect_four(seconds: float) -> list[Comparison]:
    work = "connect_four, fast, 1,024 copies, two clients"
    ours = _hosted(CONNECT_FOUR, copies=1_024, episodes=15_000 * seconds)
    bare = Measurement.of("upstream:aec_loop", env_id=CONNECT_FOUR, seconds=seconds)
    return [Comparison(work, ours, _BARE, bare, _STEPS, _at_least(50))]


def no_fast(seconds: float) -> list[Comparison]:
    return [
        Comparison(
            f"simple_spread, --no-fast, 128 copies, {label}",
            _hosted(SPREAD, copies=128, episodes=192 * seconds, workers=workers, no_fast=True),
            _BARE,
            _bare_spread(seconds),
            _STEPS,
            _at_least(ratio),
        )
        for label, workers, ratio in [("one worker", 1, 0.8), ("two workers", 2, 1.6)]
    ]


def cartpole(seconds: float) -> list[Comparison]:
    many = _hosted(CARTPOLE, copies=64, episodes=3_000 * seconds)
    upstream = _hosted(CARTPOLE, copies=64, episodes=1_500 * seconds, no_fast=True)
    one = _hosted(CARTPOLE, copies=1, episodes=75 * seconds)
    shared = Measurement("matches:shared_steps", one.arguments)
    rpc = Measurement.of("dm_rpc:steps", env_id=CARTPOLE, seconds=seconds)
    vector = Measurement.of("upstream:async_vector", env_id=CARTPOLE, processes=16, seconds=seconds)
    return [
        Comparison(f"CartPole, {how}", ours, beside, peer, _STEPS, _at_least(ratio))
        for how, ours, beside, peer, ratio in [
            ("fast, 64 copies", many, "dm_env_rpc, one copy", rpc, 25),
            ("fast, 64 copies", many, "AsyncVectorEnv, 16 processes", vector, 3),
            ("--no-fast, 64 copies", upstream, "dm_env_rpc, one copy", rpc, 25),
            ("--no-fast, 64 copies", upstream, "AsyncVectorEnv, 16 processes", vector, 3),
            ("one copy", one, "dm_env_rpc, one copy", rpc, 1.2),
            ("one copy, on a shared server", shared, "dm_env_rpc, one copy", rpc, 1.2),
        ]
    ]


def vmas(seconds: float) -> list[Comparison]:
    steps = 1_024 * max(1, round(100 * seconds))
    peer = Measurement.of("simulators:vmas_loop", copies=1_024, steps=steps)
    return _batched("VMAS balance", "vmas/balance", 1_024, steps, peer, 0.7)


def smax(seconds: float) -> list[Comparison]:
    peer = Measurement.of("simulators:smax_loop", copies=256, seconds=seconds)
    id, steps, warm_up = "jaxmarl/HeuristicEnemySMAX", 25_000 * seconds, 2_560
    more = {"kw": {"map": "2s3z"}, "warm_up": warm_up}
    return _batched("SMAX 2s3z", id, 256, 2 * warm_up + steps, peer, 0.7, **more)


def envpool(seconds: float) -> list[Comparison]:
    peer = Measurement.of("simulators:envpool_loop", copies=64, seconds=seconds)
    return _batched("EnvPool's Pong", "envpool/Pong-v5", 64, 3_000 * seconds, peer, 0.6)


def numpy_env(seconds: float) -> list[Comparison]:
    peer = Measurement.of("simulators:numpy_loop", copies=256, seconds=seconds)
    id = f"{_SIMULATORS}:Millisecond"
    return _batched("a NumPy env of 1 ms a step", id, 256, 150_000 * seconds, peer, 0.7)


def pipeline(seconds: float) -> list[Comparison]:
    work = "an env and an agent that each sleep 0.1 ms a row, 128 copies, --pipeline"
    sleepers = partial(
        Measurement.of,
        "simulators:hosted",
        env_id=f"{_SIMULATORS}:Sleepy",
        agent=f"{_SIMULATORS}:SleepyAgent",
        copies=128,
        steps=round(8_000 * seconds),
    )
    return [
        Comparison(work, sleepers(pipeline=True), "without", sleepers(), _STEPS, _at_least(1.7))
    ]


def ppo(seconds: float) -> list[Comparison]:
    work = "PPO with shared weights on simple_spread"
    ours = Measurement.of("learners:ppo", rollouts=max(1, round(8 * seconds)))
    peer = Measurement.of("baselines:ppo", seconds=seconds)
    return [Comparison(work, ours, "Stable-Baselines3 with SuperSuit", peer, _STEPS, _at_least(11))]


def ddpg(seconds: float) -> list[Comparison]:
    work = "DDPG, 64×64 networks, batch 256"
    ours = Measurement.of("learners:ddpg", updates=max(1, round(600 * seconds)))
    peer = Measurement.of("baselines:ddpg", seconds=seconds)
    return [Comparison(work, ours, "Stable-Baselines3", peer, "updates/s", _at_least(2))]


def table(seconds: float) -> list[Comparison]:
    work = "batches of 256 from a million rows, over gRPC"
    ours = _batches(_MILLION, seconds)
    deque = Measurement.of("buffers:deque_batches", rows=_MILLION, seconds=seconds)
    torchrl = Measurement.of("buffers:torchrl_batches", rows=_MILLION, seconds=seconds)
    return [
        Comparison(work, ours, "a local deque", deque, _BATCHES, _at_least(50)),
        Comparison(work, ours, "local TorchRL", torchrl, _BATCHES, _at_least(2)),
    ]


def more_copies(seconds: float) -> list[Comparison]:
    work, beside = "simple_spread, fast, 10,240 copies", "1,024 copies"
    # Equal episodes for each copy, or the untimed first reset would favour the larger match.
    large, small = (_hosted(SPREAD, copies=n, episodes=2 * n * seconds) for n in (10_240, 1_024))
    memory = partial(Measurement.of, "matches:megabytes", env_id=SPREAD)
    return [
        Comparison(work, large, beside, small, _STEPS, _at_least(1)),
        Comparison(work, memory(copies=10_240), beside, memory(copies=1_024), "MB", _at_most(11)),
    ]


def more_rows(seconds: float) -> list[Comparison]:
    work, beside = "a table of a million rows", "100,000 rows"
    large, small = _batches(_MILLION, seconds), _batches(100_000, seconds)
    memory = partial(Measurement.of, "tables:megabytes")
    raw = Measurement.of("experience:raw_megabytes", rows=_MILLION)
    return [
        Comparison(work, large, beside, small, _BATCHES, _at_least(1)),
        Comparison(work, memory(rows=_MILLION), beside, memory(rows=100_000), "MB", _at_most(11)),
        Comparison(work, memory(rows=_MILLION), "its raw bytes", raw, "MB", _at_most(1.2)),
    ]


def help_time(_seconds: float) -> list[Comparison]:
    ours = Measurement.of("command:help_seconds")
    return [Comparison("marl --help, without torch", ours, "half a second", 0.5, "s", _at_most(1))]


CASES: Mapping[str, Case] = {
    "spread": spread,
    "no-fast": no_fast,
    "connect-four": connect_four,
    "cartpole": cartpole,
    "vmas": vmas,
    "smax": smax,
    "envpool": envpool,
    "numpy-env": numpy_env,
    "pipeline": pipeline,
    "ppo": ppo,
    "ddpg": ddpg,
    "table": table,
    "more-rows": more_rows,
    "more-copies": more_copies,
    "help": help_time,
}
"""Cases that share a measurement are neighbours, so that a ratio's sides are close in time."""


def _hosted(env_id: str, *, copies: int, episodes: float, **options: object) -> Measurement:
    """A match has a budget and no deadline, so its episodes are a guess at what fills the time."""
    each = max(1, round(episodes / copies))
    return Measurement.of(
        "matches:steps", env_id=env_id, copies=copies, episodes=each * copies, **options
    )


def _batched(
    name: str, id: str, copies: int, steps: float, peer: Measurement, ratio: float, **more: object
) -> list[Comparison]:
    ours = Measurement.of("simulators:hosted", env_id=id, copies=copies, steps=round(steps), **more)
    work = f"{name}, {copies:,} copies"
    return [Comparison(work, ours, "its own batched loop", peer, _STEPS, _at_least(ratio))]


def _bare_spread(seconds: float) -> Measurement:
    return Measurement.of("upstream:parallel_loop", env_id=SPREAD, seconds=seconds)


def _batches(rows: int, seconds: float) -> Measurement:
    return Measurement.of("tables:batches", rows=rows, seconds=seconds)
