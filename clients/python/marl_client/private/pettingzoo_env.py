"""The proxies for PettingZoo's parallel and AEC envs."""

from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from marl.spaces import Space
from marl.wire.spaces import decode_space
from marl.wire.values import decode_value
from marl_client.private.remote import RemoteEnv


class _Proxy:
    """What the two forms have in common."""

    def __init__(self, remote: RemoteEnv) -> None:
        self._remote = remote
        agents = {decode_value(agent.id): agent for agent in remote.opened.agents}
        self.possible_agents = list(agents)
        self.observation_spaces = {
            id: decode_space(a.observation_space) for id, a in agents.items()
        }
        self.action_spaces = {id: decode_space(a.action_space) for id, a in agents.items()}
        if remote.opened.HasField("state_space"):
            self.state_space = decode_space(remote.opened.state_space)
        self.metadata, self.render_mode = remote.metadata, remote.render_mode
        self._take_attributes()

    def observation_space(self, agent: Any) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        try:
            return self._remote.reset(seed, options)
        finally:
            self._take_attributes()

    def state(self) -> Any:
        return self._remote.state()

    def render(self) -> Any:
        return self._remote.render()

    def close(self) -> None:
        self._remote.close()

    def _step(self, action: Any) -> Any:
        try:
            return self._remote.step(action)
        finally:
            self._take_attributes()

    def _take_attributes(self) -> None:
        vars(self).update(self._remote.attributes)


class ParallelProxy(_Proxy, ParallelEnv):  # type: ignore[misc]
    def step(self, actions: dict[Any, Any]) -> Any:
        return self._step(actions)


class AecProxy(_Proxy, AECEnv):  # type: ignore[misc]
    def step(self, action: Any) -> None:
        self._step(action)

    def observe(self, agent: Any) -> Any:
        return self._remote.observe(agent)
