"""Access control for HTTP: the server's own authentication, and checks of host and origin."""

import hmac
import ipaddress
import secrets
import socket

from aiohttp import web
from aiohttp.typedefs import Handler

from marl.errors import (
    AccessError,
    ArenaError,
    ForbiddenError,
    InputError,
    LimitError,
    NotFoundError,
)
from marl.system import addresses
from marl_server.sessions.session import Participant
from marl_server.state import ServerState, TicketHolder

_STATUSES = (
    (ForbiddenError, 403),
    (AccessError, 401),
    (NotFoundError, 404),
    (LimitError, 429),
    (InputError, 400),
    (ArenaError, 500),
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Access:
    def __init__(self, address: str, state: ServerState) -> None:
        self.key = secrets.token_hex(16)
        """A read-only key for the page, which is accepted in place of the operator's token."""
        self._state, self._local = state, addresses.is_loopback(address)
        self._names = {"localhost", addresses.split(address)[0].lower()}
        if not self._local:
            self._names.add(socket.gethostname().lower())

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

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses other sites' pages, and turns our errors into statuses."""
        try:
            self._check_host(request)
            _check_origin(request)
            return await handler(request)
        except ArenaError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            text = f"{error}\n".encode(errors="replace").decode()
            return web.Response(status=status, text=text, headers=headers)

    def _check_host(self, request: web.Request) -> None:
        """Guards against DNS rebinding, by which another site could become our origin."""
        host = request.headers.get("Host", "").lower()
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        try:
            known = ipaddress.ip_address(name.strip("[]")).is_loopback or not self._local
        except ValueError:
            known = name in self._names
        if not known:
            raise ForbiddenError("this server does not go by that name. Use the one in --web.")


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _check_origin(request: web.Request) -> None:
    own = f"{request.scheme}://{request.host}"
    asker = request.headers.get("Sec-Fetch-Site", "none")
    by_link = request.path == "/"  # The page itself holds no data.
    if request.headers.get("Origin", own) != own or not (
        by_link or asker in ("none", "same-origin")
    ):
        raise ForbiddenError("a page of another origin may not use this server")
