"""Participants' names, as they are typed, or saved by a spreadsheet or a school's system."""

import csv
import io
import math
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from marl.errors import InputError

_LONGEST_NAME = 90
"""An entrant's name may have 100 characters, and has a submission's number too."""
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The first that fits is taken: a few names are too little text to tell which reads best."""
_DELIMITERS = ",;\t|"
_FULL = ("team", "teamname", "fullname", "studentname", "displayname", "participant", "student")
_FIRST = ("firstname", "givenname", "forename", "first")
_LAST = ("lastname", "surname", "familyname", "last")
_HEADINGS = (
    *((heading,) for heading in _FULL),
    *((first, last) for first in (*_FIRST, "name") for last in _LAST),
    *((first, "name") for first in _FIRST),
    *((heading,) for heading in ("name", "names", "students", "participants", "username")),
)
"""The columns that make up a name. The first that a file has are used."""
_NO_PEOPLE = ("Points Possible", "Student, Test", "Total")
"""Rows that Canvas adds to every gradebook, and a spreadsheet's last."""

_Rows = dict[int, list[str]]
"""By line number."""


def checked_name(name: object) -> str:
    """The name in one spelling, however it was spaced or its accents were typed."""
    tidy = _tidy(name) if isinstance(name, str) else ""
    if not (0 < len(tidy) <= _LONGEST_NAME and tidy.isprintable()):
        raise InputError(
            f"{name!r} cannot be a name: use 1 to {_LONGEST_NAME} printable characters"
        )
    if re.search(r" #\d+$", tidy):
        raise InputError(f"{name!r} cannot be a name: an end like ' #2' numbers a submission")
    return tidy


def read_names(path: Path) -> list[str]:
    """The names in a CSV file, in order. Two people who have the same one are refused."""
    text = _read_text(path)
    tables = [_rows(text, delimiter, path) for delimiter in _DELIMITERS]
    line, columns, rows = max(((*_find_columns(rows), rows) for rows in tables), key=_fit)
    if rows and not columns:
        raise InputError(f"{path}: give the column that has the names the heading 'name'")
    lines: dict[str, int] = {}
    for number, cells in rows.items():
        found = " ".join(cell for column in columns for cell in cells[column : column + 1]).strip()
        if number <= line or found in _NO_PEOPLE or cells == rows.get(line):
            continue
        try:
            if not found:
                raise InputError("this row has no name. Give it one, or delete it.")
            if (first := lines.setdefault(name := checked_name(found), number)) != number:
                raise InputError(f"{name!r} is on line {first} too. Give each a name of their own.")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise InputError(f"{path} has no names")
    return list(lines)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if text is None or "\0" in str(text):
        raise InputError(f"{path} is not a CSV file. Save it as 'CSV UTF-8'.")
    return re.sub(r"^sep=.", "", str(text))  # A hint for Excel.


def _rows(text: str, delimiter: str, path: Path) -> _Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [*map(_tidy, cells)]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    # A row of delimiters is empty, whichever they are.
    return {line: cells for line, cells in rows if "".join(cells).strip(_DELIMITERS + " ")}


def _find_columns(rows: _Rows) -> tuple[int, list[int]]:
    """The line of the headings, or 0 if there are none, and the columns of the names."""
    for line, cells in rows.items():
        headings = [re.sub(r"\(s\)|[\W_]", "", cell.lower()) for cell in cells]
        for wanted in _HEADINGS:
            if set(wanted) <= set(headings):
                return line, [headings.index(heading) for heading in wanted]
    worded = {
        column
        for cells in rows.values()
        for column, cell in enumerate(cells)
        if not re.fullmatch(r"\d*|\S+@\S+", cell)
    }
    return 0, [*worded] if len(worded) == 1 else []


def _fit(reading: tuple[int, list[int], _Rows]) -> tuple[bool, int, int]:
    """Of a delimiter: one that finds headings is best, and then one that splits all rows alike."""
    line, _, rows = reading
    widths = [len(cells) for number, cells in rows.items() if number >= line] or [0]
    if line:
        return True, widths[0], widths.count(widths[0])
    return False, min(widths), widths.count(widths[0])


def _tidy(text: str) -> str:
    visible = "".join(c for c in text if unicodedata.category(c) != "Cf")
    return " ".join(unicodedata.normalize("NFC", visible).split())
