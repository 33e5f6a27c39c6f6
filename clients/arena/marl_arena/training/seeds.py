"""`marl train --seeds`: a run for each seed, each trained by a process of its own.

All the runs are made first, and then each is resumed from its start. So their folders hold all that
`--resume` needs, whether or not they have begun.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from pydantic import TypeAdapter

from marl.errors import ArenaError, InputError, TakenError
from marl.system import processes
from marl.system.files import locked, writing
from marl_arena import console
from marl_arena.launch.match import threads_each, unique_name
from marl_arena.launch.server import ServerOptions
from marl_arena.results import Training, Trainings
from marl_arena.runs import statistics
from marl_arena.runs.groups import differences, opposes
from marl_arena.runs.run import Run
from marl_arena.training import plan
from marl_arena.training.config import TrainOptions
from marl_client.services import require_whole

_NOT_STORED = {"device", "workers", *ServerOptions.model_fields}
"""The options that a run does not keep."""
_POLL_SECONDS = 0.1
_WARNING = "warning: "


class PartialError(ArenaError):
    """Some seeds failed. `result` has the others."""

    def __init__(self, message: str, result: Trainings) -> None:
        super().__init__(message)
        self.result = result


def train_seeds(options: TrainOptions, progress: bool) -> Trainings:
    seeds = _checked_seeds(options)
    out = Run.new_path(options.out, options.env or "")
    paths = [Run.of_seed(out, seed) for seed in seeds]
    if taken := [path.name for path in paths if Run.is_named_by(str(path))]:
        raise TakenError(
            f"{out} already holds {console.listed(taken)}. "
            f"Give other seeds or another --out, or go on with --resume {out}."
        )
    with plan.checked(options.model_copy(update={"seed": seeds[0], "out": paths[0]})) as first:
        template = first.run
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    with locked(out), ExitStack() as stack:
        runs: list[Run] = []
        stack.callback(_discard_if_all_empty, out, runs)
        for seed, path in zip(seeds, paths, strict=True):
            settings = {**template.settings, "seed": seed, "match": unique_name("train")}
            run = replace(template, path=Run.new_path(path, ""), settings=settings)
            run.write_settings()
            runs.append(run)
        # The code that the runs name has just been named by our caller, or been checked.
        keywords = _given(options, _NOT_STORED) | {"trust": True}
        return _train_all(out, paths, keywords, _runs_at_once(template, options), progress)


def resume_seeds(out: Path, options: TrainOptions, progress: bool) -> Trainings:
    plan.refuse_changes(options)
    with locked(out):
        paths = Run.seeds_in(out)
        keywords = _given(options, options.model_fields_set)
        return _train_all(
            out, paths, keywords, _runs_at_once(Run.open(paths[0]), options), progress
        )


def _checked_seeds(options: TrainOptions) -> list[int]:
    if "seed" in options.model_fields_set:
        raise InputError("--seed and --seeds contradict each other. Give one of them.")
    given: object = options.seeds
    if not (seeds := list(given) if isinstance(given, Iterable) else []) or isinstance(given, str):
        raise InputError(f"seeds must be a list, such as [0, 1, 2], not {given!r}")
    for seed in seeds:
        require_whole("each of the seeds", seed, 0, 2**63)
        if seeds.count(seed) > 1:
            raise InputError(f"the seed {seed} is given twice")
    return [*map(int, seeds)]


def _given(options: TrainOptions, keys: set[str]) -> dict[str, Any]:
    return {key: getattr(options, key) for key in keys & options.model_fields_set}


def _discard_if_all_empty(out: Path, runs: Sequence[Run]) -> None:
    """As for one run, a command that achieved nothing leaves its folder free."""
    if all(run.is_empty for run in runs):
        for run in runs:
            run.discard()
        with suppress(OSError):
            out.rmdir()


def _runs_at_once(run: Run, options: TrainOptions) -> int:
    """As many as leave each player the threads that it has alone, on which its rounding depends.

    The envs need no cores of their own, since they take turns with the players.
    """
    with run.reading_settings():
        agents = [str(player["agent"]) for player in run.settings["players"]]
    has_one_place = options.listen or options.web or options.ray or run.env.max_copies
    if has_one_place or {"remote", "human"} & set(agents):
        return 1
    cores, asked = processes.cores(), os.environ.get("OMP_NUM_THREADS", "")
    busy = max(1, sum(agent != "random" for agent in agents))
    threads = int(asked) if asked.isdecimal() else threads_each(busy)
    return max(1, cores // max(busy * max(1, threads), options.workers or 0))


def _train_all(
    out: Path, paths: Sequence[Path], keywords: Mapping[str, Any], at_once: int, progress: bool
) -> Trainings:
    processes.require_posix("--seeds")
    if progress:
        count = f"{len(paths)} run{'s' * (len(paths) > 1)}"
        console.say(f"training {count} in {out}, {min(at_once, len(paths))} at a time")
    shown, waiting = console.Warnings(progress), deque(paths)
    started: list[_SeedProcess] = []
    with ExitStack() as stack, processes.deferred_interrupt() as interrupted:
        while not interrupted.is_set():
            running = sum(each.is_running for each in started)
            if waiting and running < at_once:
                process = _SeedProcess(waiting.popleft(), {**keywords, "progress": progress}, shown)
                started.append(stack.enter_context(process))
            elif running:
                time.sleep(_POLL_SECONDS)
            else:
                break
        for each in started:
            each.interrupt()
        outcomes = {each.run: each.outcome() for each in started}
        if interrupted.is_set() and not all(Run.open(path).is_empty for path in paths):
            total = f" --steps {keywords['steps']}" if "steps" in keywords else ""
            console.say(f"to go on: marl train --resume {out}{total}")
    return _summary(out, outcomes, shown)


def _summary(
    out: Path, outcomes: Mapping[Path, Training | ArenaError], shown: console.Warnings
) -> Trainings:
    """Raises if any run has failed."""
    done = [each for each in outcomes.values() if isinstance(each, Training)]
    errors = {path: each for path, each in outcomes.items() if isinstance(each, ArenaError)}
    totals = [each.evaluation.total.mean if each.evaluation else None for each in done]
    warnings = list(dict.fromkeys(text for each in done for text in each.warnings))
    for doubt in _doubts(out, done):
        warnings.append(doubt)
        shown.add(doubt)
    failures = {str(path): str(error) for path, error in errors.items()}
    result = Trainings(str(out), done, statistics.aggregate(totals), failures, warnings)
    if not errors:
        return result
    by_cause: dict[str, list[str]] = {}
    for path, error in errors.items():
        by_cause.setdefault(str(error), []).append(path.name)
    causes = "\n".join(f"{console.listed(names)}: {cause}" for cause, names in by_cause.items())
    if done:
        raise PartialError(f"{len(errors)} of {len(outcomes)} runs failed.\n{causes}", result)
    is_input = all(isinstance(error, InputError) for error in errors.values())
    raise (InputError if is_input else ArenaError)(causes)


def _doubts(out: Path, done: Sequence[Training]) -> Iterator[str]:
    runs = [Run.open(Path(each.run)) for each in done]
    if unlike := list(differences(runs)):
        yield f"the summary pools runs with unlike settings: {console.listed(unlike)}"
    count = sum(each.evaluation is not None for each in done)
    if count and (verdict := statistics.too_few(count)):
        yield f"{count} evaluated run{'s are' if count > 1 else ' is'} {verdict}"
    if count and opposes(runs[0].env):
        yield (
            "the summary adds up the returns of sides that oppose each other, so it says little. "
            f"For one side's: marl compare runs={out} --seat GLOB"
        )


class _SeedProcess:
    """Trains one run. What it says is passed on under the run's name."""

    def __init__(self, run: Path, keywords: Mapping[str, Any], warnings: console.Warnings) -> None:
        self.run, self._warnings = run, warnings
        self._scratch = TemporaryDirectory(prefix="marl-")
        self._file = Path(self._scratch.name, "outcome.json")
        arguments = json.dumps({**keywords, "resume": run}, default=_plain)
        self._process = subprocess.Popen(
            processes.python_command("marl_arena.training.seed_main", arguments, str(self._file)),
            # The number of threads is left to it, as it is to a command.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # A second signal would keep it from saving.
        )
        self._relay = threading.Thread(target=self._pass_on, daemon=True)
        self._relay.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def interrupt(self) -> None:
        self._process.terminate()

    def outcome(self) -> Training | ArenaError:
        """Waits for it to end."""
        code = self._process.wait()
        self._relay.join()
        if not self._file.exists():
            how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
            return ArenaError(f"its process {how}")
        if code:
            return (InputError if code == 2 else ArenaError)(json.loads(self._file.read_bytes()))
        return TypeAdapter(Training).validate_python(json.loads(self._file.read_bytes()))

    def _pass_on(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if text.startswith(_WARNING):
                    self._warnings.add(text.removeprefix(_WARNING))
                else:
                    console.say(f"{self.run.name}: {text}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._scratch.cleanup()


def _plain(value: Any) -> object:
    """A path or a NumPy number, for JSON."""
    return value.item() if hasattr(value, "item") else str(value)
