"""The calls that read a server's catalogue."""

from collections.abc import Mapping
from typing import Any

from marl.description import EnvDescription
from marl.v1 import env_pb2 as pb
from marl.v1.env_pb2_grpc import EnvServiceStub
from marl.wire.envs import decode_description, encode_env
from marl_client.connection import Connection


def list_envs(connection: Connection) -> list[pb.ListEnvsResponse.Entry]:
    with connection.errors():
        return list(EnvServiceStub(connection.channel).ListEnvs(pb.ListEnvsRequest()).envs)


def describe(connection: Connection, env: str, kwargs: Mapping[str, Any]) -> EnvDescription:
    request = pb.DescribeEnvRequest(env=encode_env(env, kwargs))
    with connection.errors():
        response = EnvServiceStub(connection.channel).DescribeEnv(request)
    return decode_description(response.description)
