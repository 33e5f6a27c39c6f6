"""The server that a command uses: the one that it is given, or a private one."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import marl_server
from marl import addresses, references
from marl.errors import InputError
from marl_client.client import open_connection
from marl_client.connection import Connection

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def read_token(file: str | os.PathLike[str] | None) -> str | None:
    """The token in a file or, given none, in MARL_TOKEN."""
    if file is None:
        return os.environ.get("MARL_TOKEN") or None
    try:
        token = Path(file).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(f"cannot read the token file {file}: {error.strerror}") from None
    if not token:
        raise InputError(f"the token file {file} is empty")
    return token


def own_env(env: str, server: str | None) -> dict[str, str]:
    """What a private server must add to its catalogue, if `env` is MODULE:FACTORY."""
    if given(server):
        return {}
    if env.endswith(".py"):
        raise InputError(f"say what in the file builds the env, as in {env}:make_env")
    return {env: references.absolute(env)} if ":" in env else {}


@contextmanager
def hosted(
    server: str | None,
    token_file: str | os.PathLike[str] | None,
    envs: Mapping[str, str],
    listen: str | None = None,
    insecure: bool = False,
    data: Path | None = None,
) -> Iterator[Connection]:
    """The operator's connection. Without `server` or MARL_SERVER, to a private one with `envs`."""
    with ExitStack() as stack:
        if address := given(server):
            if listen or insecure:
                flag = "--listen" if listen else "--insecure"
                raise InputError(f"{flag} is for a private server, but {address} is to be used")
            connection = open_connection(address, read_token(token_file))
        else:
            own = None if insecure else secrets.token_hex(16)
            token = read_token(token_file) if token_file else own
            private = stack.enter_context(
                marl_server.serve(
                    listen or "127.0.0.1:0", envs=envs, data=data, token=token, insecure=insecure
                )
            )
            host, port = addresses.split(private.address)
            connection = open_connection(f"{_LOOPBACK_OF.get(host, host)}:{port}", token)
        stack.callback(connection.channel.close)
        yield connection


def public_address(address: str, listen: str | None) -> str:
    """How other machines reach the server that we reach at `address`."""
    if listen and addresses.split(listen)[0] in _LOOPBACK_OF:
        return f"{socket.gethostname()}:{addresses.split(address)[1]}"
    return address


def given(server: str | None) -> str | None:
    """The server to use, if it is not to be a private one."""
    return server or os.environ.get("MARL_SERVER")
