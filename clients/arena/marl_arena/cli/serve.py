"""`marl serve`."""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from marl_arena.cli import options


@options.server_flags("token_file", "insecure", "tls_cert", "tls_key", "web", "ray")
def serve(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to listen. Port 0 picks a free one.")
    ] = "127.0.0.1:50051",
    env: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SOURCE",
            help="Host an env of your own: MODULE:FACTORY, or a simulator as cmd:COMMAND or "
            "remote. May be repeated.",
        ),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Keep tables and tournaments here.")
    ] = None,
    **flags: Any,
) -> None:
    """Run a server until Ctrl-C or SIGTERM. MARL_LIMITS=NAME=VALUE,... changes its limits."""
    import marl_server
    from marl_arena.launch.server import read_token
    from marl_server.logs import JsonLines

    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("marl_server").setLevel(logging.INFO)
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    envs, token = options.pairs("--env", env), read_token(flags.pop("token_file"))
    with marl_server.serve(listen, envs=envs, data=data, token=token, **flags) as server:
        print(f"listening on {server.address}", flush=True)
        for name, ticket in server.tickets.items():
            print(f"simulators of {name} connect with the ticket {ticket}", flush=True)
        terminated.wait()
