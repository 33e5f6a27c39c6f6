"""The server that a command uses: a shared one that it is given, or a private one that it runs."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from marl.errors import InputError
from marl.system import addresses
from marl_arena import console
from marl_client.connection import Connection
from marl_server.envs.interface import is_simulator
from marl_server.limits import Limits
from marl_server.options import File, Options, as_path, env_source
from marl_server.server import Server
from marl_server.sessions.sockets import LocalSockets

_CLIENT_OPTIONS = ("server", "token_file", "tls_ca")


class ServerOptions(BaseModel):
    """The flags that name a shared server, or say how to run a private one.

    The types are those of a TOML file, which is validated. Python's keywords may also be paths.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    server: str | None = None
    token_file: str | None = None
    tls_ca: str | None = None
    listen: str | None = None
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    web: str | None = None
    ray: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Pick the options out of a function's keywords. None means that one was not given."""
        given = {k: v for k, v in keywords.items() if k in cls.model_fields and v is not None}
        return cls.model_construct(**given)

    @property
    def shared_address(self) -> str | None:
        """The address of the server to use, unless it is to be a private one."""
        return self.server or os.environ.get("MARL_SERVER")

    def factories(self, env: str) -> dict[str, str]:
        """What a private server must add to its catalogue, if `env` is MODULE:FACTORY or cmd:."""
        if self.shared_address:
            return {}
        if env.endswith(".py") and not is_simulator(env):
            raise InputError(f"say what in the file builds the env, as in {env}:make_env")
        return {env: env_source(env)} if ":" in env else {}

    def stored_factories(
        self, env: str, factory: str | None, stored_in: Path, trust: bool
    ) -> dict[str, str]:
        """The same for a factory that a file names, whose code runs only with `trust`."""
        if not (factory and (found := self.factories(factory))):
            return {}
        if not trust:
            raise InputError(
                f"the env of {stored_in} is built by the code {factory}. "
                "Add --trust (in Python, trust=True) to run it."
            )
        return {env: found[factory]}


class OperatorConnection(Connection):
    """A connection with the operator's rights, which can create matches and give out tickets."""

    public: str
    """The address by which other machines reach the server."""
    public_ca: Path | None
    """The certificate that they must trust."""
    private: Server | None = None
    """The server, if it runs in this process."""
    secrets: Sequence[Path] = ()
    """The files of its token and its key, and its data."""

    @property
    def sockets(self) -> LocalSockets | None:
        return self.private._state.sockets if self.private else None

    @property
    def agent_flags(self) -> list[str]:
        """The flags with which `marl agent` reaches the server from another machine."""
        trust = ["--tls-ca", str(self.public_ca)] if self.public_ca else []
        return ["--server", self.public, *trust]

    def link(self, ticket: str) -> str:
        """Where a person plays with this ticket. A private server opens its page if need be."""
        if not self.private:
            return f"/#{ticket} on the server's live page (its --web address)"
        self.private._open_web("127.0.0.1:0")
        return f"{self.private.web_url}#{ticket}"


@contextmanager
def connect(
    options: ServerOptions, factories: Mapping[str, str], data: Path | None = None
) -> Iterator[OperatorConnection]:
    """Connect to the shared server, or else start a private one that also hosts `factories`."""
    with ExitStack() as stack:
        if address := options.shared_address:
            _refuse_private_flags(options, address)
            ca = as_path(options.tls_ca or os.environ.get("MARL_TLS_CA"))
            connection = OperatorConnection(address, read_token(options.token_file), ca)
        else:
            private = _private_options(options, factories, data)
            server = stack.enter_context(Server(private, private=True))
            connection = OperatorConnection(addresses.local(server._plain_address), private.token)
            connection.private, address = server, addresses.public(server.address)
            ca = private.tls_cert and (as_path(options.tls_ca) or private.tls_cert)
            if options.web:
                # Nobody knows a token that we made, and it grants too much to be printed.
                known = options.token_file or options.insecure
                key = "" if known else f"#{server._open_web(options.web).key}"
                console.say(f"the live page is at {server.web_url}{key}")
        connection.public, connection.public_ca = address, ca
        files = options.token_file, options.tls_key, data
        connection.secrets = [path for path in map(as_path, files) if path]
        stack.callback(connection.channel.close)
        yield connection


def read_token(file: File | None) -> str | None:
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


def _refuse_private_flags(options: ServerOptions, address: str) -> None:
    for name in ServerOptions.model_fields:
        if getattr(options, name) and name not in _CLIENT_OPTIONS:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for a private server, but {address} is to be used")


def _private_options(
    options: ServerOptions, factories: Mapping[str, str], data: Path | None
) -> Options:
    new_token = None if options.insecure else secrets.token_hex(16)
    return Options(
        listen=options.listen or "127.0.0.1:0",
        factories=factories,
        data=as_path(data),
        token=read_token(options.token_file) if options.token_file else new_token,
        insecure=options.insecure,
        tls_cert=as_path(options.tls_cert),
        tls_key=as_path(options.tls_key),
        web=options.web,
        ray=options.ray,
        limits=Limits.of({}),
    )
