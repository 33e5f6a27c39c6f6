"""`marl ladder submit`: hands a bot in as the page does, and waits for its trial's verdict."""

import http.client
import json
import os
import re
import ssl
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from marl.errors import AccessError, ArenaError, InputError, NotFoundError
from marl_arena.agents import submissions

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 120.0


@dataclass(frozen=True)
class Receipt:
    """The result of `submit`."""

    sha256: str | None
    """The hash of its files. None if it was refused before its trial."""
    accepted: bool
    reason: str | None
    """Why it was refused, with the end of its log."""


def submit(
    path: str | os.PathLike[str], *, link: str, tls_ca: str | os.PathLike[str] | None = None
) -> Receipt:
    """Hand in a folder, a zip or one file, and return the verdict once its trial has ended."""
    page, source = _PageClient(link, tls_ca), Path(path).expanduser().absolute()
    if not source.exists():
        raise NotFoundError(f"no file or folder {os.fspath(path)!r}")
    try:
        body = submissions.pack(source)
        query = urlencode({"file": source.name, "bytes": len(body)}, errors="replace")
        page.ask(f"submissions?{query}")  # A refusal then need not wait for the upload.
        number = page.ask(f"submissions?{query}", body)["number"]
    except AccessError:
        raise
    except InputError as error:
        return Receipt(None, False, str(error))
    try:
        while (upload := page.ask("own")["submissions"][number - 1])["accepted"] is None:
            time.sleep(_POLL_SECONDS)
    except ArenaError as error:
        raise ArenaError(
            f"{error}\nIt has your bot, and your page will show the verdict."
        ) from None
    return Receipt(upload["sha256"], upload["accepted"], upload["reason"] or None)


class _PageClient:
    def __init__(self, link: str, tls_ca: str | os.PathLike[str] | None) -> None:
        form = r"(https?)://([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?/?#(\w+)"
        if not (found := re.fullmatch(form, link.strip(), re.ASCII | re.IGNORECASE)):
            raise InputError("a link is like http://HOST:PORT/#SECRET. Give all of it, in quotes.")
        scheme, host, port, self._secret = found.groups()
        self._address = f"{host}:{port}" if port else host
        try:
            secure = scheme.lower() == "https"
            self._tls = ssl.create_default_context(cafile=tls_ca) if secure else None
        except OSError as error:
            raise InputError(f"cannot read the certificate {tls_ca}: {error}") from None

    def ask(self, route: str, body: bytes | None = None) -> Any:
        """A refusal raises InputError."""
        connection = (
            http.client.HTTPSConnection(self._address, timeout=_PATIENCE_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._address, timeout=_PATIENCE_SECONDS)
        )
        headers = {"Authorization": f"Bearer {self._secret}"}
        try:
            with closing(connection):
                connection.request("POST" if body else "GET", f"/api/{route}", body, headers)
                status, data = (response := connection.getresponse()).status, response.read()
            if status == 200:
                return json.loads(data)
        except (OSError, OverflowError, ValueError, http.client.HTTPException) as error:
            raise ArenaError(f"no ladder answers at {self._address}: {error}") from None
        kinds = {400: InputError, 429: InputError, 401: AccessError, 403: AccessError}
        if status not in (*kinds, 500):
            raise ArenaError(f"no ladder answers at {self._address}: HTTP status {status}")
        raise kinds.get(status, ArenaError)(data.decode(errors="replace").strip())
