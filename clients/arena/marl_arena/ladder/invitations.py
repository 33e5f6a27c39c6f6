"""`marl ladder invite`."""

import csv
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from marl.errors import InputError, TakenError
from marl.system.files import replacing
from marl_arena.ladder.folder import LadderFolder
from marl_arena.ladder.names import checked_name, read_names
from marl_arena.runs.files import as_cell


@dataclass(frozen=True)
class Invitation:
    """A participant, and the private link to their page."""

    name: str
    link: str


@dataclass(frozen=True)
class Invitations:
    """The result of `invite`."""

    participants: list[Invitation]


def invite(
    folder: str | os.PathLike[str],
    names: Iterable[str] = (),
    *,
    from_: str | os.PathLike[str] | None = None,
) -> Invitations:
    """Give a link to each of `names`, and to each person in the CSV file `from_`.

    Whoever has a link keeps it. With nobody named, the result has all who have one.
    """
    ladder = LadderFolder.existing(folder)
    wanted = [*map(checked_name, [names] if isinstance(names, str) else names)]
    wanted += read_names(Path(from_).expanduser()) if from_ is not None else []
    saved = ladder.read()
    if taken := [name for name in wanted if name in saved.bots]:
        raise TakenError(f"{taken[0]!r} is a bot of the host's. Give the person another name.")
    secrets = ladder.add_participants(wanted)
    if not secrets:
        raise InputError("nobody is invited yet. Give names, or --from FILE.csv.")
    links = {name: f"{saved.url}#{secret}" for name, secret in secrets.items()}
    text = io.StringIO()
    csv.writer(text).writerows([("name", "link"), *((as_cell(n), to) for n, to in links.items())])
    with replacing(ladder.links, secret=True) as file:
        file.write(text.getvalue().encode("utf-8-sig"))  # Excel needs the mark.
    return Invitations([Invitation(name, links[name]) for name in dict.fromkeys(wanted or links)])
