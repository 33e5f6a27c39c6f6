"""The code that runs inside a worker: the calls that it answers, and a local worker's main loop."""

import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from marl.description import Api, EnvDescription
from marl.errors import ArenaError
from marl.system.memory import OUT_OF_MEMORY, cap, keep_freed_memory
from marl.system.references import users_traceback
from marl.v1.env_pb2 import OpenEnvRequest, OpenEnvResponse
from marl_server.envs import catalogue
from marl_server.envs.batched import BatchedCopies
from marl_server.envs.interface import Actions, EnvConfig, EnvCopies, EpisodeSchedule, StepResult
from marl_server.envs.private import PrivateEnv
from marl_server.envs.renderer import Renderer
from marl_server.envs.serial import SerialCopies
from marl_server.workers.worker import HEADER, frame


class EnvHost:
    """Holds one worker's copies, private env or renderer. The server calls it by method name."""

    _copies: EnvCopies
    _private: PrivateEnv
    _renderer: Renderer

    def list_envs(self, factories: Mapping[str, str]) -> list[tuple[str, Api, str]]:
        return catalogue.list_envs(factories)

    def describe(self, config: EnvConfig) -> EnvDescription:
        return catalogue.describe(config)

    def open(self, config: EnvConfig, schedule: EpisodeSchedule) -> StepResult:
        self._copies = catalogue.open_copies(config, schedule)
        first = self._copies.start()
        if isinstance(self._copies, SerialCopies):
            gc.freeze()  # Or each full collection walks through every copy of the env.
        return first

    def build_fast(self, config: EnvConfig, schedule: EpisodeSchedule) -> EnvCopies:
        """Build a fast form, to be sent to the server and stepped there."""
        copies = catalogue.open_copies(config, schedule)
        assert isinstance(copies, BatchedCopies)
        return copies

    def start(self) -> StepResult:
        return self._copies.start()

    def step(self, actions: Mapping[str, Actions]) -> StepResult:
        return self._copies.step(actions)

    def open_private(self, config: EnvConfig, api: Api) -> OpenEnvResponse:
        self._private = PrivateEnv(config, api)
        return self._private.opened

    def call_private(self, request: OpenEnvRequest) -> OpenEnvResponse:
        return self._private.answer(request)

    def open_renderer(self, env: EnvDescription, config: EnvConfig) -> float:
        self._renderer = catalogue.open_renderer(env, config.factories)
        return self._renderer.fps

    def render(self, seed: int | None, steps: Sequence[Mapping[str, Any]]) -> str:
        """The frame after these steps, as a data URL. A seed first begins an episode."""
        from marl_server.envs.images import data_url  # Other workers start without Pillow.

        if seed is not None:
            self._renderer.reset(seed)
        for step in steps:
            self._renderer.step(step)
        return data_url(self._renderer.render())

    def close(self) -> None:
        if hasattr(self, "_renderer"):
            self._renderer.close()
            del self._renderer
        if hasattr(self, "_private"):
            self._private.close()
            del self._private
        if hasattr(self, "_copies"):
            if isinstance(self._copies, SerialCopies):
                gc.unfreeze()
            self._copies.close()
            del self._copies


def main() -> None:
    server, memory = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Sent to get a hung env's traceback.
    keep_freed_memory()
    cap(memory)
    host, calls = EnvHost(), server.makefile("rb")
    server.sendall(frame("started"))
    while header := calls.read(HEADER.size):
        try:
            method, arguments = pickle.loads(calls.read(*HEADER.unpack(header)))
            reply = frame(getattr(host, method)(*arguments))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)  # There may be no memory left to send an error.
        except KeyboardInterrupt as interrupt:
            reply = frame(ArenaError(users_traceback(interrupt).rpartition("\n")[0]))
        except ArenaError as error:
            reply = frame(error)
        except Exception:
            reply = frame(ArenaError(f"an env worker failed:\n{traceback.format_exc()}"))
        server.sendall(reply)


if __name__ == "__main__":
    main()
