"""The gRPC server, with all the services, health checks and reflection."""

from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from marl.errors import TakenError
from marl.system import addresses
from marl.v1 import (
    env_pb2_grpc,
    match_pb2_grpc,
    page_pb2_grpc,
    replay_pb2_grpc,
    simulator_pb2_grpc,
    tournament_pb2_grpc,
)
from marl_server.limits import Limits
from marl_server.rpc.envs import EnvService
from marl_server.rpc.interceptor import AccessInterceptor
from marl_server.rpc.matches import MatchService
from marl_server.rpc.page import PageService
from marl_server.rpc.replay import ReplayService
from marl_server.rpc.simulators import SimulatorService
from marl_server.rpc.tournaments import TournamentService
from marl_server.state import ServerState

_SERVICES = [
    f"marl.v1.{name}Service"
    for name in ("Env", "Match", "Page", "Replay", "Simulator", "Tournament")
]
_CALL_BYTES = 4 << 20  # gRPC's usual most. A larger message comes in parts.
_DRAIN_SECONDS = 2.0


class GrpcServer:
    """Make it, bind, start and stop it on one event loop."""

    def __init__(self, state: ServerState) -> None:
        # Never shut down, or freeing the last server would close gRPC's poller while it is in use.
        grpc.aio.init_grpc_aio()
        self._state, self._options = state, state.options
        access = AccessInterceptor(state)
        self._server = server = grpc.aio.server(
            interceptors=[access], options=_transport(state.limits)
        )
        self._health = health.aio.HealthServicer()
        env_pb2_grpc.add_EnvServiceServicer_to_server(EnvService(state), server)
        match_pb2_grpc.add_MatchServiceServicer_to_server(MatchService(state, access), server)
        page_pb2_grpc.add_PageServiceServicer_to_server(PageService(state), server)
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(ReplayService(state, access), server)
        self._access, self._simulators = access, SimulatorService(state, access)
        simulator_pb2_grpc.add_SimulatorServiceServicer_to_server(self._simulators, server)
        self._local: grpc.aio.Server | None = None
        state.pool.simulators.listen = self._listen_for_programs
        tournament_pb2_grpc.add_TournamentServiceServicer_to_server(
            TournamentService(state.tournaments), server
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server, _DescriptorPool())

    def bind(self, listen: str, *, plain: bool = False) -> str:
        """Returns the address, with the port that was chosen. It has TLS unless it is `plain`."""
        host, _ = addresses.split(listen)
        cert, key = self._options.tls_cert, self._options.tls_key
        try:
            if cert and key and not plain:
                credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
                return f"{host}:{self._server.add_secure_port(listen, credentials)}"
            return f"{host}:{self._server.add_insecure_port(listen)}"
        except RuntimeError:
            raise TakenError(
                f"cannot listen on {listen}: it is in use, or not an address of this machine. "
                "Port 0 picks a free one."
            ) from None

    async def start(self) -> None:
        for service in _SERVICES:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        self._state.pool.simulators.is_reachable = True

    async def stop(self) -> None:
        """Also closes the state."""
        await self._health.enter_graceful_shutdown()
        await self._state.stop_play()
        await self._server.stop(_DRAIN_SECONDS)
        if self._local:
            await self._local.stop(None)
        await self._state.close()

    async def _listen_for_programs(self) -> str:
        """The address for the simulators that we start. It serves nothing else, and has no TLS.

        It is a server of its own, since stored matches need it before any client is let in.
        """
        if not self._local:
            options = _transport(self._state.limits)
            self._local = local = grpc.aio.server(interceptors=[self._access], options=options)
            simulator_pb2_grpc.add_SimulatorServiceServicer_to_server(self._simulators, local)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, local)
            self._local_address = f"127.0.0.1:{local.add_insecure_port('127.0.0.1:0')}"
            await local.start()
        return self._local_address


def _transport(limits: Limits) -> list[tuple[str, int]]:
    third = max(1, round(1000 * limits.silence_seconds / 3))
    return [
        ("grpc.so_reuseport", 0),  # Or a second server on the port silently takes half the clients.
        ("grpc.max_receive_message_length", min(_CALL_BYTES, int(limits.message_bytes))),
        # Pings notice a frozen peer. The server allows them more often than our clients send them.
        ("grpc.keepalive_time_ms", third),
        ("grpc.keepalive_timeout_ms", 2 * third),
        ("grpc.http2.ping_timeout_ms", 2 * third),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ]


class _DescriptorPool:
    """Protobuf's pool, extended to find methods, as `grpcurl describe` asks reflection to."""

    def __init__(self) -> None:
        self._pool: Any = descriptor_pool.Default()

    def FindFileContainingSymbol(self, name: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(name)
        except KeyError:
            return self._pool.FindMethodByName(name).containing_service.file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)
