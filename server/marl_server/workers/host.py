"""What a worker can be asked to do."""

import gc
from collections.abc import Mapping

from marl.description import Api, EnvDescription
from marl.v1.env_pb2 import OpenEnvRequest, OpenEnvResponse
from marl_server.envs import catalogue
from marl_server.envs.copies import Actions, Copies, Outcome, Recipe, Schedule
from marl_server.envs.fast.vectorised import Vectorised
from marl_server.envs.private import PrivateEnv


class Host:
    _copies: Copies
    _private: PrivateEnv

    def list_envs(self, factories: Mapping[str, str]) -> list[tuple[str, Api, str]]:
        return catalogue.list_envs(factories)

    def describe(self, recipe: Recipe) -> EnvDescription:
        return catalogue.describe(recipe)

    def open(self, recipe: Recipe, schedule: Schedule) -> Outcome:
        self._copies = catalogue.open_copies(recipe, schedule)
        first = self._copies.start()
        gc.freeze()  # Or each full collection walks through every copy of the env.
        return first

    def build_fast(self, recipe: Recipe, schedule: Schedule) -> Copies:
        """For the server to step."""
        copies = catalogue.open_copies(recipe, schedule)
        assert isinstance(copies, Vectorised)
        return copies

    def start(self) -> Outcome:
        return self._copies.start()

    def step(self, actions: Mapping[str, Actions]) -> Outcome:
        return self._copies.step(actions)

    def open_private(self, recipe: Recipe, api: Api) -> OpenEnvResponse:
        self._private = PrivateEnv(recipe, api)
        return self._private.opened

    def call_private(self, request: OpenEnvRequest) -> OpenEnvResponse:
        return self._private.answer(request)

    def close(self) -> None:
        gc.unfreeze()
        if hasattr(self, "_private"):
            self._private.close()
            del self._private
        if hasattr(self, "_copies"):
            self._copies.close()
            del self._copies
