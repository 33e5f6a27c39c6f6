"""A loopback TCP relay whose connections can be cut, as a network cuts them."""

import contextlib
import socket
import socketserver
import threading

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02


class Relay(socketserver.ThreadingTCPServer):
    """Forwards its own free port to another."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__((_HOST, 0), socketserver.BaseRequestHandler)
        self.address = f"{_HOST}:{self.server_address[1]}"
        self._port, self._clients = port, list[socket.socket]()
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()

    def cut(self) -> None:
        """Break the connections that there are. New ones are still taken."""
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
