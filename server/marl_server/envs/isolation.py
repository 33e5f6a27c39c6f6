"""Keeps an env's copies independent within one process, and notices what cannot be kept so."""

import hashlib
import pickle
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from marl.envs.adapters import ApiViolation, EnvAdapter, TupleAdapter, adapt, layers
from marl_server.envs.single_copy import SingleCopy

_TRIAL_STEPS = 1_000
_WATCH_TICKS, _GENERATOR_TICKS = (1, 10, 100, 1_000), 100
_FINGERPRINT_BYTES = 1 << 20
_STATISTIC = re.compile(r"(^|_)(rms|means?|var|variance|std|mu|sigma)(_|$)")
_NOT_STATE = (gymnasium.Space, gymnasium.Env, AECEnv, ParallelEnv, ModuleType)
_LIBRARIES = ("abc", "builtins", "gymnasium", "pettingzoo", "typing")


class Isolation:
    """What one process's copies need in order to be independent. It warns where they are not."""

    generators: "GlobalGenerators"

    def __init__(self, warnings: dict[str, str], *, swaps_generators: bool, watches: bool) -> None:
        self._warnings, self._swaps_generators, self._watches = warnings, swaps_generators, watches
        self._envs: dict[int, Any] = {}  # By copy.
        self._copy_of: dict[int, int] = {}  # By the id() of the env within any wrappers.
        self._watched: list[tuple[_Watched, bytes]] = []
        self._ticks = 0

    def admit(self, copy: int, adapter: EnvAdapter) -> EnvAdapter:
        """The adapter of a copy's new instance, or of a deep copy if another copy has that one."""
        if not self._envs:
            self.generators = GlobalGenerators(adapter.env, swaps=self._swaps_generators)
        if self._copy_of.get(_identity(adapter.env), copy) != copy:
            adapter = _deep_copy(adapter)
            self._warnings["same instance"] = (
                "its factory returns the same instance each time, so the other copies of the env "
                "are made with deepcopy. Return a new env from each call."
            )
        if copy in self._envs:
            del self._copy_of[_identity(self._envs[copy])]
        self._envs[copy], self._copy_of[_identity(adapter.env)] = adapter.env, copy
        self.generators.mark()  # What a constructor draws belongs to no episode.
        return adapter

    def before_tick(self) -> None:
        if self._watches and not self._ticks:
            env, *others = self._envs.values()
            shared = (
                [*_shared_state(env, others[0]), *_twin_generators(env, others[0])]
                if others
                else []
            )
            self._watched = [(w, fingerprint(w.read())) for w in (*_statistics(env), *shared)]
        self._ticks += 1

    def after_tick(self) -> None:
        if self._ticks in _WATCH_TICKS:
            for watched, at_first in self._watched:
                if fingerprint(watched.read()) != at_first:
                    self._warnings.setdefault(watched.cause, watched.warning)
        if self._ticks in _WATCH_TICKS or not self._ticks % _GENERATOR_TICKS:
            for name in self.generators.find_late():
                self._warnings["global generator"] = (
                    f"it draws from the global generator {name}, which its copies have shared so "
                    "far. Draw from a generator of its own, seeded in reset()."
                )


def _identity(env: Any) -> int:
    return id(layers(env)[-1])


def _deep_copy(adapter: EnvAdapter) -> EnvAdapter:
    try:
        env = deepcopy(adapter.env)
        if _identity(env) == _identity(adapter.env):
            raise TypeError("its copy is the same object")
    except Exception as error:
        raise ApiViolation(
            f"its factory returns the same instance each time, which cannot be copied ({error}). "
            "Return a new env from each call, or give --copies 1."
        ) from None
    return TupleAdapter(env) if isinstance(adapter, TupleAdapter) else adapt(env)


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class GlobalGenerators:
    """Gives each episode its own state of the global random generators, from its seed.

    Swapping states can cost more than a step. So all are swapped for a trial, and after it only
    those that the env has used.
    """

    def __init__(self, env: Any, *, swaps: bool = True) -> None:
        """Without `swaps`, it only finds out which are used."""
        self._all, self._swaps = dict(_global_generators(env)), swaps
        self._swapped = dict(self._all) if swaps else {}
        self._used: set[str] = set()
        self._trial = _TRIAL_STEPS if swaps else 0
        self._left_at: dict[str, bytes] = {}  # The fingerprints of those that are not swapped.

    def seed(self, seed: int) -> dict[str, Any]:
        """Seed them for an episode, and return their states."""
        self._trial += bool(self._trial)  # The reset is not one of its steps.
        for name, generator in self._swapped.items():
            # Not the seed itself, or one would repeat a generator that the env seeds with it.
            generator.seed(zlib.crc32(f"{name} {seed}".encode()))
        return self._states()

    def run(self, states: dict[str, Any], call: Callable[..., None], *arguments: Any) -> None:
        """Make a call with an episode's `states`, and update them."""
        if not self._swapped:
            return call(*arguments)
        for name in states.keys() & self._swapped.keys():
            self._swapped[name].set_state(states[name])
        call(*arguments)
        after = self._states()
        if self._trial:
            unused = after.keys() - self._used
            self._used |= {n for n in unused if pickle.dumps(after[n]) != pickle.dumps(states[n])}
            self._trial -= 1
            if not self._trial:
                self._swapped = {name: self._all[name] for name in self._used}
                self.mark()
        states.update(after)
        return None

    def mark(self) -> None:
        """Note the states of those that are not swapped, for `find_late`."""
        rest = self._all.keys() - self._swapped.keys()
        self._left_at = {name: fingerprint(self._all[name].get_state()) for name in rest}

    def find_late(self) -> Iterator[str]:
        """The generators that were first used after the trial. They are swapped from now on."""
        for name, left_at in list(self._left_at.items()):
            if fingerprint(self._all[name].get_state()) != left_at:
                if self._swaps:
                    self._swapped[name] = self._all[name]
                del self._left_at[name]
                yield name

    def _states(self) -> dict[str, Any]:
        return {name: generator.get_state() for name, generator in self._swapped.items()}


def _global_generators(env: Any) -> Iterator[tuple[str, _Generator]]:
    """Those of Python, NumPy and torch, and any at the top of the env's own modules."""
    if isinstance(env, SingleCopy):  # A batched env has its own, and may be in another process.
        return
    yield "random", _Generator(random.seed, random.getstate, random.setstate)
    get_state = partial(np.random.get_state, legacy=False)
    yield "numpy.random", _Generator(np.random.seed, get_state, np.random.set_state)
    if torch := sys.modules.get("torch"):
        own = torch.default_generator
        yield "torch", _Generator(own.manual_seed, own.get_state, own.set_state)
    for kind in _own_classes(env):
        module = sys.modules.get(kind.__module__)
        for name, value in {**getattr(module, "__dict__", {}), **vars(kind)}.items():
            if generator := _as_generator(value):
                yield name, generator


def _as_generator(value: object) -> _Generator | None:
    if type(value) is random.Random:
        return _Generator(value.seed, value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _Generator(value.seed, value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        set_state = partial(setattr, bits, "state")
        return _Generator(
            lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state
        )
    return None


class _Watched(NamedTuple):
    """State that outlives an episode, or that all copies share, and so should not change."""

    read: Callable[[], object]
    cause: str
    warning: str


def _statistics(env: Any) -> Iterator[_Watched]:
    *wrappers, base = layers(env)
    for layer in (*wrappers, base):
        for name, value in vars(layer).items():
            is_known, kind = type(value).__name__ == "RunningMeanStd", type(layer).__name__
            if is_known or (layer is not base and _STATISTIC.search(name)):
                yield _Watched(
                    partial(getattr, layer, name, None),
                    f"{'' if is_known else 'likely '}statistics of {kind}",
                    f"{kind} keeps running statistics ({name}), which are not saved with a run. "
                    "Each copy starts its own anew, so if they scale observations or rewards, "
                    "results depend on the number of copies. The built-in learners normalise "
                    "observations themselves.",
                )


def _shared_state(env: Any, other: Any) -> Iterator[_Watched]:
    """The data of its classes and modules, and any object that both instances hold."""
    found: dict[str, Callable[[], object]] = {}
    for one, two in zip(layers(env), layers(other), strict=False):
        for name, value in vars(one).items():
            if value is vars(two).get(name):
                found[f"the attribute {name}"] = partial(lambda held: held, value)
    for kind in _own_classes(env):
        module = sys.modules.get(kind.__module__, kind)
        for label, owner in (
            (f"the class attribute {kind.__name__}.", kind),
            ("the global ", module),
        ):
            names = (name for name in vars(owner) if not name.startswith("__"))
            found |= {label + name: partial(vars(owner).get, name) for name in names}
    for label, read in found.items():
        value = read()
        is_code = callable(value) or hasattr(type(value), "__get__")
        if not (is_code or isinstance(value, _NOT_STATE) or _as_generator(value)):
            text = (
                f"{label} changes in play, and copies of the env share it. If it is part of an "
                "episode's state, give each instance its own."
            )
            yield _Watched(read, "shared state", text)


def _twin_generators(env: Any, other: Any) -> Iterator[_Watched]:
    """Those that are alike in two copies, although they were reset with different seeds."""
    for one, two in zip(layers(env), layers(other), strict=False):
        for name, value in vars(one).items():
            ours, theirs = _as_generator(value), _as_generator(vars(two).get(name))
            if not (ours and theirs) or value is vars(two)[name]:
                continue
            if fingerprint(ours.get_state()) == fingerprint(theirs.get_state()):
                text = (
                    f"its generator {name} gives every copy the same numbers, so their episodes "
                    "are not independent. Seed it from the seed of reset()."
                )
                yield _Watched(ours.get_state, "twin generators", text)


def _own_classes(env: Any) -> list[type]:
    kinds = dict.fromkeys(kind for layer in layers(env) for kind in type(layer).__mro__)
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES]


class _Hasher:
    """A file that keeps only a hash, and is full after a while, since a value may be a data set."""

    def __init__(self) -> None:
        self.hash, self._room = hashlib.sha1(), _FINGERPRINT_BYTES

    def write(self, data: bytes) -> None:
        self.hash.update(memoryview(data).cast("B")[: self._room])
        self._room -= memoryview(data).nbytes
        if self._room <= 0:
            raise OSError("it is full")


def fingerprint(value: object) -> bytes:
    """A hash of as much of the value as can be pickled."""
    hasher = _Hasher()
    with suppress(Exception):
        pickle.dump(value, hasher, pickle.HIGHEST_PROTOCOL)
    return hasher.hash.digest()
