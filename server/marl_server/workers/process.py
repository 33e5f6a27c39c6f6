"""The program of a local worker: it runs the server's calls on one `Host`, one at a time."""

import os
import pickle
import signal
import socket
import sys
import traceback

from marl import heap
from marl.errors import ArenaError
from marl.references import users_traceback
from marl_server.workers.frames import HEADER, OUT_OF_MEMORY, frame
from marl_server.workers.host import Host


def main() -> None:
    server, memory = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # It is how we are asked where we are.
    heap.keep_freed_memory()
    heap.cap(memory)
    host, calls = Host(), server.makefile("rb")
    server.sendall(frame("started"))
    while header := calls.read(HEADER.size):
        try:
            method, arguments = pickle.loads(calls.read(*HEADER.unpack(header)))
            reply = frame(getattr(host, method)(*arguments))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)  # There may be too little left to say so.
        except KeyboardInterrupt as interrupt:
            reply = frame(ArenaError(users_traceback(interrupt).rpartition("\n")[0]))
        except ArenaError as error:
            reply = frame(error)
        except Exception:
            reply = frame(ArenaError(f"an env worker failed:\n{traceback.format_exc()}"))
        server.sendall(reply)


if __name__ == "__main__":
    main()
