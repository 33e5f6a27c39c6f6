"""The JSON and CSV files of runs and tournaments."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from marl.errors import InputError
from marl.system.files import replacing


def write_json(
    path: Path, version: int, fields: Mapping[str, Any], *, secret: bool = False
) -> None:
    try:
        text = json.dumps({"version": version, **fields}, indent=1)
    except TypeError as error:
        raise InputError(f"settings must be plain data, to be kept in {path}: {error}") from None
    with replacing(path, secret=secret) as file:
        file.write(text.encode() + b"\n")


@contextmanager
def reading_json(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """The file's fields. Errors in the block become one that names the file as damaged."""
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("version")) != version:
            raise InputError(f"{path} has format {found!r}, and this version reads {version}")
        yield fields
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def as_cell(text: str) -> str:
    """Text for a CSV file, marked so that no spreadsheet takes it for a formula."""
    text = text.replace("\r", r"\r")  # The csv module quotes only the line end that it writes.
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t")) else text
