"""A ladder's folder: a tournament's, with the participants and their submissions beside it."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from marl.errors import NotFoundError
from marl.system.files import locked, make_folder, sync, writing
from marl.v1 import tournament_pb2 as pb
from marl_arena.launch.process import last_lines
from marl_arena.runs.files import reading_json, write_json
from marl_arena.tournaments.folder import LOGS, PRIVATE_NAME, SUBMISSIONS, writable
from marl_server.tournaments.store import Contents, TournamentStore

VERSION = 1


@dataclass(frozen=True)
class LadderFile:
    """The contents of ladder.json: what a tournament's own files do not say."""

    web: str
    """The HOST:PORT at which it was last served."""
    url: str
    """Of its page there."""
    sides: list[list[str]]
    bots: list[str]
    """The names of the host's own, with those that were removed."""
    uploads: int
    """How many a participant has in a day."""


@dataclass(frozen=True)
class Upload:
    """A submission, as one participant handed it in."""

    participant: str
    number: int
    """It counts the participant's submissions, from 1."""
    file: str
    """What the upload was called."""
    sha256: str
    time: float
    accepted: bool | None = None
    """None until its trial has ended."""
    reason: str = ""
    """Why it was refused. It quotes the bot's log, so it is for its author alone."""

    @property
    def entrant(self) -> str:
        return entrant_name(self.participant, self.number)

    def message(self) -> pb.Entrant:
        agent = f"{SUBMISSIONS}/{self.sha256}"  # Relative, so that the folder can be moved.
        return pb.Entrant(name=self.entrant, agent=agent, sha256=self.sha256, supervised=True)


def entrant_name(owner: str, number: int) -> str:
    """Each version of a bot is an entrant of its own, and so has a rating of its own."""
    return f"{owner} #{number}"


def owner_of(entrant: str) -> str:
    return entrant.rpartition(" #")[0]


def number_of(entrant: str) -> int:
    return int(entrant.rpartition(" #")[2])


def in_play(uploads: Iterable[Upload], entrants: Iterable[pb.Entrant]) -> dict[str, Upload]:
    """Each participant's latest accepted submission, unless the host has removed it."""
    latest = {each.participant: each for each in uploads if each.accepted}
    retired = {entrant.name for entrant in entrants if entrant.retired}
    return {name: each for name, each in latest.items() if each.entrant not in retired}


class LadderFolder:
    """Files are replaced whole, so they can be read while the ladder runs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.logs, self.trial_logs = self.path / LOGS, self.path / LOGS / "trials"
        self.code = self.path / SUBMISSIONS
        """It has a folder for each submission, named by its SHA-256."""
        self._ladder, self._uploads = self.path / "ladder.json", self.path / "submissions.json"
        self.links = self.path / "links.csv"
        self._participants = self.path / "participants/secrets.json"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        if not (folder := cls(path)).exists():
            raise NotFoundError(
                f"{path} is not a ladder. Begin one: marl ladder serve ENV --out {path}"
            )
        return folder

    def exists(self) -> bool:
        return self._ladder.is_file()

    def read(self) -> LadderFile:
        with reading_json(self._ladder, VERSION) as fields:
            return LadderFile(**fields)

    def write(self, ladder: LadderFile) -> None:
        for private in (self.logs, self.code, self._participants.parent):
            with writing(private):
                make_folder(private)
                private.chmod(0o700)  # Participants may have accounts on this machine.
        _write(self._ladder, asdict(ladder))

    def tournament(self) -> Contents:
        """The store's contents. Reading them does not disturb a ladder that is running."""
        store = self.path / f"{PRIVATE_NAME}.sqlite"
        if not (store.is_file() and (contents := TournamentStore(store).load())):
            raise NotFoundError(f"{store}, which holds the ladder's games, is missing or empty")
        return contents

    def log_text(self, log: Path, most_bytes: int) -> str:
        """The end of a submission's log."""
        return self.without_paths("\n".join(last_lines(log, most_bytes, within_bytes=most_bytes)))

    def without_paths(self, text: str) -> str:
        """With a submission's files named as its author knows them."""
        for spelling in (self.code.resolve(), self.code):
            text = re.sub(rf"{re.escape(str(spelling))}/[0-9a-f]{{64}}/", "", text)
        return text

    def secrets(self) -> dict[str, str]:
        """That of each participant's link, in the order of invitation."""
        if not self._participants.exists():
            return {}
        with reading_json(self._participants, VERSION) as fields:
            return dict(fields["secrets"])

    def add_participants(self, names: Iterable[str]) -> dict[str, str]:
        """Returns all the secrets. Whoever has one keeps it."""
        with locked(self._participants.parent):  # The ladder itself has the lock of `path`.
            known = self.secrets()
            known |= {name: secrets.token_hex(16) for name in names if name not in known}
            _write(self._participants, {"secrets": known})
        return known

    def uploads(self) -> list[Upload]:
        """Oldest first."""
        if not self._uploads.exists():
            return []
        with reading_json(self._uploads, VERSION) as fields:
            return [Upload(**each) for each in fields["submissions"]]

    def write_uploads(self, uploads: Iterable[Upload]) -> None:
        _write(self._uploads, {"submissions": [*map(vars, uploads)]})


@contextmanager
def privately_writable(folder: Path) -> Iterator[None]:
    """A new one is for this account alone: it will hold everybody's code, logs and forfeits."""
    is_new = not os.path.lexists(folder)
    with writable(folder):
        if is_new:
            folder.chmod(0o700)
        yield


def _write(path: Path, fields: Mapping[str, Any]) -> None:
    write_json(path, VERSION, fields, secret=True)
    sync(path.parent)
