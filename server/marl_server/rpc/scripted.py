"""A bare `Play` server for `marl check`, whose caller reads and writes each stream itself."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from marl.v1.play_pb2 import PlayRequest, PlayResponse

_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),  # So that the holder can say what was too large.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_THREADS = 8
_FOREVER_SECONDS = 1e9


class ScriptedStream:
    """In both queues, None closes that side of the stream."""

    def __init__(self, requests: Iterator[PlayRequest], context: grpc.ServicerContext) -> None:
        self.authorization = str(dict(context.invocation_metadata()).get("authorization", ""))
        self.has_deadline = context.time_remaining() < _FOREVER_SECONDS
        self.requests: queue.SimpleQueue[PlayRequest | None] = queue.SimpleQueue()
        self.responses: queue.SimpleQueue[PlayResponse | None] = queue.SimpleQueue()
        if not context.add_callback(lambda: self.responses.put(None)):
            self.responses.put(None)
        threading.Thread(target=self._read, args=(requests,), daemon=True).start()

    def _read(self, requests: Iterator[PlayRequest]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                self.requests.put(request)
        self.requests.put(None)


class ScriptedServer:
    """Listens on a free loopback port, and puts each stream that is opened into `streams`."""

    def __init__(self) -> None:
        self.streams: queue.SimpleQueue[ScriptedStream] = queue.SimpleQueue()
        self._server = server = grpc.server(ThreadPoolExecutor(_THREADS), options=_OPTIONS)
        play = grpc.stream_stream_rpc_method_handler(
            self._play, PlayRequest.FromString, PlayResponse.SerializeToString
        )
        service = grpc.method_handlers_generic_handler("marl.v1.MatchService", {"Play": play})
        server.add_generic_rpc_handlers([service])
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        self.port = server.add_insecure_port("127.0.0.1:0")
        server.start()

    def close(self) -> None:
        self._server.stop(None).wait()

    def _play(
        self, requests: Iterator[PlayRequest], context: grpc.ServicerContext
    ) -> Iterator[PlayResponse]:
        context.send_initial_metadata(())  # Some clients write nothing before it.
        self.streams.put(stream := ScriptedStream(requests, context))
        return iter(stream.responses.get, None)
