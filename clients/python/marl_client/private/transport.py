"""The two ways to reach a private env: a stream, or a helper process that holds the stream.

gRPC cannot be used after a fork, and SuperSuit and Gymnasium fork to vectorise. So a forked process
starts `relay` in a new interpreter, and talks to it over a socket pair that has no address.
"""

import multiprocessing
import os
import queue
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from marl.errors import ArenaError
from marl.system.processes import environment, python_command, python_environment
from marl.v1.env_pb2 import OpenEnvRequest, OpenEnvResponse
from marl.v1.env_pb2_grpc import EnvServiceStub
from marl.wire.parts import Joiner, split
from marl_client.connection import Connection, ConnectionLostError

_FIRST_PROCESS = os.getpid()
_CLOSE_SECONDS = 2.0


@dataclass(frozen=True)
class Address:
    """What any process needs in order to connect to the server."""

    server: str
    token: str | None = field(repr=False)
    tls_ca: Path | None


class Transport(Protocol):
    def exchange(self, request: OpenEnvRequest) -> OpenEnvResponse: ...

    def close(self, wait: bool) -> None:
        """With `wait`, give the server a moment to take the env's worker back."""


def open_transport(address: Address, connection: Connection | None) -> Transport:
    """On `connection` if there is one that this process can use, and otherwise on a new one."""
    return (
        _GrpcTransport(address, connection)
        if os.getpid() == _FIRST_PROCESS
        else _RelayTransport(address)
    )


class _GrpcTransport:
    def __init__(self, address: Address, connection: Connection | None) -> None:
        self._owns_connection = connection is None
        self._connection = connection or Connection(address.server, address.token, address.tls_ca)
        self._requests: queue.SimpleQueue[OpenEnvRequest | None] = queue.SimpleQueue()
        self._joiner = Joiner[OpenEnvResponse]()
        try:
            stub = EnvServiceStub(self._connection.channel)
            self._call = stub.OpenEnv(iter(self._requests.get, None))
        except ValueError:  # What gRPC raises for a closed channel.
            raise ConnectionLostError("the client of this env has been closed") from None

    def exchange(self, request: OpenEnvRequest) -> OpenEnvResponse:
        for part in split(request):
            self._requests.put(part)
        with self._connection.errors():
            for response in self._call:
                if (whole := self._joiner.add(response)) is not None:
                    return whole
        raise ConnectionLostError(f"the server at {self._connection.address} closed the env")

    def close(self, wait: bool) -> None:
        self._requests.put(None)
        closed = threading.Event()
        if wait and self._call.add_callback(closed.set):
            closed.wait(_CLOSE_SECONDS)
        self._call.cancel()
        if wait and self._owns_connection:  # Otherwise the channel closes as it is collected.
            self._connection.channel.close()


class _RelayTransport:
    def __init__(self, address: Address) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_command("marl_client.private.relay", str(theirs.fileno())),
                env=environment(python_environment(threads=1)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        self._pipe.send(address)

    def exchange(self, request: OpenEnvRequest) -> OpenEnvResponse:
        try:
            self._pipe.send(request)
            answer: OpenEnvResponse | ArenaError = self._pipe.recv()
        except (EOFError, OSError):
            raise ConnectionLostError("the process that relays this env's calls died") from None
        if isinstance(answer, ArenaError):
            raise answer
        return answer

    def close(self, wait: bool) -> None:
        self._process.kill()
        with self._process:  # Closes its pipe and waits for it.
            self._pipe.close()
