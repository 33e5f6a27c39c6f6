"""`marl eval`: play a fixed set of episodes, and estimate each seat's return."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from marl import spaces
from marl.description import EnvDescription
from marl.errors import InputError, NotFoundError
from marl.files import replacing
from marl.v1 import match_pb2 as pb
from marl.wire.envs import encode_env
from marl.wire.tensors import decode_tensor
from marl_arena import display, hosting, lineup
from marl_arena.lineup import Agents, Devices, Entry
from marl_arena.results import Evaluation, estimate_mean
from marl_arena.runs.run import Run
from marl_arena.supervision import Supervisor, unique_name
from marl_client import envs
from marl_client.matches import match_settings

EPISODES = 100
_HUMAN_EPISODES = 3
_COPIES = 16
_TICK_BYTES = 16 << 20


def evaluate(
    target: str | os.PathLike[str],
    *,
    seat: Agents | None = None,
    group: Agents | None = None,
    episodes: int | None = None,
    record: str | os.PathLike[str] | None = None,
    kw: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    device: Devices = "auto",
    copies: int | None = None,
    workers: int | None = None,
    no_fast: bool = False,
    seed: int | None = None,
    trust: bool = False,
    server: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Evaluate a run's agents on its env, or the agents in `seat` and `group` on any env.

    The keywords are the flags of `marl eval`. For a run, `seat`, `group` and `kw` override its own,
    and the seed is by default one that training did not use. There are 100 episodes by default
    or, with a `human`, 3.
    """
    text, checkpoint, kwargs = os.fspath(target), None, dict(kw or {})
    if Run.is_named_by(text):
        run, checkpoint = Run.named_by(text), Run.checkpoint_named_by(text)
        name, kwargs, own = run.env.id, {**run.env.kwargs, **kwargs}, own_env(run, server, trust)
        seed = unseen(run.settings.get("seed", 0)) if seed is None else seed
    elif not (seat or group):
        raise NotFoundError(
            f"{text} is not a run. To evaluate on an env, name its agents: --seat '*=random'."
        )
    else:
        name, own = text, hosting.own_env(text, server)
    settings = match_settings(episodes=episodes, copies=copies, workers=workers, seed=seed)
    settings.record, settings.no_fast = record is not None, no_fast

    with ExitStack() as stack:
        records = stack.enter_context(replacing(Path(record))) if record else None
        connection = stack.enter_context(
            hosting.hosted(hosting.Site(server, token_file, tls_ca), own)
        )
        env = envs.describe(connection, name, kwargs)
        entries = lineup.named(env, seat or {}, group or {})
        if checkpoint:
            entries += lineup.saved(checkpoint, env, lineup.vacant(env, entries))
        lineup.settle(env, entries, set or {}, device, trust)
        if lineup.has_human(entries):
            settings.episodes = settings.episodes or _HUMAN_EPISODES
            settings.copies = settings.copies or 1
        settings.episodes = settings.episodes or EPISODES
        folder = stack.enter_context(scratch())
        return play(connection, env, entries, settings, folder, records, progress)


def unseen(seed: int) -> int:
    """The seed on which a run that was trained on `seed` is evaluated."""
    return seed ^ (1 << 62)


def play(
    connection: hosting.Operator,
    env: EnvDescription,
    entries: Sequence[Entry],
    settings: pb.MatchSettings,
    folder: Path,
    records: IO[bytes] | None,
    progress: bool,
) -> Evaluation:
    settings.name = unique_name("eval")
    settings.env.CopyFrom(encode_env(env.id, env.kwargs))
    settings.copies = min(settings.copies or affordable(_COPIES, env), settings.episodes)
    returns, lines = np.full((settings.episodes, len(env.seats)), np.nan), list[str]()
    with Supervisor(connection, settings, entries) as match:
        match.start_players(folder)
        with display.Meter(settings.episodes, "episodes", env.seats, progress) as meter:
            for pages in match.follow():
                for page in pages:
                    lines += page.records
                    for episodes in page.episodes:
                        returns[decode_tensor(episodes.episode)] = decode_tensor(episodes.returns)
                meter.show(match.status.episodes, match.status.steps, match.status.seconds)
    returns = returns[~np.isnan(returns[:, 0])]  # A voided episode has none.
    if records:
        lines.sort(key=lambda line: json.loads(line)["episode"])
        records.writelines(f"{line}\n".encode() for line in lines)
    return Evaluation(
        env=env.id,
        episodes=match.status.episodes,
        voided=match.status.voided,
        steps=match.status.steps,
        seconds=match.status.seconds,
        returns=dict(zip(env.seats, map(estimate_mean, returns.T), strict=True)),
        total=estimate_mean(returns.sum(axis=1)),
    )


def affordable(copies: int, env: EnvDescription) -> int:
    """`copies`, or fewer if their observations would be very large."""
    leaves = [leaf for seat in env.seats.values() for leaf in spaces.leaves(seat.observation_space)]
    step_bytes = sum(leaf.dtype.itemsize * int(np.prod(leaf.shape)) for leaf in leaves)
    return max(1, min(copies, _TICK_BYTES // max(1, step_bytes)))


def own_env(run: Run, server: str | None, trust: bool) -> dict[str, str]:
    """What a private server must add to its catalogue to host the run's env."""
    if not (run.factory and hosting.own_env(run.factory, server)):
        return {}
    if not trust:
        raise InputError(
            f"the env of {run.path} is built by the code {run.factory}. "
            "Add --trust (in Python, trust=True) to run it."
        )
    return {run.env.id: run.factory}


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for logs, which stays if an agent has printed anything."""
    folder = Path(tempfile.mkdtemp(prefix="marl-eval-"))
    try:
        yield folder
        if any(folder.glob("logs/*")):
            display.say(f"what the agents printed is in {folder / 'logs'}")
    finally:
        if not any(folder.glob("logs/*")):
            shutil.rmtree(folder)
