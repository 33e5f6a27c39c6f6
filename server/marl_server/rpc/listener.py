"""The gRPC server, with all the services on it."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from marl import addresses
from marl.errors import TakenError
from marl.v1 import env_pb2_grpc, match_pb2_grpc, replay_pb2_grpc, tournament_pb2_grpc
from marl_server.data import kept_in
from marl_server.limits import Limits
from marl_server.matches.registry import Matches
from marl_server.rpc.envs import EnvService
from marl_server.rpc.gate import Gate
from marl_server.rpc.matches import MatchService
from marl_server.rpc.replay import ReplayService
from marl_server.rpc.symbols import Symbols
from marl_server.rpc.tournaments import TournamentService
from marl_server.tables import Tables
from marl_server.tournaments.registry import Tournaments
from marl_server.workers.pool import Pool

_SERVICES = [f"marl.v1.{name}Service" for name in ("Env", "Match", "Replay", "Tournament")]
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second server on the port silently takes half the clients.
    # Pings notice a frozen peer. The server allows them more often than our client sends them.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.ping_timeout_ms", 40_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_DRAIN_SECONDS = 2.0


class Listener:
    """Make it, start it and stop it on one event loop."""

    def __init__(
        self, token: str | None, factories: Mapping[str, str], data: Path | None, limits: Limits
    ) -> None:
        # Never undone: or the thread that drops the last server closes the poller under the loop.
        grpc.aio.init_grpc_aio()
        self._pool, tables = Pool(limits), Tables(limits)
        self._matches = Matches(self._pool, tables, factories)
        self._tournaments = Tournaments(self._pool, factories, data)
        self._data = kept_in(data, tables, self._tournaments) if data else nullcontext()
        self._stack = AsyncExitStack()
        gate = Gate(token, self._matches, self._tournaments)
        self._server = server = grpc.aio.server(interceptors=[gate], options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        env_pb2_grpc.add_EnvServiceServicer_to_server(EnvService(self._pool, factories), server)
        match_pb2_grpc.add_MatchServiceServicer_to_server(MatchService(self._matches, gate), server)
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(ReplayService(tables), server)
        tournament_pb2_grpc.add_TournamentServiceServicer_to_server(
            TournamentService(self._tournaments), server
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server, Symbols())

    async def start(self, listen: str) -> str:
        """Returns the address, with the port that was chosen."""
        host, _ = addresses.split(listen)
        await self._stack.enter_async_context(self._data)
        try:
            port = self._server.add_insecure_port(listen)
        except RuntimeError:
            await self.stop()
            raise TakenError(
                f"cannot listen on {listen}: it is in use, or not an address of this machine. "
                "Port 0 picks a free one."
            ) from None
        for service in _SERVICES:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return f"{host}:{port}"

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        for match in self._matches:
            self._matches.delete(match.settings.name, "the server was stopped")
        await self._tournaments.close()
        await self._server.stop(_DRAIN_SECONDS)
        await self._pool.close()
        await self._stack.aclose()  # Last, to save every row that was acknowledged. It may raise.
