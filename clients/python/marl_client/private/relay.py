"""A helper process that holds a private env's stream for a fork, which cannot use gRPC."""

import contextlib
import sys
from multiprocessing.connection import Connection

from marl.errors import ArenaError
from marl.system.processes import die_with_parent
from marl_client.private.transport import open_transport


def main() -> None:
    die_with_parent()
    with Connection(int(sys.argv[1])) as parent, contextlib.suppress(EOFError, OSError):
        address, transport = parent.recv(), None
        while True:
            request = parent.recv()
            try:
                transport = transport or open_transport(address, None)
                parent.send(transport.exchange(request))
            except ArenaError as error:
                parent.send(error)


if __name__ == "__main__":
    main()
