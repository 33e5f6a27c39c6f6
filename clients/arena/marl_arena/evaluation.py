"""`marl eval`: play a fixed set of episodes, and estimate each seat's return."""

import heapq
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from marl import batch, spaces
from marl.batch import Array
from marl.description import EnvDescription
from marl.errors import NotFoundError
from marl.system.files import replacing
from marl.v1 import env_pb2
from marl.v1 import match_pb2 as pb
from marl.wire.envs import encode_described
from marl.wire.tensors import decode_tensor
from marl_arena import console
from marl_arena.agents import lineup
from marl_arena.agents.lineup import Agents, AgentSpec, Devices
from marl_arena.exploitability import measure_exploitability
from marl_arena.launch.match import HostedMatch, unique_name
from marl_arena.launch.server import OperatorConnection, ServerOptions, connect
from marl_arena.results import Evaluation, estimate_mean
from marl_arena.runs.episodes import Episodes
from marl_arena.runs.run import Run
from marl_client.services import describe, match_settings, require_whole

EPISODES, MOST_EPISODES = 100, 100_000_000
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
    exploitability: bool = False,
    kw: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    set: Mapping[str, Any] | None = None,
    device: Devices = "auto",
    copies: int | None = None,
    workers: int | None = None,
    no_fast: bool = False,
    pipeline: bool = False,
    seed: int | None = None,
    trust: bool = False,
    server: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Evaluate a run's agents on its env, or the agents in `seat` and `group` on any env.

    The keywords are the flags of `marl eval`. For a run, `seat`, `group`, `kw` and
    `max_episode_steps` override its own, and the seed is by default one that training did not use.
    There are 100 episodes by default. With a `human` there are 3, and the seed is random.
    """
    options = ServerOptions.of(locals())
    text, run, checkpoint, kwargs = os.fspath(target), None, None, dict(kw or {})
    if Run.is_named_by(text) or Run.seeds_in(Path(text)):
        run, checkpoint = Run.named_by(text), Run.checkpoint_named_by(text)
        name, kwargs = run.env.id, {**run.env.kwargs, **kwargs}
        if max_episode_steps is None:
            max_episode_steps = run.env.max_episode_steps
        factories = options.stored_factories(name, run.factory, run.path, trust)
    elif not (seat or group):
        raise NotFoundError(
            f"{text} is not a run. To evaluate on an env, name its agents: --seat '*=random'."
        )
    else:
        name, factories = text, options.factories(text)
    if episodes is not None:
        require_whole("episodes", episodes, 1, MOST_EPISODES + 1)
    settings = match_settings(episodes=episodes, copies=copies, workers=workers, seed=seed)
    settings.record, settings.no_fast, settings.pipeline = record is not None, no_fast, pipeline

    with ExitStack() as stack:
        records = stack.enter_context(replacing(Path(record))) if record else None
        connection = stack.enter_context(connect(options, factories))
        env = describe(connection, name, kwargs, max_episode_steps)
        env = run.as_trained(env) if run else env
        specs = lineup.from_flags(env, seat or {}, group or {})
        if checkpoint:
            specs += lineup.from_checkpoint(checkpoint, env, lineup.free_seats(env, specs))
        lineup.resolve(env, specs, set or {}, device, trust)
        if lineup.has_human(specs):
            settings.episodes = settings.episodes or _HUMAN_EPISODES
            settings.copies = settings.copies or 1
        if seed is None and lineup.has_human(specs):
            settings.seed = random_seed()
        elif seed is None and run:
            settings.seed = held_out_seed(run.settings.get("seed", 0))
        settings.episodes = settings.episodes or EPISODES
        warnings = console.Warnings(progress)
        gain = measure_exploitability(env, specs, warnings) if exploitability else None
        folder = stack.enter_context(log_folder())
        played, _ = play(
            connection, env, specs, settings, folder, records, progress, warnings=warnings
        )
        return replace(played, exploitability=gain)


def random_seed() -> int:
    """For a match with a person, who would remember the cards that a fixed seed deals."""
    return secrets.randbits(53)  # It stays exact in any reader of JSON.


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
    *,
    warnings: console.Warnings | None = None,
    cut_off: int | None = None,
    on_poll: Callable[[], None] = lambda: None,
) -> tuple[Evaluation, Episodes]:
    """Play an evaluation match. Agents' logs go in `folder`, and the episodes in `records`.

    An episode of `cut_off` steps is taken to be endless, and the episodes after it are left out.
    `on_poll` is called a few times a second, and may raise to end the evaluation.
    """
    settings.name = unique_name("eval")
    settings.env.CopyFrom(as_described(env))
    if cut_off:
        settings.env.max_episode_steps = cut_off
    settings.copies = min(settings.copies or limit_copies(_COPIES, env), settings.episodes)
    warnings = warnings or console.Warnings(progress)
    played = _PlayedEpisodes(settings.copies, cut_off, records)
    with HostedMatch(connection, settings, specs, warnings) as match:
        match.start_players(folder)
        with console.ProgressBar(settings.episodes, "episodes", env.seats, progress) as bar:
            for pages in match.follow():
                on_poll()
                for page in pages:
                    played.add(page)
                bar.show(match.status.episodes, match.status.steps, match.status.seconds)
                if played.are_enough:
                    break
    numbers, lengths, returns = played.in_order()
    if cut := np.count_nonzero(lengths == cut_off):
        warnings.add(
            f"{cut:,} of {len(lengths):,} evaluation episodes were cut off at {cut_off:,} steps, "
            "so no more were played. Give --max-episode-steps.",
            cause="cut off",
        )
    played.write_records(until=settings.episodes)
    by_seat = dict(zip(env.seats, returns.T, strict=True))
    summary = Evaluation(
        env=env.id,
        episodes=len(lengths),
        voided=match.status.voided,
        steps=int(lengths.sum()) if cut else match.status.steps,
        seconds=match.status.seconds,
        returns={seat: estimate_mean(values) for seat, values in by_seat.items()},
        total=estimate_mean(returns.sum(axis=1)),
        warnings=warnings.texts,
    )
    return summary, Episodes(settings.seed, numbers, lengths, by_seat)


class _PlayedEpisodes:
    """An evaluation's finished episodes. A round is one episode in each copy.

    If some are cut off, only the rounds up to the first such one count. Taking those that happen to
    have finished would favour short episodes, and differ from run to run.
    """

    def __init__(self, copies: int, cut_off: int | None, records: IO[bytes] | None) -> None:
        self._copies, self._cut_off, self._records = copies, cut_off, records
        self._unwritten: list[tuple[int, str]] = []  # A heap, by episode.
        self._parts: list[tuple[Array, Array, Array]] = []
        self._rounds_done = np.zeros(copies, np.int64)
        self._rounds_wanted = np.inf

    def add(self, page: pb.ReadResultsResponse) -> None:
        for line in page.records:
            heapq.heappush(self._unwritten, (json.loads(line)["episode"], line))
        # An episode's record may be a page behind its result, but not behind the next result.
        self.write_records(until=(int(self._rounds_done.min()) - 1) * self._copies)
        if not page.episodes:
            return
        columns = [(e.episode, e.length, e.returns) for e in page.episodes]
        episode, length, returns = batch.concatenate(
            [tuple(map(decode_tensor, c)) for c in columns]
        )
        self._parts.append((episode, length, returns))
        rounds = episode // self._copies + 1
        np.maximum.at(self._rounds_done, episode % self._copies, rounds)
        self._rounds_wanted = min([self._rounds_wanted, *rounds[length == self._cut_off]])

    def write_records(self, until: int) -> None:
        """Write those of the episodes before this one, in order."""
        while self._records and self._unwritten and self._unwritten[0][0] < until:
            self._records.write(f"{heapq.heappop(self._unwritten)[1]}\n".encode())

    @property
    def are_enough(self) -> bool:
        return bool(self._rounds_done.min() >= self._rounds_wanted)

    def in_order(self) -> tuple[Array, Array, Array]:
        """The numbers, the lengths, and the returns [episodes, seats], of those that count."""
        episode, length, returns = batch.concatenate(self._parts)
        order = episode.argsort()
        order = order[episode[order] < self._rounds_wanted * self._copies]
        return episode[order], length[order], returns[order]


def as_described(env: EnvDescription) -> env_pb2.Env:
    """The env for a match. If the description is a run's that has no masks, it gets none."""
    message = encode_described(env)
    message.ignore_action_masks = not any(seat.masked for seat in env.seats.values())
    return message


def limit_copies(copies: int, env: EnvDescription) -> int:
    """`copies`, or fewer if the observations would be huge, or the env's simulators lack them."""
    leaves = [leaf for seat in env.seats.values() for leaf in spaces.leaves(seat.observation_space)]
    step_bytes = sum(leaf.dtype.itemsize * int(np.prod(leaf.shape)) for leaf in leaves)
    return max(1, min(copies, env.max_copies or copies, _TICK_BYTES // max(1, step_bytes)))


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
