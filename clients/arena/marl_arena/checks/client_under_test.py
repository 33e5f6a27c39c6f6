"""The client under test: its process, its stream, and a TCP relay that can cut its connection."""

import contextlib
import queue
import secrets
import socket
import socketserver
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from marl.errors import ArenaError
from marl.v1 import play_pb2 as pb
from marl.wire.parts import Joiner, split
from marl_arena import console
from marl_arena.agents.lineup import AgentSpec
from marl_arena.agents.names import AgentName
from marl_arena.checks.findings import tail
from marl_arena.launch.process import AgentProcess, log_of
from marl_server.rpc.scripted import ScriptedServer, ScriptedStream

T = TypeVar("T")
_GRPC_LIMIT = 4 << 20
_START_SECONDS, _REMOTE_START_SECONDS = 60.0, 300.0
_EXIT_SECONDS = 1.0
_NAME = "agent"
_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02


class ProtocolViolation(ArenaError):
    """The client has broken a rule."""


class ClientUnderTest:
    """Starts the agent, and a scripted server that it reaches through a relay."""

    _stream: ScriptedStream
    _joiner: Joiner[pb.PlayRequest]

    def __init__(self, agent: AgentName, timeout: float) -> None:
        self.ticket, self.timeout, self.joined = secrets.token_hex(16), timeout, False
        self._process: AgentProcess | None = None
        self._leaving = False
        with ExitStack() as stack:
            self._logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="marl-")))
            self._server = stack.enter_context(closing(ScriptedServer()))
            self._relay = stack.enter_context(closing(Relay(self._server.port)))
            address = self._relay.address
            if agent.kind == "remote":
                console.say(f"start it with: MARL_SERVER={address} MARL_TICKET={self.ticket}")
            else:
                spec = AgentSpec((_NAME,), agent)
                self._process = AgentProcess(spec, address, self.ticket, self._logs, threads=1)
                stack.callback(self._process.kill)
            self.close = stack.pop_all().close

    def accept(self) -> None:
        """Wait for a new stream, and its Join."""
        start_up = _START_SECONDS if self._process else _REMOTE_START_SECONDS
        what = "a new stream" if self.joined else "a call to Play"
        seconds = self.timeout if self.joined else max(start_up, self.timeout)
        self._stream, self._joiner = self._wait(self._server.streams, what, seconds), Joiner()
        scheme, _, secret = self._stream.authorization.partition(" ")
        if (scheme.lower(), secret) != ("bearer", self.ticket):
            raise ProtocolViolation("its call lacks the metadata `authorization: Bearer TICKET`")
        if self._stream.has_deadline:
            raise ProtocolViolation("its call has a deadline, which a long match would pass")
        join = self.receive("join", seconds).join
        if join.match or join.seats:
            raise ProtocolViolation(
                "its Join names a match or seats, but a ticket takes an empty Join"
            )
        self.joined = True

    def send(self, *responses: pb.PlayResponse) -> None:
        for response in responses:
            for part in [response] if response.HasField("part") else split(response):
                self._stream.responses.put(part)

    def receive(self, kind: str, seconds: float | None = None) -> pb.PlayRequest:
        """The next message, which must be of this kind."""
        request = self._next(kind.title(), seconds or self.timeout)
        self._leaving = request is None or request.HasField("leave")
        if request is None:
            raise ProtocolViolation(f"it closed the stream where {kind.title()} was due")
        if (sent := request.WhichOneof("message")) == "leave":
            raise ProtocolViolation(f"it left: {request.leave.reason or 'it gave no reason'}")
        if sent != kind:
            raise ProtocolViolation(
                f"it sent {(sent or 'nothing').title()} where {kind.title()} was due"
            )
        return request

    def cut(self) -> None:
        """Break its TCP connection."""
        self._relay.cut()

    def hang_up(self) -> None:
        """End its stream with the status OK, after all that has been sent."""
        self._stream.responses.put(None)

    def expect_exit(self) -> None:
        """After the last End it must close its side, and exit with 0."""
        if request := self._next("the close of its side of the stream", self.timeout):
            raise ProtocolViolation(
                f"it sent {str(request.WhichOneof('message')).title()} after the last End"
            )
        self.hang_up()
        if self._process and not self._process.exited(self.timeout):
            raise ProtocolViolation(f"it was still running {self.timeout:g} s after the last End")
        if self._process and self._process.failure():
            raise ProtocolViolation("it exited with an error after a match that had finished")

    def log_tail(self) -> str:
        """The end of its log. One that is leaving may still be writing why."""
        if self._process and self._leaving:
            self.hang_up()
            self._process.exited(_EXIT_SECONDS)
        return tail(log_of(self._logs, _NAME))

    def _next(self, what: str, seconds: float) -> pb.PlayRequest | None:
        while request := self._wait(self._stream.requests, what, seconds):
            if (size := request.ByteSize()) > _GRPC_LIMIT:
                raise ProtocolViolation(
                    f"it sent {size:,} bytes in one message; gRPC refuses over 4 MiB"
                )
            if whole := self._joiner.add(request):
                return whole
        return None

    def _wait(self, source: queue.SimpleQueue[T], what: str, seconds: float) -> T:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            # What it sent before it exited may still be in the relay.
            gone = self._process is not None and self._process.exited()
            try:
                return source.get(timeout=_EXIT_SECONDS if gone else _POLL_SECONDS)
            except queue.Empty:
                if gone:
                    raise ProtocolViolation(f"it exited where {what} was due") from None
            if self._process:
                self._process.trim_log()
        raise ProtocolViolation(f"{what} was due, and did not come in {seconds:g} s")


class Relay(socketserver.ThreadingTCPServer):
    """A TCP relay from a free loopback port to `port`."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__((_HOST, 0), socketserver.BaseRequestHandler)
        self.address = f"{_HOST}:{self.server_address[1]}"
        self._port, self._clients = port, list[socket.socket]()
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()

    def cut(self) -> None:
        """Break the open connections. New ones are still accepted."""
        clients, self._clients = self._clients, []
        _shut(*clients)

    def close(self) -> None:
        self.shutdown()
        self.cut()
        self.server_close()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        self._clients.append(request)
        with contextlib.suppress(OSError), socket.create_connection((_HOST, self._port)) as server:
            back = threading.Thread(target=_pump, args=(server, request), daemon=True)
            back.start()
            _pump(request, server)
            back.join()


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
    _shut(source, sink)


def _shut(*ends: socket.socket) -> None:
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
