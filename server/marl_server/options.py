"""A server's options, checked before anything is started."""

import os
import re
import shlex
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from marl.errors import InputError
from marl.system import addresses, certificates, processes, references
from marl_server.envs.interface import COMMAND
from marl_server.limits import Limits

File: TypeAlias = str | os.PathLike[str]


def as_path(file: File | None) -> Path | None:
    return Path(file).expanduser().absolute() if file else None


def env_source(text: str) -> str:
    """Where an operator's env comes from, checked, and spelled so that it holds in any folder."""
    if not text.startswith(COMMAND):
        return references.absolute(text)
    program, *arguments = processes.split_command(text)
    program = str(Path(program).absolute()) if os.sep in program else program
    return COMMAND + shlex.join([program, *map(_absolute_if_a_file, arguments)])


def _absolute_if_a_file(word: str) -> str:
    is_file = os.path.isfile(re.sub(r"(?<=\.py):\w+$", "", word))  # noqa: PTH113  (Never raises.)
    return str(Path(word).absolute()) if is_file else word


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `serve`."""

    listen: str
    factories: Mapping[str, str]
    data: Path | None
    token: str | None = field(repr=False)
    insecure: bool
    tls_cert: Path | None
    tls_key: Path | None
    web: str | None
    ray: str | None
    limits: Limits

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise InputError("a token must be one line of ASCII, and not empty")
        for address in (self.listen,) if self.web is None else (self.listen, self.web):
            if not (addresses.is_loopback(address) or token or self.insecure):
                raise InputError(
                    f"other machines can reach {address}, so it needs a token (--token-file), "
                    "or --insecure"
                )
        self.tls()

    def tls(self) -> ssl.SSLContext | None:
        """Load the certificate and key. gRPC reads them itself, but its errors name no cause."""
        context = tls_context(cert := self.tls_cert, self.tls_key)
        if cert and (unusable := certificates.unusable_key(cert.read_bytes())):
            raise InputError(
                f"{cert} has {unusable}, which gRPC cannot use. Make a certificate with "
                f"{certificates.USABLE}, as `openssl req -newkey rsa:3072` does."
            )
        return context


def tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """For a server. None if neither is given."""
    if not (cert or key):
        return None
    if not (cert and key):
        raise InputError("TLS needs both --tls-cert and --tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{cert} and {key} are not a certificate and its own unencrypted key, in PEM form"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {cert} or {key}: {error.strerror}") from None
    return context
