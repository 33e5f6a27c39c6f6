"""`connect`, and the `Client` through which a program uses a server."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from marl.agent import Agent
from marl.description import Api
from marl.errors import InputError
from marl.system import addresses
from marl.v1.play_pb2 import Join
from marl.wire.envs import encode_env, encode_groups
from marl_client import private, tables
from marl_client.agents import as_builder
from marl_client.connection import Connection
from marl_client.play import play
from marl_client.seats import SeatEnv, SeatStream, SeatVectorEnv
from marl_client.services import MatchClient, match_settings
from marl_client.stream import ReconnectingStream


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> "Client":
    """Connect to HOST:PORT, by default MARL_SERVER or 127.0.0.1:50051.

    `token` is the operator's or a ticket, by default MARL_TOKEN. With `tls_ca`, by default
    MARL_TLS_CA, the connection is TLS, and that PEM file must vouch for the server.
    """
    return Client(open_connection(address, token, tls_ca))


def open_connection(
    address: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None = None
) -> Connection:
    address = address or os.environ.get("MARL_SERVER") or addresses.DEFAULT
    ca = tls_ca or os.environ.get("MARL_TLS_CA")
    token = token or os.environ.get("MARL_TOKEN")
    return Connection(address, token, Path(ca).expanduser().absolute() if ca else None)


class Client:
    """A connection to a server, from `connect`. Threads may share it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def make(self, api: Api, id: str, /, **kwargs: Any) -> Any:
        """A private env on the server, as a drop-in for `pettingzoo.make` or `gymnasium.make`.

        `api` is "aec", "parallel" or "gymnasium". A copy or a pickle of the env is a new one.
        """
        return private.make(self._connection, api, id, kwargs)

    def create_match(
        self,
        env: str,
        *,
        name: str,
        kwargs: Mapping[str, Any] | None = None,
        copies: int = 1,
        workers: int | None = None,
        seed: int = 0,
        steps: int | None = None,
        episodes: int | None = None,
        teams: Iterable[str | Iterable[str]] = (),
        training: bool = True,
        grant_info: bool = False,
        grant_state: bool = False,
        no_fast: bool = False,
        pipeline: bool = False,
        grace: float | None = None,
    ) -> None:
        """Create a match, which begins when all its seats are taken.

        It lasts for `steps` over all copies, or for `episodes`, or until a player leaves. Each of
        `teams` is a glob or a list of seats; by default a team is one role on one side. The grants
        add `info` and `state` to every player's rows. `no_fast` always steps the upstream env.
        With `pipeline`, half the copies step while the players act on the others. A player that
        drops has `grace` seconds, by default 30, to rejoin.
        """
        settings = match_settings(
            name=name,
            env=encode_env(env, kwargs or {}),
            copies=copies,
            workers=workers,
            seed=seed,
            steps=steps,
            episodes=episodes,
            teams=encode_groups(map(as_list, as_list(teams))),
            training=training,
            grant_info=grant_info,
            grant_state=grant_state,
            no_fast=no_fast,
            pipeline=pipeline,
            grace_seconds=grace,
        )
        MatchClient(self._connection).create(settings)

    def delete_match(self, name: str) -> None:
        """End a match if it is still going, and free its name and its tables."""
        MatchClient(self._connection).delete(name)

    def play(
        self,
        agent: type[Agent] | Callable[[Any, Any], Any],
        match: str | None = None,
        seat: str | Iterable[str] = (),
        *,
        ticket: str | None = None,
        device: str = "cpu",
        settings: Mapping[str, Any] | None = None,
    ) -> Agent | None:
        """Play until the match has reached its budget, and return the agent as it then is.

        `agent` is a `marl.Agent` class, or a function `act(observation, mask)`. It takes the seats
        of `match` that match the globs in `seat`, by default all that are free; or, with no
        `match`, those of `ticket` or MARL_TICKET. Raises `ArenaError` if the match ends early.
        A tournament's ticket plays all its matches, each with a new agent, and there may be none.
        """
        build = as_builder(agent)
        stream, join = open_stream(self._connection, match, as_list(seat), ticket)
        about = {"agent": getattr(agent, "__name__", ""), "device": device, "pid": str(os.getpid())}
        return play(stream, join, build, device=device, settings=settings or {}, about=about)

    def seat(self, match: str, seat: str) -> SeatEnv:
        """One seat of a match of one copy, as a `gymnasium.Env` with `action_masks()`."""
        return SeatEnv(self._open_seat(match, seat, whole=False))

    def seat_vector(self, match: str, seat: str) -> SeatVectorEnv:
        """One seat in every copy of a match, as a Gymnasium `VectorEnv` with `action_masks()`."""
        return SeatVectorEnv(self._open_seat(match, seat, whole=True))

    def _open_seat(self, match: str, seat: str, *, whole: bool) -> SeatStream:
        stream, join = open_stream(self._connection, match, [seat], None)
        join.whole = whole
        return SeatStream(self._connection, stream, join)

    def create_table(
        self, name: str, capacity: int, *, priority_exponent: float = 0.0
    ) -> tables.Table:
        """A table for experience of your own. The first rows that it is given fix its columns."""
        return tables.create_table(self._connection, name, capacity, priority_exponent)

    def table(self, name: str) -> tables.Table:
        """Open a table. A team's is named MATCH/SEAT, after its first seat."""
        return tables.open_table(self._connection, name)

    def close(self) -> None:
        self._connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_stream(
    connection: Connection, match: str | None, seats: list[str], ticket: str | None
) -> tuple[ReconnectingStream, Join]:
    """A new `Play` stream, and the Join to send on it."""
    ticket = ticket or (None if match else os.environ.get("MARL_TICKET"))
    if not (match or ticket):
        raise InputError("say where to play: name a match, or give a ticket")
    return ReconnectingStream(connection, ticket), Join(match=match or "", seats=seats)


def as_list(one_or_many: str | Iterable[Any]) -> list[Any]:
    return [one_or_many] if isinstance(one_or_many, str) else list(one_or_many)
