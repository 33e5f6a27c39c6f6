"""Calls to one env instance on a server, with Python values in and out."""

import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import gymnasium.error

from marl.description import Api
from marl.errors import ArenaError, OutOfOrderError
from marl.v1.env_pb2 import OpenEnvRequest, OpenEnvResponse
from marl.wire.envs import encode_api, encode_env
from marl.wire.values import decode_value, write_value
from marl_client.connection import Connection
from marl_client.private.transport import Address, Transport, open_transport

_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        AssertionError,
        AttributeError,
        IndexError,
        KeyError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
        gymnasium.error.InvalidAction,
        gymnasium.error.ResetNeeded,
    )
}


if TYPE_CHECKING:
    from marl_client.private.window import Window

_inherited: list[Transport] = []
"""Transports from before a fork. They are kept, since freeing one would call into gRPC."""


class RemoteEnv:
    """After being copied or closed, it opens a new env on the server at its next `reset`."""

    _connection: Connection | None = None
    _transport: Transport | None = None
    _window: "Window | None" = None

    def __init__(
        self, server: Connection | Address, api: Api, id: str, kwargs: Mapping[str, Any]
    ) -> None:
        if isinstance(server, Connection):
            self._connection = server
            server = Address(server.address, server.token, server.tls_ca)
        self.address, self.id, self.kwargs = server, id, dict(kwargs)
        self._in_window = kwargs.get("render_mode") == "human"
        hosted = {**kwargs, "render_mode": "rgb_array"} if self._in_window else kwargs
        self._opening = OpenEnvRequest.Open(env=encode_env(id, hosted), api=encode_api(api))
        self.attributes: dict[str, Any] = {}
        """What the env's attributes were after its last `reset` or `step`."""
        self.opened = self._open().opened
        self.metadata: dict[str, Any] = decode_value(self.opened.metadata)
        self.render_mode = "human" if self._in_window else decode_value(self.opened.render_mode)

    def reset(self, seed: Any, options: Any) -> Any:
        request = OpenEnvRequest()
        write_value(request.reset.seed, seed)
        write_value(request.reset.options, options)
        if not self._is_open():
            self._open()
        return self._advance(request)

    def step(self, action: Any) -> Any:
        request = OpenEnvRequest()
        write_value(request.step, action)
        return self._advance(request)

    def observe(self, agent: Any) -> Any:
        request = OpenEnvRequest()
        write_value(request.observe, agent)
        return self._call(request)

    def state(self) -> Any:
        return self._call(OpenEnvRequest(state=OpenEnvRequest.Plain()))

    def render(self) -> Any:
        frame = self._call(OpenEnvRequest(render=OpenEnvRequest.Plain()))
        if not self._in_window or frame is None:
            return frame
        from marl_client.private.window import Window  # It imports pygame.

        self._window = self._window or Window(self.id, self.metadata.get("render_fps") or 0)
        self._window.show(frame)
        return None

    def close(self, wait: bool = True) -> None:
        if self._is_open():
            assert self._transport
            self._release.detach()
            self._transport.close(wait)
            if self._window:
                self._window.close()
        self._transport = self._window = None

    def __getstate__(self) -> dict[str, Any]:
        local = ("_connection", "_transport", "_process", "_release", "_window")
        state = {name: value for name, value in vars(self).items() if name not in local}
        # As bytes, since protobuf's nested classes do not pickle.
        return state | {name: state[name].SerializeToString() for name in ("_opening", "opened")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._opening = OpenEnvRequest.Open.FromString(state["_opening"])
        self.opened = OpenEnvResponse.Opened.FromString(state["opened"])

    def _is_open(self) -> bool:
        return self._transport is not None and self._process == os.getpid()

    def _open(self) -> OpenEnvResponse:
        self._transport, self._process = open_transport(self.address, self._connection), os.getpid()
        self._release = weakref.finalize(self, _release, self._transport, self._process)
        return self._exchange(OpenEnvRequest(open=self._opening))

    def _advance(self, request: OpenEnvRequest) -> Any:
        returned = self._call(request)
        if self._in_window:
            self.render()
        return returned

    def _call(self, request: OpenEnvRequest) -> Any:
        response = self._exchange(request)
        if response.HasField("raised"):
            raise env_error(response.raised.types, response.raised.message)
        return decode_value(response.returned)

    def _exchange(self, request: OpenEnvRequest) -> OpenEnvResponse:
        if not (self._transport and self._is_open()):
            raise OutOfOrderError(
                f"env {self.id!r} has been closed, copied or forked, and has no episode. "
                "Call reset() first."
            )
        try:
            response = self._transport.exchange(request)
        except BaseException:  # After Ctrl-C, too: the next call would get this one's answer.
            self.close(wait=False)
            raise
        self.attributes |= {name: decode_value(v) for name, v in response.attributes.items()}
        return response


def _release(transport: Transport, opened_by: int) -> None:
    if opened_by == os.getpid():
        transport.close(wait=False)
    else:
        _inherited.append(transport)


class EnvError(ArenaError):
    """The env raised. This is also an instance of the built-in exception that it raised."""

    def __str__(self) -> str:
        return str(self.args[0])  # Even as a KeyError, which would quote it.

    def __reduce__(self) -> tuple[Any, ...]:
        return env_error, ([kind.__name__ for kind in type(self).__mro__], str(self))


def env_error(types: Sequence[str], message: str) -> EnvError:
    """`types` names the class of what the env raised, and its bases."""
    known = [name for name in types if name in _KINDS]
    return _subclass_of(known[0])(message) if known else EnvError(message)


@cache
def _subclass_of(name: str) -> type[EnvError]:
    return type("EnvError", (EnvError, _KINDS[name]), {"__module__": __name__})
