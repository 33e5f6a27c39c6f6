"""`launcher.py SOCKET PROGRAM ARGUMENT...` has `forks.py` run a program in this process's place.

The fork gets its descriptors, folder, variables and signals, and ends when it does.
"""

import marshal
import os
import signal
import socket
import sys


def main():
    _, address, *command = sys.argv
    listed = list(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208  (pathlib is slow to import)
    descriptors = [number for number in listed if os.access(f"/proc/self/fd/{number}", os.F_OK)]
    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answers:
        line.connect(address)
        socket.send_fds(line, [b"."], descriptors)
        line.sendall(marshal.dumps((command, descriptors, os.getcwd(), dict(os.environ))))  # noqa: PTH109
        pid = int(answers.readline())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        sys.exit(int(answers.readline() or 1))


if __name__ == "__main__":
    main()
