"""`SimulatorService`: see simulator.proto."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from marl.errors import InputError
from marl.v1 import simulator_pb2 as pb
from marl.v1.simulator_pb2_grpc import SimulatorServiceServicer
from marl.wire import parts
from marl_server.rpc.interceptor import AccessInterceptor, Context
from marl_server.state import ServerState


class SimulatorService(SimulatorServiceServicer):
    def __init__(self, state: ServerState, access: AccessInterceptor) -> None:
        self._simulators, self._limits, self._access = state.pool.simulators, state.limits, access

    async def Simulate(
        self, request_iterator: AsyncIterator[pb.SimulateRequest], context: Context
    ) -> AsyncIterator[Any]:
        if ticket := self._access.simulator_ticket(context):
            ticket.has_called = True
        first = await anext(requests := self._whole(request_iterator), pb.SimulateRequest())
        if not ticket:
            raise InputError("a simulator needs the ticket of its env, which `marl serve` shows")
        simulator = self._simulators.connect(ticket, first)
        async with aclosing(simulator.commands(requests)) as commands:
            async for command in commands:
                for part in parts.serialise(command):
                    yield part

    async def _whole(
        self, messages: AsyncIterator[pb.SimulateRequest]
    ) -> AsyncIterator[pb.SimulateRequest]:
        joiner = parts.Joiner[pb.SimulateRequest](self._limits.require_message)
        async for message in messages:
            if (request := joiner.add(message)) is not None:
                yield request
