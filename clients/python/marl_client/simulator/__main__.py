"""The command, and its side of simulator.proto."""

import argparse
import json
import os
import queue
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.families import family_of
from marl.envs.vector import as_batched, copies_parameter
from marl.errors import ArenaError, InputError
from marl.system import references
from marl.v1 import simulator_pb2 as pb
from marl.v1.simulator_pb2_grpc import SimulatorServiceStub
from marl.wire.parts import Joiner, split
from marl.wire.simulator import encode_declaration, write_time_step
from marl.wire.spaces import decode_batch
from marl.wire.tensors import write_tensor
from marl_client.client import open_connection
from marl_client.command import connection_flags, run_command, typed_value
from marl_client.connection import Connection, bearer
from marl_client.simulator.serial import SerialEnv


def main() -> None:
    flags = _parser().parse_args()
    if not (ticket := flags.ticket or os.environ.get("MARL_TICKET")):
        raise InputError("give --ticket: `marl serve --env NAME=remote` shows it")
    copies = int(os.environ.get("MARL_COPIES", 1)) if flags.copies is None else flags.copies
    if copies < 1:
        raise InputError("--copies must be at least 1")
    kwargs = dict(map(_argument, flags.kw)) | json.loads(os.environ.get("MARL_KWARGS", "{}"))
    connection = open_connection(flags.server, None, flags.tls_ca)
    build = partial(_build, flags.env, copies, kwargs)
    with connection.channel, closing(_Simulation(build)) as simulation:
        _serve(connection, ticket, simulation)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m marl_client.simulator",
        description="Serve a PettingZoo, Gymnasium or batched env to a server.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "env", metavar="ENV", help="MODULE:FACTORY, file.py:FACTORY, or an id such as vmas/balance."
    )
    add("--kw", metavar="KEY=VALUE", action="append", default=[], help="An argument of the env.")
    add("--copies", metavar="N", type=int, help="How many to hold; by default MARL_COPIES, or 1.")
    connection_flags(parser)
    return parser


def _argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"--kw {text!r} must have the form KEY=VALUE")
    return key, typed_value(value)


def _build(name: str, copies: int, kwargs: dict[str, Any]) -> BatchedEnv:
    family = None if ":" in name else family_of(name)
    make = partial(family.factory(name) if family else references.load(name), **kwargs)
    if not copies_parameter(make):
        return SerialEnv(make, copies)
    return as_batched(make(num_envs=copies)) or SerialEnv(partial(make, num_envs=1), copies)


class _Simulation:
    """Answers commands. An exception becomes a `failure`, and the env is then built anew."""

    def __init__(self, build: Callable[[], BatchedEnv]) -> None:
        self._build = build
        self._env: BatchedEnv | None = None

    def answer(self, command: pb.SimulateResponse | None) -> pb.SimulateRequest:
        """With no command, the declaration."""
        try:
            self._env = env = self._env or self._build()
            return _declare(env) if command is None else _obey(env, command)
        except Exception as error:
            with suppress(Exception):  # The first error is the one to report.
                self.close()
            is_ours = isinstance(error, ApiViolation | ArenaError)
            text = str(error) if is_ours else references.users_traceback(error)
            return pb.SimulateRequest(failure=text.encode(errors="replace").decode())

    def close(self) -> None:
        env, self._env = self._env, None
        if env:
            env.close()


def _declare(env: BatchedEnv) -> pb.SimulateRequest:
    """Only a reset shows which agents have masks."""
    first = env.reset(*[np.arange(env.num_envs)] * 2)
    if not isinstance(first, TimeStep):
        raise ApiViolation(f"reset() must return a marl.TimeStep, not a {type(first).__name__}")
    return pb.SimulateRequest(declaration=encode_declaration(env, first.masks or ()))


def _obey(env: BatchedEnv, command: pb.SimulateResponse) -> pb.SimulateRequest:
    answer = pb.SimulateRequest()
    if command.HasField("render"):
        answer.picture.SetInParent()
        if (picture := env.render(command.render.copy)) is not None:
            write_tensor(answer.picture, picture)
        return answer
    if command.HasField("reset"):
        reset = command.reset
        env.with_state = reset.with_state
        shown = env.reset(np.array(reset.copies[:]), np.array(reset.seeds[:]))
    else:
        step, copies = command.step, np.array(command.step.copies[:])
        env.with_state = step.with_state
        actions = {
            agent: decode_batch(own.leaves, env.action_spaces[agent])
            for agent, own in zip(env.possible_agents, step.agents, strict=True)
        }
        shown = env.step_copies(copies, actions) if env.partial_steps else env.step(actions)
    write_time_step(answer.time_step, shown, env)
    return answer


def _serve(connection: Connection, ticket: str, simulation: _Simulation) -> None:
    """Until the server has no more use for it. The call comes first, since building may be slow."""
    answers: queue.SimpleQueue[pb.SimulateRequest | None] = queue.SimpleQueue()
    stub = SimulatorServiceStub(connection.channel)
    call = stub.Simulate(iter(answers.get, None), metadata=bearer(ticket))

    def commands() -> Iterator[pb.SimulateResponse | None]:
        yield None
        joiner = Joiner[pb.SimulateResponse]()
        yield from (whole for message in call if (whole := joiner.add(message)) is not None)

    try:
        with connection.errors():
            for command in commands():
                for part in split(simulation.answer(command)):
                    answers.put(part)
    finally:
        answers.put(None)


if __name__ == "__main__":
    sys.exit(run_command(main))
