"""The gRPC server, with all the services on it."""

import asyncio
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from marl import addresses
from marl.errors import TakenError
from marl.v1 import env_pb2_grpc, match_pb2_grpc, replay_pb2_grpc, tournament_pb2_grpc
from marl_server.data import kept_in
from marl_server.limits import Limits
from marl_server.matches.registry import Matches
from marl_server.options import Options
from marl_server.rpc.envs import EnvService
from marl_server.rpc.gate import Gate
from marl_server.rpc.matches import MatchService
from marl_server.rpc.replay import ReplayService
from marl_server.rpc.symbols import Symbols
from marl_server.rpc.tournaments import TournamentService
from marl_server.tables import Tables
from marl_server.tournaments.registry import Tournaments
from marl_server.web.holdings import Holdings
from marl_server.workers.actor import ActorWorker
from marl_server.workers.pool import Pool

_SERVICES = [f"marl.v1.{name}Service" for name in ("Env", "Match", "Replay", "Tournament")]
_CALL_BYTES = 4 << 20  # gRPC's usual most. A larger message comes in parts.
_DRAIN_SECONDS = 2.0


class Listener:
    """Make it, open, bind, start and stop it on one event loop."""

    def __init__(self, options: Options) -> None:
        # Never undone: or the thread that drops the last server closes the poller under the loop.
        grpc.aio.init_grpc_aio()
        self._options, factories, limits = options, options.factories, options.limits
        self._pool = Pool(limits, ActorWorker.start) if options.ray else Pool(limits)
        self._tables = tables = Tables(limits)
        self._data = AsyncExitStack()
        self._matches = matches = Matches(self._pool, tables, factories)
        self._tournaments = Tournaments(self._pool, factories, options.data)
        gate = Gate(options.token, matches, self._tournaments, limits)
        self.holdings = Holdings(self._pool, tables, matches, self._tournaments, gate)
        self._server = server = grpc.aio.server(interceptors=[gate], options=_transport(limits))
        self._health = health.aio.HealthServicer()
        env_pb2_grpc.add_EnvServiceServicer_to_server(EnvService(self._pool, factories), server)
        match_pb2_grpc.add_MatchServiceServicer_to_server(
            MatchService(matches, gate, limits), server
        )
        replay_pb2_grpc.add_ReplayServiceServicer_to_server(
            ReplayService(tables, gate, limits), server
        )
        tournament_pb2_grpc.add_TournamentServiceServicer_to_server(
            TournamentService(self._tournaments), server
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server, Symbols())

    async def open(self) -> None:
        """Take up what the data folder holds. Once this has returned, `stop` must be called."""
        if folder := self._options.data:
            await self._data.enter_async_context(kept_in(folder, self._tables, self._tournaments))
        self._reclaiming = asyncio.create_task(self._matches.reclaim())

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

    async def stop(self) -> None:
        self._reclaiming.cancel()
        await self._health.enter_graceful_shutdown()
        await self._tournaments.close()
        await self._matches.close()
        await self._server.stop(_DRAIN_SECONDS)
        await self._pool.close()
        await self._data.aclose()  # Last, to save every row that was acknowledged. It may raise.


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
