"""HOST:PORT addresses."""

import ipaddress
import socket

from marl.errors import InputError

DEFAULT = "127.0.0.1:50051"
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, as in {DEFAULT}.")
    return host, int(port)


def is_loopback(address: str) -> bool:
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def local(listening: str) -> str:
    """The address at which this machine reaches a server that listens on `listening`."""
    host, port = split(listening)
    return f"{_LOOPBACK_OF.get(host, host)}:{port}"


def public(listening: str) -> str:
    """The address at which other machines reach it."""
    host, port = split(listening)
    return f"{socket.gethostname()}:{port}" if host in _LOOPBACK_OF else listening
