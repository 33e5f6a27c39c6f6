"""The server that a command uses: the one that it is given, or a private one."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import marl_server
from marl import references
from marl.errors import InputError
from marl_client.client import open_connection
from marl_client.connection import Connection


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
    if _given(server):
        return {}
    if env.endswith(".py"):
        raise InputError(f"say what in the file builds the env, as in {env}:make_env")
    return {env: references.absolute(env)} if ":" in env else {}


@contextmanager
def hosted(
    server: str | None, token_file: str | os.PathLike[str] | None, envs: Mapping[str, str]
) -> Iterator[Connection]:
    """The operator's connection. Without `server` or MARL_SERVER, to a private one with `envs`."""
    with ExitStack() as stack:
        if address := _given(server):
            connection = open_connection(address, read_token(token_file))
        else:
            token = secrets.token_hex(16)
            private = stack.enter_context(marl_server.serve(envs=envs, token=token))
            connection = open_connection(private.address, token)
        stack.callback(connection.channel.close)
        yield connection


def _given(server: str | None) -> str | None:
    return server or os.environ.get("MARL_SERVER")
