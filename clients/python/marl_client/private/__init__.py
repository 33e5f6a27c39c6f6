"""Private envs: stand-ins for upstream's envs, each of which calls one instance on a server."""

from collections.abc import Mapping
from typing import Any

from marl.description import Api
from marl.errors import InputError, suggestion
from marl_client.connection import Connection
from marl_client.private.remote import Remote

_APIS = ("aec", "parallel", "gymnasium")


def make(connection: Connection, api: Api, id: str, kwargs: Mapping[str, Any]) -> Any:
    if api not in _APIS:
        raise InputError(f"an env cannot be made as {api!r}.{suggestion(str(api), _APIS)}")
    remote = Remote(connection, api, id, kwargs)
    if api == "gymnasium":
        from marl_client.private.single import GymnasiumProxy

        return GymnasiumProxy(remote)

    from marl_client.private.multi import AecProxy, ParallelProxy  # It imports PettingZoo.

    return AecProxy(remote) if api == "aec" else ParallelProxy(remote)
