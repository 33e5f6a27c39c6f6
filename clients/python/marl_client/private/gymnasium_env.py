"""The proxy for a Gymnasium env."""

from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from marl.wire.spaces import decode_space
from marl.wire.values import decode_value
from marl_client.private.remote import RemoteEnv
from marl_client.private.transport import Address


class GymnasiumProxy(gymnasium.Env[Any, Any]):
    def __init__(self, remote: RemoteEnv) -> None:
        self._remote = remote
        (agent,) = remote.opened.agents
        self.observation_space = decode_space(agent.observation_space)
        self.action_space = decode_space(agent.action_space)
        self.metadata, self.render_mode = remote.metadata, remote.render_mode
        if spec := decode_value(remote.opened.spec):
            another = _EntryPoint(remote.address, remote.id)
            self.spec = EnvSpec(entry_point=another, kwargs=dict(remote.kwargs), **spec)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)  # Wrappers draw from `np_random`.
        return self._remote.reset(seed, options)

    def step(self, action: Any) -> Any:
        return self._remote.step(action)

    def render(self) -> Any:
        return self._remote.render()

    def close(self) -> None:
        self._remote.close()


@dataclass(frozen=True)
class _EntryPoint:
    """Makes `gymnasium.make(env.spec)` give another env on the same server."""

    address: Address
    id: str

    def __call__(self, **kwargs: Any) -> GymnasiumProxy:
        return GymnasiumProxy(RemoteEnv(self.address, "gymnasium", self.id, kwargs))
