"""Private envs: proxies with upstream's interface, each for one env instance on a server."""

from collections.abc import Mapping
from typing import Any

from marl.description import Api
from marl.errors import InputError, suggestion
from marl_client.connection import Connection
from marl_client.private.remote import RemoteEnv

_APIS = ("aec", "parallel", "gymnasium")


def make(connection: Connection, api: Api, id: str, kwargs: Mapping[str, Any]) -> Any:
    if api not in _APIS:
        raise InputError(f"an env cannot be made as {api!r}.{suggestion(str(api), _APIS)}")
    remote = RemoteEnv(connection, api, id, kwargs)
    if api == "gymnasium":
        from marl_client.private.gymnasium_env import GymnasiumProxy

        return GymnasiumProxy(remote)

    from marl_client.private.pettingzoo_env import AecProxy, ParallelProxy  # Imports PettingZoo.

    return AecProxy(remote) if api == "aec" else ParallelProxy(remote)
