"""What every call to our services passes through: the access check, and errors to status codes."""

import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn, TypeAlias

import grpc

from marl.errors import AccessError, ArenaError, ForbiddenError
from marl.wire.errors import encode_error
from marl_server.matches.registry import Matches
from marl_server.matches.seating import Seating
from marl_server.matches.session import Place
from marl_server.tournaments.registry import Tournaments

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

log = logging.getLogger(__name__)
_OPEN_TO_TICKETS = {"/marl.v1.MatchService/Play"}


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, token: str | None, matches: Matches, tournaments: Tournaments) -> None:
        self._token, self._matches, self._tournaments = token, matches, tournaments

    def identify(self, context: Context) -> tuple[Place, str] | None:
        """What the caller's ticket opens, with the ticket; or None for the operator."""
        header = next(
            (v for k, v in context.invocation_metadata() or () if k == "authorization"), ""
        )
        scheme, _, secret = str(header).partition(" ")
        if not header and self._token is None:
            return None
        if scheme.lower() != "bearer":
            raise AccessError("this server needs its token, or a ticket, as a Bearer authorization")
        if self._token and hmac.compare_digest(secret.encode(), self._token.encode()):
            return None
        place = self._tournaments.holder(secret) or Seating(
            self._matches, self._matches.holder(secret)
        )
        return place, secret

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/marl."):
            return handler
        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)
        guarded: Handler = getattr(grpc, f"{kind}_rpc_method_handler")(
            self._guard_stream(behaviour, method)
            if handler.response_streaming
            else self._guard(behaviour, method, handler.request_streaming),
            handler.request_deserializer,
            handler.response_serializer,
        )
        return guarded

    def _guard(
        self, behaviour: Callable[..., Awaitable[Any]], method: str, reads_stream: bool
    ) -> Callable[..., Any]:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                self._admit(context, method)
                if reads_stream:
                    await context.send_initial_metadata(())
                return await behaviour(request, context)
            except Exception as error:
                await _abort(context, error)

        return guarded

    def _guard_stream(
        self, behaviour: Callable[..., AsyncIterator[Any]], method: str
    ) -> Callable[..., Any]:
        async def guarded(request: Any, context: Context) -> None:
            responses: Any = behaviour(request, context)
            try:
                self._admit(context, method)
                await context.send_initial_metadata(())  # Some clients write nothing before it.
                async for response in responses:
                    try:
                        await context.write(response)
                    except grpc.aio.InternalError:
                        return  # The client has gone.
            except Exception as error:
                await _abort(context, error)
            finally:
                await responses.aclose()

        return guarded

    def _admit(self, context: Context, method: str) -> None:
        if self.identify(context) and method not in _OPEN_TO_TICKETS:
            raise ForbiddenError("a ticket only plays its seats; this needs the operator's token")


async def _abort(context: Context, error: Exception) -> NoReturn:
    if isinstance(error, ArenaError):
        status, detail = encode_error(error)
        await context.abort(grpc.StatusCode[status], detail)
    log.error("a call failed", exc_info=error)
    await context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}; the log has more")
