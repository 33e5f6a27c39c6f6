"""The server that a command uses: the one that it is given, or a private one."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from marl import addresses, references
from marl.errors import InputError
from marl_arena import display
from marl_client.connection import Connection
from marl_server.limits import Limits
from marl_server.options import File, Options, as_path
from marl_server.server import Server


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


def own_env(env: str, server: str | None) -> dict[str, str]:
    """What a private server must add to its catalogue, if `env` is MODULE:FACTORY."""
    if given(server):
        return {}
    if env.endswith(".py"):
        raise InputError(f"say what in the file builds the env, as in {env}:make_env")
    return {env: references.absolute(env)} if ":" in env else {}


@dataclass(frozen=True)
class Site:
    """The flags that say which server to use or, for a private one, how to run it."""

    server: str | None = None
    token_file: File | None = None
    tls_ca: File | None = None
    listen: str | None = None
    insecure: bool = False
    tls_cert: File | None = None
    tls_key: File | None = None
    web: str | None = None
    ray: str | None = None

    @classmethod
    def among(cls, flags: Mapping[str, Any]) -> Self:
        return cls(**{f.name: flags[f.name] for f in fields(cls) if f.name in flags})


class Operator(Connection):
    """The operator's connection to a server."""

    public: str
    """The address by which other machines reach that server."""
    public_ca: Path | None
    """The certificate that they must trust."""
    private: Server | None = None
    """That server, if it is ours."""

    @property
    def joining(self) -> list[str]:
        """The flags with which `marl agent` reaches that server from another machine."""
        trust = ["--tls-ca", str(self.public_ca)] if self.public_ca else []
        return ["--server", self.public, *trust]

    def link(self, ticket: str) -> str:
        """Where a person plays with this ticket. A private server opens its page if need be."""
        if not self.private:
            return f"/#{ticket} on the server's live page (its --web address)"
        self.private._open_site("127.0.0.1:0")
        return f"{self.private.web_url}#{ticket}"


@contextmanager
def hosted(site: Site, envs: Mapping[str, str], data: Path | None = None) -> Iterator[Operator]:
    """To the server that `site` or MARL_SERVER names, or else to a private one with `envs`."""
    with ExitStack() as stack:
        if address := given(site.server):
            _refuse_private_flags(site, address)
            ca = as_path(site.tls_ca or os.environ.get("MARL_TLS_CA"))
            operator = Operator(address, read_token(site.token_file), ca)
        else:
            options = _options(site, envs, data)
            server = stack.enter_context(Server(options, private=True))
            operator = Operator(addresses.local(server._plain_address), options.token)
            operator.private, address = server, addresses.public(server.address)
            ca = options.tls_cert and (as_path(site.tls_ca) or options.tls_cert)
            if site.web:
                # Nobody knows a token that we made, and it is too much to print.
                known = site.token_file or site.insecure
                key = "" if known else f"#{server._open_site(site.web).key}"
                display.say(f"the live page is at {server.web_url}{key}")
        operator.public, operator.public_ca = address, ca
        stack.callback(operator.channel.close)
        yield operator


def _refuse_private_flags(site: Site, address: str) -> None:
    for name, value in vars(site).items():
        if value and name not in ("server", "token_file", "tls_ca"):
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for a private server, but {address} is to be used")


def _options(site: Site, envs: Mapping[str, str], data: Path | None) -> Options:
    own = None if site.insecure else secrets.token_hex(16)
    return Options(
        listen=site.listen or "127.0.0.1:0",
        factories=envs,
        data=as_path(data),
        token=read_token(site.token_file) if site.token_file else own,
        insecure=site.insecure,
        tls_cert=as_path(site.tls_cert),
        tls_key=as_path(site.tls_key),
        web=site.web,
        ray=site.ray,
        limits=Limits.of({}),
    )


def given(server: str | None) -> str | None:
    """The server to use, if it is not to be a private one."""
    return server or os.environ.get("MARL_SERVER")
