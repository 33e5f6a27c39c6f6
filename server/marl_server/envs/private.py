"""The server's side of a private env: one instance, whose methods a client calls remotely."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec

from marl.description import Api
from marl.envs.adapters import EnvAdapter, adapt
from marl.errors import InputError, NotFoundError
from marl.system.references import users_traceback
from marl.v1 import env_pb2 as pb
from marl.wire.spaces import encode_space
from marl.wire.values import decode_value, write_value
from marl_server.envs import registry
from marl_server.envs.arguments import admit
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.description import require_hostable
from marl_server.envs.interface import EnvConfig
from marl_server.envs.isolation import GlobalGenerators

_ATTRIBUTES: dict[Api, tuple[str, ...]] = {
    "gymnasium": (),
    "parallel": ("agents",),
    "aec": (
        "agents",
        "agent_selection",
        "rewards",
        "_cumulative_rewards",
        "terminations",
        "truncations",
        "infos",
    ),
}
_SPEC_FIELDS = ("id", "reward_threshold", "nondeterministic", "max_episode_steps")


class PrivateEnv:
    def __init__(self, config: EnvConfig, api: Api) -> None:
        entry = registry.in_form(registry.find(config.id, config.factories), api)
        # Without the arguments that a match would add: this is upstream's env, quirks and all.
        builder = EnvBuilder(entry, admit(entry.id, config.kwargs, {}))
        self._id, self._api = entry.id, api
        with builder.first_use():
            adapter = adapt(builder.make())
            try:
                adapter = _converted(entry.id, adapter, api)
                self._env, self._generators = adapter.env, GlobalGenerators(adapter.env)
                self.opened = pb.OpenEnvResponse(opened=_describe(adapter))
                self._write_attributes(self.opened)
            except Exception:
                adapter.env.close()
                raise

    def answer(self, request: pb.OpenEnvRequest) -> pb.OpenEnvResponse:
        response, method = pb.OpenEnvResponse(), str(request.WhichOneof("body"))
        call = self._bind(request)
        try:
            _write(response.returned, call())
        except MemoryError:
            raise
        except Exception as error:
            response.raised.types.extend(kind.__name__ for kind in type(error).__mro__[:-1])
            trace = users_traceback(error)
            response.raised.message = f"env {self._id!r} raised in {method}():\n{trace}"
        if method in ("reset", "step"):
            self._write_attributes(response)
        return response

    def close(self) -> None:
        self._env.close()

    def _bind(self, request: pb.OpenEnvRequest) -> Callable[[], Any]:
        """The call to make. What is wrong with the request is raised now, and is not the env's."""
        env = self._env
        match request.WhichOneof("body"):
            case "reset":
                seed, options = map(decode_value, (request.reset.seed, request.reset.options))
                named = options if isinstance(options, dict) else {"options": options}
                admit(self._id, {str(key): named[key] for key in named}, {})
                if isinstance(seed, int):  # As in a match, and the client cannot reach them.
                    self._generators.seed(seed)
                return partial(env.reset, seed=seed, options=options)
            case "step":
                return partial(env.step, decode_value(request.step))
            case "observe" if self._api == "aec":
                return partial(env.observe, decode_value(request.observe))
            case "state" if self._api != "gymnasium":
                return partial(env.state)
            case "render":
                return partial(env.render)
            case other:
                raise InputError(f"an env that was opened as {self._api} has no {other}()")

    def _write_attributes(self, response: pb.OpenEnvResponse) -> None:
        for name in _ATTRIBUTES[self._api]:
            if hasattr(self._env, name):
                _write(response.attributes[name], getattr(self._env, name))


def _converted(id: str, adapter: EnvAdapter, api: Api) -> EnvAdapter:
    if adapter.api == api:
        return adapter
    if (adapter.api, api) == ("parallel", "aec"):
        return adapt(parallel_to_aec(adapter.env))
    if (adapter.api, api) == ("aec", "parallel") and _metadata(adapter.env).get(
        "is_parallelizable"
    ):
        return adapt(aec_to_parallel(adapter.env))
    raise NotFoundError(f"env {id!r} has no {api} form. Make it as {adapter.api!r}.")


def _describe(adapter: EnvAdapter) -> pb.OpenEnvResponse.Opened:
    env, opened = adapter.env, pb.OpenEnvResponse.Opened()
    for agent, (observation_space, action_space) in adapter.spaces().items():
        require_hostable(observation_space, f"{agent}'s observation")
        require_hostable(action_space, f"{agent}'s action")
        message = opened.agents.add(
            observation_space=encode_space(observation_space),
            action_space=encode_space(action_space),
        )
        _write(message.id, None if adapter.api == "gymnasium" else agent)
    _write(opened.metadata, _metadata(env))
    _write(opened.render_mode, _attribute(env, "render_mode"))
    if adapter.api == "gymnasium":
        _write(opened.spec, env.spec and {name: getattr(env.spec, name) for name in _SPEC_FIELDS})
    elif (state_space := _attribute(env, "state_space")) is not None:
        with suppress(InputError):  # Its state() works all the same.
            opened.state_space.CopyFrom(encode_space(state_space))
    return opened


def _metadata(env: Any) -> Any:
    return getattr(env, "metadata", None) or {}


def _attribute(env: Any, name: str) -> Any:
    """PettingZoo's conversions do not pass every attribute on."""
    return getattr(env, name, getattr(env.unwrapped, name, None))


def _write(message: pb.Value, value: Any) -> None:
    write_value(message, value, _as_text)


def _as_text(value: object) -> str:
    return reprlib.repr(value) if isinstance(value, dict | list | tuple) else str(value)
