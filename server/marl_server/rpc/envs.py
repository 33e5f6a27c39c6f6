"""`EnvService`: see env.proto."""

from collections.abc import AsyncIterator
from typing import Any

from marl.description import Api
from marl.errors import InputError, LimitError, OutOfOrderError
from marl.v1 import env_pb2 as pb
from marl.v1.env_pb2_grpc import EnvServiceServicer
from marl.wire import parts
from marl.wire.envs import decode_api, encode_api, encode_description
from marl_server.envs.interface import EnvConfig, is_simulator
from marl_server.rpc.interceptor import Context
from marl_server.sessions.timers import timeout
from marl_server.state import ServerState
from marl_server.workers.pool import startup_limit


class EnvService(EnvServiceServicer):
    def __init__(self, state: ServerState) -> None:
        self._pool, self._factories = state.pool, state.options.factories

    async def ListEnvs(self, request: pb.ListEnvsRequest, context: Context) -> pb.ListEnvsResponse:
        own = {id: source for id, source in self._factories.items() if not is_simulator(source)}
        listed = {id: (api, needs) for id, api, needs in await self._pool.call("list_envs", own)}
        listed |= {id: self._pool.simulators.listing(id) for id in self._factories.keys() - own}
        entries = [
            pb.ListEnvsResponse.Entry(id=id, api=encode_api(api), needs=needs)
            for id, (api, needs) in sorted(listed.items())
        ]
        return pb.ListEnvsResponse(envs=entries)

    async def DescribeEnv(
        self, request: pb.DescribeEnvRequest, context: Context
    ) -> pb.DescribeEnvResponse:
        config = EnvConfig.of(request.env, self._factories)
        description = await self._pool.describe(config)
        return pb.DescribeEnvResponse(description=encode_description(description))

    async def OpenEnv(
        self, request_iterator: AsyncIterator[pb.OpenEnvRequest], context: Context
    ) -> AsyncIterator[Any]:
        joiner, worker = parts.Joiner[pb.OpenEnvRequest](self._pool.limits.require_message), None
        try:
            async for message in self._until_abandoned(request_iterator):
                if (request := joiner.add(message)) is None:
                    continue
                if request.WhichOneof("body") in (None, "part"):
                    raise InputError("a request to a private env is empty, or of an unknown kind")
                if request.HasField("open") != (worker is None):
                    raise OutOfOrderError("the first request, and only the first, must be `open`")
                if worker is None:
                    config, api = self._wanted(request.open)
                    worker = await self._pool.acquire_for(config)
                    worker.send("open_private", config, api)
                else:
                    worker.send("call_private", request)
                limit = startup_limit(config) if request.HasField("open") else "step_seconds"
                for part in parts.serialise(await self._pool.receive(worker, limit)):
                    yield part
        finally:
            if worker:
                self._pool.release(worker)

    async def _until_abandoned(
        self, requests: AsyncIterator[pb.OpenEnvRequest]
    ) -> AsyncIterator[pb.OpenEnvRequest]:
        limits = self._pool.limits
        try:
            while True:
                async with timeout(limits.abandoned_seconds):
                    request = await anext(requests, None)
                if request is None:
                    return
                yield request
        except TimeoutError:
            beyond = limits.beyond("abandoned_seconds")
            raise LimitError(
                f"the env was closed, since it lay unused for a time {beyond}"
            ) from None

    def _wanted(self, open: pb.OpenEnvRequest.Open) -> tuple[EnvConfig, Api]:
        if open.api not in (pb.API_AEC, pb.API_PARALLEL, pb.API_GYMNASIUM):
            raise InputError("`open` needs an `api`: API_AEC, API_PARALLEL or API_GYMNASIUM")
        config = EnvConfig.of(open.env, self._factories)
        if config.max_episode_steps:
            raise InputError("a private env is upstream's own, and takes no `max_episode_steps`")
        self._pool.require_modest(config)
        return config, decode_api(open.api)
