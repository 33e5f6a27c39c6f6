"""The channel to a server: its options, its credential, and status codes back to errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from marl import addresses, heap
from marl.errors import ArenaError, InputError
from marl.wire.errors import ERRORS

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # One episode's record has no bound.
    ("grpc.use_local_subchannel_pool", 1),  # Or an earlier failure to connect is remembered.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings notice a frozen server. It allows one every five seconds.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.ping_timeout_ms", 40_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CONNECT_SECONDS = 10.0


class ConnectionLostError(ArenaError):
    """The server stopped answering."""


class NoServerError(ConnectionLostError, InputError):
    """Nothing answered in the first place."""


def bearer(secret: str) -> tuple[tuple[str, str], ...]:
    if not (secret.isascii() and secret.isprintable()):
        raise InputError("a token or a ticket must be one line of ASCII")
    return (("authorization", f"Bearer {secret}"),)


class Connection:
    timeout = 60.0
    """The deadline of a call that should take no time."""

    def __init__(self, address: str, token: str | None) -> None:
        heap.keep_freed_memory()
        self.address, self.token = address, token
        through_proxy = ("grpc.enable_http_proxy", int(not addresses.is_loopback(address)))
        self.channel = grpc.insecure_channel(address, (*_OPTIONS, through_proxy))
        try:
            check = health_pb2_grpc.HealthStub(self.channel).Check
            check(health_pb2.HealthCheckRequest(), timeout=_CONNECT_SECONDS)
        except grpc.RpcError:
            self.channel.close()
            raise NoServerError(
                f"no server answers at {address}. Start one with `marl serve`, or name another."
            ) from None
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Credential(token))

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def translate(self, error: grpc.RpcError) -> ArenaError:
        status, detail = error.code().name, error.details() or ""
        if status in ERRORS:
            return ERRORS[status](detail)
        if status in ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"):
            return ConnectionLostError(f"lost the server at {self.address}: {detail}")
        return ArenaError(f"the server at {self.address} failed: {detail}")


class _Credential(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Sends the token with every call that has no ticket. gRPC's own way needs TLS."""

    def __init__(self, token: str) -> None:
        self._metadata = bearer(token)

    def _intercept(self, continuation: Callable[..., Any], details: Any, request: Any) -> Any:
        return continuation(details._replace(metadata=details.metadata or self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _intercept  # type: ignore[assignment]
