"""A `Play` stream, as whole messages in and out."""

import queue
import threading

import grpc

from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.parts import Joiner, split
from marl_client.connection import Connection, ConnectionLostError, bearer

_CLOSE_SECONDS = 2.0


class PlayStream:
    def __init__(self, connection: Connection, ticket: str | None) -> None:
        self._connection = connection
        self._requests: queue.SimpleQueue[pb.PlayRequest | None] = queue.SimpleQueue()
        self._joiner = Joiner[pb.PlayResponse]()
        self._call = MatchServiceStub(connection.channel).Play(
            iter(self._requests.get, None), metadata=bearer(ticket) if ticket else None
        )

    def send(self, request: pb.PlayRequest) -> None:
        for part in split(request):
            self._requests.put(part)

    def receive(self) -> pb.PlayResponse:
        try:
            for response in self._call:
                if whole := self._joiner.add(response):
                    return whole
        except grpc.RpcError as error:
            raise self._connection.translate(error) from None
        raise ConnectionLostError(f"the server at {self._connection.address} closed the stream")

    def close(self) -> None:
        """Wait a moment for the server to close its side, since only then has it read ours."""
        self._requests.put(None)
        # Not by reading on: after Ctrl-C a read is still pending, and gRPC allows only one.
        closed = threading.Event()
        if self._call.add_callback(closed.set):
            closed.wait(_CLOSE_SECONDS)
        self._call.cancel()
