"""The program that holds a private env's stream for a forked process, which cannot use gRPC."""

import contextlib
import sys
from multiprocessing.connection import Connection

from marl.children import die_with_parent
from marl.errors import ArenaError
from marl_client.private.lines import open_line


def main() -> None:
    die_with_parent()
    with Connection(int(sys.argv[1])) as parent, contextlib.suppress(EOFError, OSError):
        address, line = parent.recv(), None
        while True:
            request = parent.recv()
            try:
                line = line or open_line(address, None)
                parent.send(line.exchange(request))
            except ArenaError as error:
                parent.send(error)


if __name__ == "__main__":
    main()
