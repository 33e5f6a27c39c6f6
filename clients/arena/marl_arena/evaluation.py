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
from marl.errors import NotFoundError
from marl.system.files import replacing
from marl.v1 import match_pb2 as pb
from marl.wire.envs import encode_env
from marl.wire.tensors import decode_tensor
from marl_arena import console
from marl_arena.agents import lineup
from marl_arena.agents.lineup import Agents, AgentSpec, Devices
from marl_arena.launch.match import HostedMatch, unique_name
from marl_arena.launch.server import OperatorConnection, ServerOptions, connect
from marl_arena.results import Evaluation, estimate_mean
from marl_arena.runs.run import Run
from marl_client.services import describe, match_settings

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
    options = ServerOptions.of(locals())
    text, checkpoint, kwargs = os.fspath(target), None, dict(kw or {})
    if Run.is_named_by(text):
        run, checkpoint = Run.named_by(text), Run.checkpoint_named_by(text)
        name, kwargs = run.env.id, {**run.env.kwargs, **kwargs}
        factories = options.stored_factories(name, run.factory, run.path, trust)
        seed = held_out_seed(run.settings.get("seed", 0)) if seed is None else seed
    elif not (seat or group):
        raise NotFoundError(
            f"{text} is not a run. To evaluate on an env, name its agents: --seat '*=random'."
        )
    else:
        name, factories = text, options.factories(text)
    settings = match_settings(episodes=episodes, copies=copies, workers=workers, seed=seed)
    settings.record, settings.no_fast = record is not None, no_fast

    with ExitStack() as stack:
        records = stack.enter_context(replacing(Path(record))) if record else None
        connection = stack.enter_context(connect(options, factories))
        env = describe(connection, name, kwargs)
        specs = lineup.from_flags(env, seat or {}, group or {})
        if checkpoint:
            specs += lineup.from_checkpoint(checkpoint, env, lineup.free_seats(env, specs))
        lineup.resolve(env, specs, set or {}, device, trust)
        if lineup.has_human(specs):
            settings.episodes = settings.episodes or _HUMAN_EPISODES
            settings.copies = settings.copies or 1
        settings.episodes = settings.episodes or EPISODES
        folder = stack.enter_context(log_folder())
        return play(connection, env, specs, settings, folder, records, progress)


def held_out_seed(seed: int) -> int:
    """The seed on which a run that was trained on `seed` is evaluated."""
    return seed ^ (1 << 62)


def play(
    connection: OperatorConnection,
    env: EnvDescription,
    specs: Sequence[AgentSpec],
    settings: pb.MatchSettings,
    folder: Path,
    records: IO[bytes] | None,
    progress: bool,
) -> Evaluation:
    """Play an evaluation match. Agents' logs go in `folder`, and the episodes in `records`."""
    settings.name = unique_name("eval")
    settings.env.CopyFrom(encode_env(env.id, env.kwargs))
    settings.copies = min(settings.copies or limit_copies(_COPIES, env), settings.episodes)
    returns, lines = np.full((settings.episodes, len(env.seats)), np.nan), list[str]()
    with HostedMatch(connection, settings, specs) as match:
        match.start_players(folder)
        with console.ProgressBar(settings.episodes, "episodes", env.seats, progress) as bar:
            for pages in match.follow():
                for page in pages:
                    lines += page.records
                    for episodes in page.episodes:
                        returns[decode_tensor(episodes.episode)] = decode_tensor(episodes.returns)
                bar.show(match.status.episodes, match.status.steps, match.status.seconds)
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


def limit_copies(copies: int, env: EnvDescription) -> int:
    """`copies`, or fewer if their observations would be very large."""
    leaves = [leaf for seat in env.seats.values() for leaf in spaces.leaves(seat.observation_space)]
    step_bytes = sum(leaf.dtype.itemsize * int(np.prod(leaf.shape)) for leaf in leaves)
    return max(1, min(copies, _TICK_BYTES // max(1, step_bytes)))


@contextmanager
def log_folder() -> Iterator[Path]:
    """A temporary folder for logs, which is kept if an agent has printed anything."""
    folder = Path(tempfile.mkdtemp(prefix="marl-eval-"))
    try:
        yield folder
        if any(folder.glob("logs/*")):
            console.say(f"what the agents printed is in {folder / 'logs'}")
    finally:
        if not any(folder.glob("logs/*")):
            shutil.rmtree(folder)
