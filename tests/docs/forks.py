"""A process that has imported everything, and forks for each program that a launcher asks for.

The manual and some other tests start many commands, workers and agents, and a new interpreter
spends seconds on its imports. This process never starts gRPC's or torch's threads, so it is safe
to fork.
"""

import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import pkgutil
import signal
import socket
import socketserver
import sys
import threading
import traceback
from pathlib import Path

from marl.system import processes
from marl_arena.launch import process
from marl_arena.launch.sandbox import Sandbox
from marl_client.private import transport
from marl_server.workers import local
from tests.docs import programs

_PACKAGES = ("marl", "marl_arena", "marl_client", "marl_server")
_IMPORTED_LATE = (
    "matplotlib.axes",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "matplotlib.ticker",
    "pygame",
    "scipy.special",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
)
_SPARE_DESCRIPTORS = 256


def launcher(address, *command):
    return [sys.executable, "-IS", str(Path(__file__).with_name("launcher.py")), address, *command]


def fork_agents_and_workers(address, patch=setattr):
    """But for an agent in a sandbox, which cannot reach the socket."""
    prefix, anew, start = launcher(address, "python", "-m"), process.python_command, Sandbox.start

    def start_anew(sandbox, agent, command, *rest):
        is_forked = command[: len(prefix)] == prefix
        return start(sandbox, agent, anew(*command[len(prefix) :]) if is_forked else command, *rest)

    patch(Sandbox, "start", start_anew)
    for module in (process, local):
        patch(module, "python_command", lambda *command: [*prefix, *command])


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 1_000

    def finish_request(self, request, client_address):
        """In the fork."""
        self.socket.close()
        os.setsid()
        line = socket.socket(fileno=_moved_aside(request.detach()))
        with contextlib.suppress(ConnectionError, EOFError):  # The launcher has been killed.
            name, *arguments = _take_place(line)
            threading.Thread(target=_end_with_launcher, args=[line], daemon=True).start()
            line.sendall(b"%d\n" % os.getpid())
            line.sendall(b"%d\n" % _status(programs.PROGRAMS[name], arguments))
        os._exit(0)


def _take_place(line):
    """Become like the launcher, and return its command."""
    received = list(map(_moved_aside, socket.recv_fds(line, 1, 64)[1]))
    command, numbers, folder, variables = marshal.load(line.makefile("rb"))
    for descriptor, number in zip(received, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    transport._FIRST_PROCESS = os.getpid()  # Unlike a user's fork, this one may use gRPC.
    return command


def _moved_aside(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SPARE_DESCRIPTORS)
    os.close(descriptor)
    return moved


def _end_with_launcher(line):
    try:
        line.recv(1)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _status(program, arguments):
    try:
        return program(*arguments) or 0
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    return 1


def main(address):
    processes.die_with_parent()
    for package in map(importlib.import_module, _PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    programs.shrink()
    fork_agents_and_workers(address)
    processes.python_command = lambda *command: launcher(address, "python", "-m", *command)
    gc.freeze()
    with _Server(address, None) as server:
        print("ready")
        server.serve_forever()


if __name__ == "__main__":
    main(sys.argv[1])
