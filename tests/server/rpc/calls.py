"""Calling the services with bare bytes, as a client in any language could."""

import grpc
from google.protobuf import message_factory

from marl.v1 import env_pb2, match_pb2, page_pb2, replay_pb2, simulator_pb2, tournament_pb2
from marl.wire.envs import encode_env, encode_groups
from marl_client.connection import bearer

TOKEN = "open sesame"
METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (env_pb2, match_pb2, page_pb2, replay_pb2, simulator_pb2, tournament_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PLAY = "/marl.v1.MatchService/Play"


def request_of(path):
    return message_factory.GetMessageClass(METHODS[path].input_type)


def create(matches, env="Counter", kwargs=None, **settings):
    """The ticket for all the seats of a new match, "m"."""
    settings |= {"env": encode_env(env, kwargs or {}), "players": encode_groups([["*"]])}
    return matches.create(match_pb2.MatchSettings(name="m", workers=1, **settings)).tickets[0]


def call(channel, path, requests, secret=TOKEN):
    """Send messages or bytes, and read to the end. Returns the status and its detail."""
    data = [each if isinstance(each, bytes) else each.SerializeToString() for each in requests]
    try:
        list(
            channel.stream_stream(path)(iter(data), metadata=secret and bearer(secret), timeout=60)
        )
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""
