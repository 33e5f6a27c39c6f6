"""Who may do what on the live page: the operator, or the holder of a ticket."""

import hmac
import secrets

from aiohttp import web

from marl.errors import AccessError, ForbiddenError
from marl_server.sessions.session import Participant
from marl_server.state import ServerState, TicketHolder


class Access:
    def __init__(self, state: ServerState) -> None:
        self.key = secrets.token_hex(16)
        """A read-only key for the page, which is accepted in place of the operator's token."""
        self._state = state

    def holder(self, request: web.Request) -> TicketHolder | None:
        """The holder of the request's ticket, or None for the operator."""
        authorization = request.headers.get("Authorization", "")
        if not authorization.isascii():
            raise AccessError("a token or a ticket is one line of ASCII")
        if hmac.compare_digest(authorization, f"Bearer {self.key}"):
            return None
        return self._state.authenticate(authorization)

    def require_operator(self, request: web.Request) -> None:
        if self.holder(request):
            raise ForbiddenError("a ticket opens only its own seats; this needs the token")

    def participant(self, request: web.Request) -> Participant:
        if not (holder := self.holder(request)):
            raise ForbiddenError("a seat is taken with its ticket")
        return holder.participant
