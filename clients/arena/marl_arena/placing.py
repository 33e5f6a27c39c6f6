"""What learners on a Ray cluster are given: their shares of GPUs, and a way to the server."""

import math
import socket
from collections.abc import Sequence, Set

from marl import addresses
from marl.errors import InputError
from marl.v1.match_pb2 import MatchSettings
from marl_arena.hosting import Operator
from marl_arena.lineup import Entry
from marl_server.workers import cluster

_GRACE_SECONDS = cluster.START_SECONDS + 60
"""In which Ray must notice that a learner's node is lost, and start it on another."""


def admit(connection: Operator, settings: MatchSettings, entries: Sequence[Entry]) -> None:
    """Refuse what the cluster, as it is now, could never run, and allow for its delays."""
    if placed := [entry for entry in entries if entry.placed]:
        settings.grace_seconds = _GRACE_SECONDS
        require_reachable(connection.public, cluster.hosts() - {cluster.own_host()})
        asked, present = round(sum(entry.gpus or 0 for entry in placed), 4), cluster.gpus()
        if asked > present:
            raise InputError(
                f"the learners ask for {asked:g} GPUs in all, and the Ray cluster has {present:g}. "
                "Give --device a smaller share, or cpu."
            )


def require_reachable(server: str, other_hosts: Set[str]) -> None:
    distant = [host for host in other_hosts if not addresses.is_loopback(f"{host}:0")]
    if distant and addresses.is_loopback(server):
        raise InputError(
            f"a learner on the Ray node {min(distant)} could not reach a server on {server}. "
            "Add --listen 0.0.0.0:0, or an address of this machine that the nodes can reach."
        )


def server_address(connection: Operator) -> str:
    """Nodes may not know this machine's name, so that is used only where a certificate needs it."""
    host, port = addresses.split(connection.public)
    if host != socket.gethostname() or connection.public_ca:
        return connection.public
    own = cluster.own_host()
    return f"[{own}]:{port}" if ":" in own else f"{own}:{port}"


def shares(entries: Sequence[Entry], free: float) -> list[float]:
    """Of a GPU, for each. Built-in learners on "auto" divide the `free` GPUs that others leave."""
    seeking = [entry.gpus is None and entry.agent.kind == "learner" for entry in entries]
    spare = math.floor(free) - math.ceil(sum(entry.gpus or 0 for entry in entries))
    # A share cannot span two GPUs, and Ray counts in ten-thousandths.
    even = 10_000 // math.ceil(sum(seeking) / spare) / 10_000 if spare > 0 and any(seeking) else 0
    return [even if seeks else e.gpus or 0 for e, seeks in zip(entries, seeking, strict=True)]
