"""The interceptor of every call: authentication, stream limits, and errors as status codes."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from marl.errors import ArenaError, ForbiddenError, InputError
from marl.wire.errors import encode_error
from marl_server import logs
from marl_server.matches.registry import MatchParticipant
from marl_server.state import ServerState, TicketHolder
from marl_server.workers.simulator_pool import SimulatorTicket

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

log = logging.getLogger(__name__)
_OPEN_TO_ENTRANTS = {"Play"}
_OPEN_TO_PLAYERS = {"Play", "GetTable", "Remember", "Sample", "UpdatePriorities"}
_FORBIDDEN = (
    "a ticket opens only its own seats and its team's table; this needs the operator's token"
)


@dataclass(frozen=True)
class _Call:
    method: str
    handler: Handler

    @property
    def kind(self) -> str:
        ends = self.handler.request_streaming, self.handler.response_streaming
        return "_".join("stream" if streams else "unary" for streams in ends)

    def decode(self, data: bytes) -> Any:
        assert self.handler.request_deserializer
        try:
            return self.handler.request_deserializer(data)
        except DecodeError as error:
            raise InputError(
                f"the bytes sent to {self.method} are not its request: {error}"
            ) from None

    def begin(self, request: Any, context: Context) -> Any:
        decoded = request if self.handler.request_streaming else self.decode(request)
        return getattr(self.handler, self.kind)(decoded, context)


class AccessInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, state: ServerState) -> None:
        self._state, self._limits = state, state.limits
        self._ticket_streams = Counter[str]()

    def identify(self, context: Context) -> TicketHolder | None:
        """The caller, or None for the operator. Raises for a simulator."""
        return self._state.authenticate(metadata(context, "authorization"))

    def simulator_ticket(self, context: Context) -> SimulatorTicket | None:
        scheme, _, secret = metadata(context, "authorization").partition(" ")
        return self._state.pool.simulators.holder(secret) if scheme.lower() == "bearer" else None

    def admit_to_table(self, context: Context, name: str) -> None:
        if caller := self.identify(context):
            participant, _ = caller
            if not (isinstance(participant, MatchParticipant) and participant.table() == name):
                raise ForbiddenError(_FORBIDDEN)
        match, in_match, _ = name.partition("/")
        if in_match:
            self._state.matches.touch(match)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        handler, path = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not path.startswith("/marl."):
            return handler
        call = _Call(path.rpartition("/")[2], handler)

        async def guarded(request: Any, context: Context) -> Any:
            try:
                with self._admitted(call, context):
                    response = await _answer(call, request, context)
            except Exception as error:
                await self._abort(call, context, error)
            self._state.calls[call.method, "OK"] += 1
            return response

        # A lone request is decoded only once it is admitted, and where its faults get a status.
        decode = call.decode if handler.request_streaming else None
        build = getattr(grpc, f"{call.kind}_rpc_method_handler")
        guarding: Handler = build(guarded, decode, _encode)
        return guarding

    @contextmanager
    def _admitted(self, call: _Call, context: Context) -> Iterator[None]:
        if call.method == "Simulate" and (simulator := self.simulator_ticket(context)):
            ticket = simulator.secret
        else:
            holder, ticket = self.identify(context) or (None, "")
            allowed = (
                _OPEN_TO_PLAYERS if isinstance(holder, MatchParticipant) else _OPEN_TO_ENTRANTS
            )
            if ticket and call.method not in allowed:
                raise ForbiddenError(_FORBIDDEN)
        if call.kind == "unary_unary":
            yield
            return
        self._limits.require("streams", self._state.streams + 1, "one more open stream is")
        if ticket:
            own = self._ticket_streams[ticket] + 1
            self._limits.require("ticket_streams", own, "one more stream with this ticket is")
        self._state.streams += 1
        self._ticket_streams[ticket] += 1
        try:
            yield
        finally:
            self._state.streams -= 1
            self._ticket_streams[ticket] -= 1
            if not self._ticket_streams[ticket]:
                del self._ticket_streams[ticket]

    async def _abort(self, call: _Call, context: Context, error: Exception) -> NoReturn:
        if isinstance(error, ArenaError):
            status, detail = encode_error(error)
            logs.event("call refused", method=call.method, status=status, peer=context.peer())
        else:
            status, detail = "INTERNAL", f"{type(error).__name__}; the log has more"
            log.error("call failed", exc_info=error)
        self._state.calls[call.method, status] += 1
        await context.abort(grpc.StatusCode[status], detail)


def metadata(context: Context, name: str) -> str:
    given = context.invocation_metadata() or ()
    return str(next((value for key, value in given if key == name), ""))


def _encode(response: Any) -> bytes:
    """A handler may give a response that is serialised already."""
    return response if isinstance(response, bytes) else bytes(response.SerializeToString())


async def _answer(call: _Call, request: Any, context: Context) -> Any:
    if call.kind != "unary_unary":
        await context.send_initial_metadata(())  # Some clients wait for headers before they send.
    if not call.handler.response_streaming:
        return await call.begin(request, context)
    async with aclosing(call.begin(request, context)) as responses:
        async for response in responses:
            try:
                await context.write(response)
            except grpc.aio.InternalError:
                break  # The client has gone.
    return None
