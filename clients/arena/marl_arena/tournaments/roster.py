"""Decides who enters a tournament, and on resuming who is replaced: by name, or by an edit."""

import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path

from marl.errors import InputError, NotFoundError
from marl.v1 import tournament_pb2 as pb
from marl_arena import console
from marl_arena.agents import submissions
from marl_arena.agents.names import AgentName
from marl_arena.tournaments.entrants import IN_PYTHON, EntrantSpec, handed_in, stored
from marl_arena.tournaments.folder import SUBMISSIONS
from marl_arena.tournaments.manifests import Changes, Manifests
from marl_client.services import TournamentClient

_NAME_LETTERS = 100


@dataclass(frozen=True)
class HandIns:
    """A folder of bots that were handed in."""

    folder: Path
    bots: Mapping[str, Path] | None = None
    """By name. By default all that are in it, named after their files."""


class Roster:
    """The entrants that one command gives, and those that it finds in the tournament."""

    def __init__(
        self, folder: Path, given: Iterable[EntrantSpec], warnings: console.Warnings
    ) -> None:
        self._folder, self._warnings, self._manifests = folder, warnings, Manifests(folder)
        self._given = {entrant.name: entrant for entrant in given}
        self._notes: list[str] = []
        self._refused: set[str] = set()
        self.playing = self._given
        """Those that have games to play."""

    def take_in(
        self, source: HandIns, only: Mapping[str, str], but: Sequence[str]
    ) -> dict[str, str]:
        """Copy each bot in `source` into the tournament's folder, unless its name is taken.

        Returns why each of the others is left out.
        """
        named = {*but, *(name for name, entrant in self._given.items() if not entrant.sha256)}
        left_out = {}
        for name, path in (
            source.bots.items() if source.bots else _candidates(source.folder, self._folder)
        ):
            if name in named:
                continue
            try:
                sha256 = submissions.unpack(path, self._folder / SUBMISSIONS).sha256
                if name in self._given and self._given[name].sha256 != sha256:
                    raise InputError(f"another bot has the name {name!r}. Rename one of them.")
            except InputError as error:
                left_out[name] = f"{_printable(path.name)!r} is left out: {error}"
                self._warnings.add(left_out[name])
            else:
                sides = [only[name]] if name in only else []
                self._given[name] = handed_in(name, sha256, self._folder, sides)
        self._refused |= left_out.keys()
        return left_out

    def entries(self) -> list[pb.Entrant]:
        """For a new tournament."""
        return [self._entry(entrant) for entrant in self._given.values()]

    def changes(
        self, tournament: TournamentClient, blocks: int, remove: Sequence[str]
    ) -> list[pb.Entrant]:
        """For a resumed one: the entrants to add or replace. The tournament is not changed."""
        known = {presence.entrant.name: presence.entrant for presence in tournament.preview([])}
        changes = [self._entry(e) for e in self._given.values() if self._is_new(e, known)]
        planned = tournament.preview(changes, blocks, remove=remove)
        untouched = known.keys() - {entry.name for entry in changes} - set(remove)
        for name in sorted(untouched & self._refused):
            self._notes.append(f"{name!r} stays in the tournament, with its earlier bot.")
        found = dict(self._compared(known[name] for name in sorted(untouched)))
        edited = [name for name, (_, changed) in found.items() if changed.edited]
        # One with no game left has not been mixed with anything. But a replaced one meets them all.
        replacing = any(p.needed and p.entrant.name in edited for p in planned)
        if replacing:
            changes += [self._entry(found[name][0], edited=True) for name in edited]
            planned = tournament.preview(changes, blocks, remove=remove)
        needed = {p.entrant.name: p.entrant for p in planned if p.needed}
        for name, (_, changed) in found.items():
            if changed.gone and name in needed:
                raise NotFoundError(
                    f"entrant {name!r}: the files of {known[name].agent} are not here. "
                    "Resume in the folder where the tournament began, or name it again."
                )
            self._notes += _notes(name, changed, plays=name in needed, replaced=replacing)
        self.playing = {
            name: self._given.get(name)
            or (found[name][0] if name in found else stored(entrant, self._folder))
            for name, entrant in needed.items()
        }
        return changes

    def commit(self, status: pb.Tournament) -> None:
        """Call it once the server has taken the entries or the changes."""
        self._manifests.save(presence.entrant.name for presence in status.entrants)
        for note in self._notes:
            self._warnings.add(note)

    def settle(self, status: pb.Tournament, *, may_write: bool) -> None:
        """Call it once the entrants have stopped. `may_write` is false in a sandbox."""
        self._notes = [
            f"{name!r} was edited while it played ({console.listed(edited)}), so its games may "
            "be those of two bots. Name it again with --resume, to play them anew."
            for name, entrant in self.playing.items()
            if isinstance(entrant.agent, AgentName)
            and (edited := self._manifests.settle(name, entrant.agent, may_write=may_write))
        ]
        self.commit(status)

    def _entry(self, entrant: EntrantSpec, *, edited: bool = False) -> pb.Entrant:
        entry, agent = entrant.message(), entrant.agent
        if isinstance(agent, AgentName):
            entry.sha256 = self._manifests.enter(
                entrant.name, agent, "" if edited else entrant.sha256
            )
        return entry

    def _is_new(self, entrant: EntrantSpec, known: Mapping[str, pb.Entrant]) -> bool:
        """A function, or a whole folder of bots, is given each time, and so replaces nothing."""
        entry, old = entrant.message(), known.get(entrant.name)
        if old is None or not (entrant.sha256 or entry.agent == IN_PYTHON):
            return True
        if entry.agent == IN_PYTHON:
            return entry != old
        if entry.agent == old.agent or entrant.sha256 == old.sha256:
            return bool(entry.only) and entry.only != old.only
        self._notes.append(f"{entry.name!r} was handed in anew, so its games are played anew.")
        return True

    def _compared(
        self, entrants: Iterable[pb.Entrant]
    ) -> Iterator[tuple[str, tuple[EntrantSpec, Changes]]]:
        for entrant in entrants:
            with suppress(InputError):  # One that cannot be started matters only if it is needed.
                if isinstance(agent := (spec := stored(entrant, self._folder)).agent, AgentName):
                    yield entrant.name, (spec, self._manifests.compare(entrant, agent))


@contextmanager
def taking_back_copies(folder: Path) -> Iterator[None]:
    """Remove the submissions that the block has copied into the folder, if it is refused."""
    before = set((store := folder / SUBMISSIONS).glob("*"))
    try:
        yield
    except InputError:
        for copy in set(store.glob("*")) - before:
            shutil.rmtree(copy, ignore_errors=True)
        with suppress(OSError):
            store.rmdir()
        raise


def _candidates(source: Path, tournament: Path) -> list[tuple[str, Path]]:
    if not source.is_dir():
        raise NotFoundError(f"--entrants needs a folder, and {source} is none")
    ours = {tournament.resolve(), *tournament.resolve().parents}
    found = sorted(
        path
        for path in source.iterdir()
        if not (
            path.name.startswith(".")
            or submissions.is_clutter(path)
            or Path(realpath(path)) in ours
        )
    )
    if not found:
        raise NotFoundError(f"{source} holds nothing to enter")
    return [(_printable(path.name if path.is_dir() else path.stem), path) for path in found]


def _printable(name: str) -> str:
    """A file's name as an entrant's."""
    letters = unicodedata.normalize("NFC", name)
    name = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in letters)
    return name.strip()[:_NAME_LETTERS] or "?"


def _notes(name: str, changed: Changes, *, plays: bool, replaced: bool) -> Iterator[str]:
    again = f"give {name}=AGENT with --resume"
    if changed.edited:
        since = f"{name!r} has been edited ({console.listed(changed.edited)})"
        if replaced:
            yield f"{since}, so it is a new bot: its games are played anew."
        else:
            yield f"{since}. These results are the old bot's. To replace it, {again}."
    elif changed.added and plays:
        files = console.listed(changed.added)
        yield f"{name!r} has new files ({files}), and keeps its games. If it uses them, {again}."
    elif changed.unknown and plays:
        yield f"{name!r} was entered with no hash of its files. If it was edited since, {again}."
