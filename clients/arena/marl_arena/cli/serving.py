"""`marl serve`."""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Option

from marl_arena.cli import options


def serve(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to listen. Port 0 picks a free one.")
    ] = "127.0.0.1:50051",
    env: Annotated[
        list[str] | None,
        Option(metavar="NAME=MODULE:FACTORY", help="Host an env of your own. May be repeated."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Keep tables and tournaments here.")
    ] = None,
    token_file: options.TokenFile = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without a token.")
    ] = False,
) -> None:
    """Run a server until Ctrl-C."""
    import marl_server
    from marl_arena.hosting import read_token

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    envs, token = options.pairs("--env", env), read_token(token_file)
    with marl_server.serve(listen, envs=envs, data=data, token=token, insecure=insecure) as server:
        print(f"listening on {server.address}", flush=True)
        terminated.wait()
