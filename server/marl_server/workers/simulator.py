"""A simulator in another process, as a `BatchedEnv` and as a worker. See simulator.proto.

The env's code runs in its own process. Our code for its copies runs on a thread of the server.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from marl import spaces
from marl.batch import Array, Batch
from marl.envs.adapters import ApiViolation
from marl.envs.batched import BatchedEnv, TimeStep
from marl.envs.masks import observes_mask
from marl.errors import ArenaError, InputError, LimitError
from marl.spaces import Space
from marl.v1 import simulator_pb2 as pb
from marl.v1 import space_pb2
from marl.wire.envs import decode_groups
from marl.wire.simulator import decode_time_step
from marl.wire.spaces import decode_space, write_batch
from marl.wire.tensors import decode_tensor
from marl_server.envs.interface import EnvConfig
from marl_server.limits import Limits
from marl_server.sessions.timers import timeout
from marl_server.workers.worker import WorkerLostError


class RemoteBatchedEnv(BatchedEnv):
    def __init__(
        self,
        declared: pb.Declaration,
        limits: Limits,
        ask: Callable[[pb.SimulateResponse], pb.SimulateRequest],
    ) -> None:
        """`ask` sends a command, and waits for its answer."""
        self.declared, self._ask, self.num_envs = declared, ask, declared.copies
        if not declared.copies:
            raise InputError("a simulator must declare at least one copy")
        limits.require("copies", declared.copies, f"its {declared.copies:,} copies are")
        limits.require("env_count", len(declared.agents), "its number of agents is")
        agents = {agent.name: agent for agent in declared.agents}
        self.possible_agents = [agent.name for agent in declared.agents]

        def space(message: space_pb2.Space, what: str) -> Space:
            limits.require_message(declared.copies * _numbers_in(message))
            try:
                return decode_space(message)
            except (AssertionError, InputError, TypeError, ValueError) as error:
                raise InputError(f"the space of {what} is not valid: {error}") from None

        self.observation_spaces = {
            name: space(agent.observation_space, f"{name}'s observation")
            for name, agent in agents.items()
        }
        self.action_spaces = {
            name: space(agent.action_space, f"{name}'s action") for name, agent in agents.items()
        }
        if declared.HasField("state_space"):
            self.state_space = space(declared.state_space, "the state")
        self.masked = {
            name
            for name, agent in agents.items()
            if agent.masked and spaces.mask_size(self.action_spaces[name])
        }
        self.turn_based, self.weak_seeds = declared.turn_based, declared.weak_seeds
        self.has_time_limit = declared.has_time_limit
        self.hides_information = not declared.perfect_information
        self.metadata = {
            "sides": decode_groups(declared.sides) or None,
            "action_names": {n: [*a.action_names] for n, a in agents.items() if a.action_names},
            "advisory_mask": declared.advisory_mask,
            "render_fps": declared.render_fps if 0 < declared.render_fps < math.inf else None,
        }

    @property
    def partial_steps(self) -> bool:
        return self.declared.partial_steps

    def require_like(self, other: "RemoteBatchedEnv", id: str) -> None:
        for name in pb.Declaration.DESCRIPTOR.fields_by_name:
            if name != "copies" and getattr(self.declared, name) != getattr(other.declared, name):
                raise InputError(f"env {id!r}: its simulators differ in their `{name}`")

    def reset(self, copies: Array, seeds: Array) -> TimeStep | None:
        reset = pb.SimulateResponse.Reset(
            copies=copies.tolist(), seeds=seeds.tolist(), with_state=self.with_state
        )
        return self._time_step(pb.SimulateResponse(reset=reset), len(copies))

    def step(self, actions: Mapping[str, Batch]) -> TimeStep:
        return self.step_copies(np.arange(self.num_envs), actions)

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        command = pb.SimulateResponse()
        command.step.copies.extend(copies.tolist())
        command.step.with_state = self.with_state
        for agent in self.possible_agents:
            write_batch(command.step.agents.add().leaves, self.action_spaces[agent], actions[agent])
        if (step := self._time_step(command, len(copies))) is None:
            raise ApiViolation("only a reset can be `deferred`")
        return step

    def render(self, copy: int) -> Array | None:
        command = pb.SimulateResponse(render=pb.SimulateResponse.Render(copy=copy))
        picture = self._answer(command, "picture").picture
        return decode_tensor(picture) if picture.dtype else None

    def _time_step(self, command: pb.SimulateResponse, rows: int) -> TimeStep | None:
        message = self._answer(command, "time_step").time_step
        try:
            step = decode_time_step(message, self, rows)
        except InputError as error:
            raise ApiViolation(str(error)) from None
        for agent in self.masked ^ (step.masks or {}).keys() if step else ():
            if not observes_mask(self.observation_spaces[agent]):
                raise ApiViolation(f"{agent} must have a mask if, and only if, it is `masked`")
        return step

    def _answer(self, command: pb.SimulateResponse, expected: str) -> pb.SimulateRequest:
        answer = self._ask(command)
        if (kind := answer.WhichOneof("body")) == "failure":
            raise ArenaError(f"its simulator failed:\n{answer.failure}")
        if kind != expected:
            asked = command.WhichOneof("body")
            raise ApiViolation(f"`{asked}` must be answered by a `{expected}`, not by `{kind}`")
        return answer


def _numbers_in(space: space_pb2.Space) -> int:
    parts = (*space.dict.spaces, *space.tuple.spaces)
    own = math.prod(space.box.shape) * math.prod(space.multi_binary.shape) + space.text.max_length
    return own + max(space.discrete.n, 0) // 1024 + sum(map(_numbers_in, parts))


class Simulator:
    """Implements `Worker` for one simulator's stream."""

    _result: asyncio.Future[Any]

    def __init__(
        self, declared: pb.Declaration, limits: Limits, on_lost: Callable[["Simulator"], None]
    ) -> None:
        self.env = RemoteBatchedEnv(declared, limits, self._ask)
        self.copies = self.env.num_envs
        self.fault: ArenaError | None = None
        """Why it was dropped, if that was its own doing."""
        self._on_lost, self._loop = on_lost, asyncio.get_running_loop()
        self._commands = asyncio.Queue[pb.SimulateResponse | None]()
        self._answer: Future[pb.SimulateRequest] | None = None
        self._thread = ThreadPoolExecutor(1, "marl-simulator")
        self._host: object = None
        self._busy = self._lost = False
        self._called_at = 0.0

    @property
    def idle(self) -> bool:
        return not (self._busy or self._lost)

    def send(self, method: str, *arguments: object) -> None:
        self._busy, self._called_at = True, time.monotonic()
        if not self._lost:
            self._result = self._loop.run_in_executor(self._thread, self._call, method, arguments)
            self._result.add_done_callback(asyncio.Future.exception)  # It may never be awaited.

    async def receive(self, seconds: float) -> Any:
        try:
            if not self._lost:
                async with timeout(self._called_at + seconds - time.monotonic()):
                    await asyncio.wait([self._result])
        except TimeoutError:
            self.drop(LimitError(f"the simulator gave no answer in {seconds:g} s"))
            raise TimeoutError(str(self.fault)) from None
        if self._lost:
            raise WorkerLostError(str(self.fault or "the simulator was let go"))
        self._busy = False
        if (error := self._result.exception()) and isinstance(error.__cause__, ApiViolation):
            self.drop(InputError(str(error)))
        return self._result.result()

    def kill(self) -> None:
        self.drop(None)

    def drop(self, fault: ArenaError | None) -> None:
        """End its stream, with this error."""
        if not self._lost:
            self._lost, self.fault = True, fault
            self._commands.put_nowait(None)
            self._fail_answer()
            self._thread.shutdown(wait=False)
            self._on_lost(self)

    async def commands(
        self, answers: AsyncIterator[pb.SimulateRequest]
    ) -> AsyncGenerator[pb.SimulateResponse, None]:
        """All that it is to be sent. Raises the fault for which it is dropped."""
        listening = asyncio.create_task(self._listen(answers))
        try:
            while command := await self._commands.get():
                yield command
            if self.fault:
                raise self.fault
        finally:
            listening.cancel()
            self.drop(ArenaError("the env's simulator died, or hung up"))

    async def _listen(self, answers: AsyncIterator[pb.SimulateRequest]) -> None:
        try:
            async for answer in answers:
                awaited, self._answer = self._answer, None
                if awaited is None:
                    raise InputError("a simulator must send one message for each command, no more")
                awaited.set_result(answer)
        except ArenaError as error:
            self.drop(error)
        finally:
            self.drop(ArenaError("the env's simulator died, or hung up"))

    def _call(self, method: str, arguments: tuple[object, ...]) -> Any:
        from marl_server.workers.host import EnvHost  # It imports PettingZoo, which is slow.

        def with_env(config: EnvConfig) -> EnvConfig:
            return replace(config, factories={config.id: lambda num_envs, **_: self.env})

        self._host = self._host or EnvHost()
        given = (with_env(each) if isinstance(each, EnvConfig) else each for each in arguments)
        return getattr(self._host, method)(*given)

    def _ask(self, command: pb.SimulateResponse) -> pb.SimulateRequest:
        answer = Future[pb.SimulateRequest]()

        def enqueue() -> None:
            self._answer = answer
            self._commands.put_nowait(command)
            if self._lost:
                self._fail_answer()

        self._loop.call_soon_threadsafe(enqueue)
        return answer.result()

    def _fail_answer(self) -> None:
        if self._answer:
            with suppress(InvalidStateError):
                self._answer.set_exception(ArenaError("its simulator is gone"))
