"""EnvService."""

from collections.abc import Mapping

from marl.v1 import env_pb2 as pb
from marl.v1.env_pb2_grpc import EnvServiceServicer
from marl.wire.envs import decode_kwargs, encode_api, encode_description
from marl_server.envs.copies import Recipe
from marl_server.rpc.gate import Context
from marl_server.workers.pool import Pool


class EnvService(EnvServiceServicer):
    def __init__(self, pool: Pool, factories: Mapping[str, str]) -> None:
        self._pool, self._factories = pool, factories

    async def ListEnvs(self, request: pb.ListEnvsRequest, context: Context) -> pb.ListEnvsResponse:
        return pb.ListEnvsResponse(
            envs=[
                pb.ListEnvsResponse.Entry(id=id, api=encode_api(api), needs=needs)
                for id, api, needs in await self._pool.call("list_envs", self._factories)
            ]
        )

    async def DescribeEnv(
        self, request: pb.DescribeEnvRequest, context: Context
    ) -> pb.DescribeEnvResponse:
        recipe = Recipe(request.env.id, decode_kwargs(request.env), self._factories)
        description = await self._pool.call("describe", recipe)
        return pb.DescribeEnvResponse(description=encode_description(description))
