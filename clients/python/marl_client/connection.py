"""The gRPC channel to a server: its options, credentials, retries and errors."""

import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import grpc

from marl.errors import ArenaError, InputError
from marl.system import addresses, certificates, memory
from marl.wire.errors import ERRORS

Q = TypeVar("Q")
T = TypeVar("T")

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # One episode's record has no bound.
    ("grpc.use_local_subchannel_pool", 1),  # Or an earlier failure to connect is remembered.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings notice a frozen server. It allows one every five seconds.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CONNECT_SECONDS, _REFUSED_SECONDS, _HANDSHAKE_SECONDS = 30.0, 0.5, 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# gRPC's words for a stream that a proxy has cut. Its status is then that of a fault in the server.
_CUT = ("RST_STREAM", "Stream removed", "No status received")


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
    """The deadline of a quick call, in seconds."""
    patience = 30.0
    """How long `retry` goes on trying to reach a server that was lost."""
    local: tuple[str, socket.socket] | None = None
    """A private server's socket, with its key, for the messages of the next `Play` stream."""

    def __init__(self, address: str, token: str | None, tls_ca: Path | None = None) -> None:
        """With `tls_ca` it uses TLS, and trusts the certificates in that file."""
        memory.keep_freed_memory()
        self.address, self.token, self.tls_ca = address, token, tls_ca
        self._lost_at: float | None = None
        is_local = address.startswith("unix:/") or addresses.is_loopback(address)
        options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local)))
        if tls_ca:
            trusted = grpc.ssl_channel_credentials(_read_certificates(tls_ca))
            self.channel = grpc.secure_channel(address, trusted, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        # Only that it answers matters, so the health service's own package is not needed.
        check = self.channel.unary_unary("/grpc.health.v1.Health/Check", bytes, bytes)
        try:
            self.retry(lambda: check(b"", timeout=_CONNECT_SECONDS), _REFUSED_SECONDS)
        except ArenaError as error:
            self.channel.close()
            raise NoServerError(self._why_unreachable(str(error))) from None
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Credential(token))

    def ask(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Q, T]",
        request: Q,
        patience: float | None = None,
    ) -> T:
        """Make a quick unary call with a deadline, retrying as `retry` does."""
        return self.retry(lambda: method(request, timeout=self.timeout), patience)

    def retry(self, call: Callable[[], T], patience: float | None = None) -> T:
        """Make an idempotent call, with exponential backoff while the connection is broken.

        Calls share their patience: once one has given up, the next fails at its first try.
        """
        pause = _FIRST_PAUSE
        while True:
            try:
                with self.errors():
                    result = call()
            except ConnectionLostError:
                self._lost_at = lost_at = self._lost_at or time.monotonic()
                if time.monotonic() - lost_at >= (patience or self.patience):
                    raise
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            except ArenaError:
                self._lost_at = None
                raise
            else:
                self._lost_at = None
                return result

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
        is_cut = any(words in detail for words in _CUT)
        if is_cut or status in ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"):
            return ConnectionLostError(f"lost the server at {self.address}: {detail}")
        return ArenaError(f"the server at {self.address} failed: {detail}")

    def _why_unreachable(self, detail: str) -> str:
        server, detail = f"the server at {self.address}", detail.lower()
        if self.tls_ca and (key := _unusable_key_at(self.address)):  # As a proxy may have.
            return (
                f"the certificate of {server} has {key}, which gRPC cannot use. "
                f"Its operator must make one with {certificates.USABLE}."
            )
        if self.tls_ca and ("wrong_version" in detail or "handshake read" in detail):
            return f"{server} does not answer in TLS. If it has none, drop --tls-ca or MARL_TLS_CA."
        if self.tls_ca:  # gRPC tells only of the last address that it tried.
            return (
                f"no server answers at {self.address} with a certificate that {self.tls_ca} "
                "vouches for, under that host name"
            )
        if "closed" in detail or "reset" in detail:
            return f"{server} hangs up. If it uses TLS, give --tls-ca or MARL_TLS_CA."
        return f"no server answers at {self.address}. Start one with `marl serve`, or name another."


def _unusable_key_at(address: str) -> str | None:
    host, port = addresses.split(address)
    try:
        pem = ssl.get_server_certificate((host.strip("[]"), port), timeout=_HANDSHAKE_SECONDS)
    except (OSError, UnicodeError):
        return None
    return certificates.unusable_key(pem.encode())


def _read_certificates(path: Path) -> bytes:
    try:
        ssl.create_default_context(cafile=path)  # gRPC would say only that it cannot connect.
        return path.read_bytes()
    except ssl.SSLError:
        raise InputError(f"{path} holds no certificate in PEM form") from None
    except OSError as error:
        raise InputError(f"cannot read the certificate {path}: {error.strerror}") from None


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
