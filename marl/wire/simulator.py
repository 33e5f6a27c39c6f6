"""A `BatchedEnv`'s declaration and time steps to and from messages. See simulator.proto."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marl.batch import Array
from marl.envs.action_names import action_names
from marl.envs.batched import BatchedEnv, TimeStep
from marl.errors import InputError
from marl.v1 import simulator_pb2 as pb
from marl.wire.envs import encode_groups
from marl.wire.spaces import decode_batch, encode_space, write_batch
from marl.wire.tensors import decode_tensor, decode_tensors, write_tensor


def encode_declaration(env: BatchedEnv, masked: Collection[str]) -> pb.Declaration:
    named = action_names(env.metadata, {a: env.action_spaces[a] for a in env.possible_agents})
    agents = [
        pb.Declaration.Agent(
            name=agent,
            observation_space=encode_space(env.observation_spaces[agent]),
            action_space=encode_space(env.action_spaces[agent]),
            masked=agent in masked,
            action_names=named.get(agent),
        )
        for agent in env.possible_agents
    ]
    return pb.Declaration(
        agents=agents,
        copies=env.num_envs,
        sides=encode_groups(map(str, side) for side in env.metadata.get("sides") or ()),
        state_space=None if env.state_space is None else encode_space(env.state_space),
        turn_based=env.turn_based,
        partial_steps=env.partial_steps,
        weak_seeds=env.weak_seeds,
        has_time_limit=env.has_time_limit,
        perfect_information=not env.hides_information,
        advisory_mask=bool(env.metadata.get("advisory_mask")),
        render_fps=env.metadata.get("render_fps") or 0,
    )


def write_time_step(message: pb.TimeStep, step: TimeStep | None, env: BatchedEnv) -> None:
    """Most faults are left for the server to find."""
    if step is None:
        message.deferred = True
        return
    if not (isinstance(step, TimeStep) and isinstance(step.observations, Mapping)):
        raise InputError("reset() and step() must return a marl.TimeStep, with dicts by agent")
    if missing := [agent for agent in env.possible_agents if agent not in step.observations]:
        raise InputError(f"`observations` lacks the agent {missing[0]}")
    by_agent: dict[str, Any] = {"reward": step.rewards, "mask": step.masks, "acting": step.acting}
    for name in ("terminated", "truncated"):
        if isinstance(flags := getattr(step, name), Mapping):
            by_agent[name] = flags
        elif flags is not None:
            write_tensor(getattr(message, name), np.asarray(flags))
    for agent in env.possible_agents:
        own = message.agents.add()
        write_batch(own.observation, env.observation_spaces[agent], step.observations[agent])
        for name, values in by_agent.items():
            if isinstance(values, Mapping) and agent in values:
                write_tensor(getattr(own, name), np.asarray(values[agent]))
        for name, values in (step.infos or {}).get(agent, {}).items():
            if (array := np.asarray(values)).dtype.kind in "biuf":
                write_tensor(own.info[str(name)], array)
    if env.with_state and env.state_space is not None:
        write_batch(message.state, env.state_space, step.state)


def decode_time_step(message: pb.TimeStep, env: BatchedEnv, rows: int) -> TimeStep | None:
    if message.deferred:
        return None
    if (given := len(message.agents)) != (declared := len(env.possible_agents)):
        raise InputError(f"a time step has {given} agents, but {declared} were declared")
    agents = dict(zip(env.possible_agents, message.agents, strict=True))

    def column(name: Any) -> dict[str, Array] | None:
        given = {a: decode_tensor(getattr(m, name)) for a, m in agents.items() if m.HasField(name)}
        return given or None

    def ending(name: Any) -> Array | dict[str, Array] | None:
        shared = decode_tensor(getattr(message, name)) if message.HasField(name) else None
        if (own := column(name)) is None:
            return shared
        shared = np.zeros(rows, bool) if shared is None else shared
        if any(flags.shape != (rows,) for flags in (shared, *own.values())):
            raise InputError(f"`{name}` must have the shape ({rows},): a row for each copy")
        return {agent: np.logical_or(shared, own.get(agent, False)) for agent in agents}

    space = env.state_space if env.with_state else None
    return TimeStep(
        {a: decode_batch(m.observation, env.observation_spaces[a]) for a, m in agents.items()},
        column("reward"),
        ending("terminated"),
        ending("truncated"),
        masks=column("mask"),
        acting=column("acting"),
        state=None if space is None else decode_batch(message.state, space),
        infos={agent: decode_tensors(own.info) for agent, own in agents.items() if own.info},
    )
