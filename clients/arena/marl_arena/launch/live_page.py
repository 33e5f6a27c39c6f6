"""Tells a server's live page what only the command knows: its folder, and how it ended."""

import contextlib
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from marl.errors import ArenaError
from marl.v1.page_pb2 import AnnotateRequest
from marl.v1.page_pb2_grpc import PageServiceStub
from marl_arena.launch.server import OperatorConnection
from marl_server.matches.results import as_utf8

_CALL_SECONDS = 2.0


class LivePage:
    """The end of its `with` block reports an error or an interrupt."""

    def __init__(
        self,
        connection: OperatorConnection,
        folder: Path,
        resume: Callable[[], str | None],
        **subject: Any,
    ) -> None:
        """`subject` is match=NAME or tournament=NAME. `resume` gives any command to go on."""
        self._connection, self._folder = connection, folder
        self._resume, self._subject = resume, subject

    @property
    def may_be_open(self) -> bool:
        return not self._connection.private or bool(self._connection.private.web_url)

    def begin(self) -> None:
        """Call it once the server has the match or the tournament."""
        self._annotate()

    def draw_earlier(self, curves: Iterable[AnnotateRequest.Curve]) -> None:
        self._annotate(earlier=curves)

    def finish(self, score: str) -> None:
        self._annotate(score, outcome=AnnotateRequest.OUTCOME_FINISHED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            advice = f"To go on: {resume}" if (resume := self._resume()) else "Nothing was saved."
            detail = f"It was interrupted. {advice}"
            self._annotate(detail, outcome=AnnotateRequest.OUTCOME_INTERRUPTED)
        elif error:
            is_ours = isinstance(error, ArenaError | OSError)
            detail = str(error) if is_ours else "".join(traceback.format_exception(error))
            self._annotate(detail, outcome=AnnotateRequest.OUTCOME_FAILED)

    def _annotate(self, detail: str = "", **fields: Any) -> None:
        """The command does not depend on the page, so a server may be lost or too old for it."""
        if not self.may_be_open:
            return
        folder = as_utf8(str(self._folder.absolute()))
        request = AnnotateRequest(folder=folder, detail=as_utf8(detail), **self._subject, **fields)
        with contextlib.suppress(ArenaError), self._connection.errors():
            PageServiceStub(self._connection.channel).Annotate(request, timeout=_CALL_SECONDS)
