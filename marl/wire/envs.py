"""Envs and their descriptions to and from messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from marl.description import Api, EnvDescription, Names, Seat
from marl.errors import InputError
from marl.v1 import env_pb2 as pb
from marl.wire.spaces import decode_space, encode_leaves, encode_space


def encode_env(id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> pb.Env:
    def plain(value: object) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise InputError(f"the env argument {value!r} cannot be written as JSON")

    text = json.dumps(dict(kwargs), default=plain)
    return pb.Env(id=id, kwargs_json=text, max_episode_steps=max_episode_steps or 0)


def encode_described(env: EnvDescription) -> pb.Env:
    """The env that has this description."""
    return encode_env(env.id, env.kwargs, env.max_episode_steps)


def decode_kwargs(env: pb.Env) -> dict[str, Any]:
    try:
        kwargs = json.loads(env.kwargs_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"kwargs_json is not JSON: {error}") from None
    if not isinstance(kwargs, dict):
        raise InputError("kwargs_json must be a JSON object")
    return kwargs


def encode_api(api: Api) -> pb.Api.ValueType:
    return pb.Api.Value(f"API_{api.upper()}")


def decode_api(code: pb.Api.ValueType) -> Api:
    return cast(Api, pb.Api.Name(code).removeprefix("API_").lower())


def encode_groups(groups: Iterable[Iterable[str]]) -> list[pb.SeatNames]:
    return [pb.SeatNames(names=group) for group in groups]


def decode_groups(messages: Iterable[pb.SeatNames]) -> tuple[Names, ...]:
    return tuple(tuple(message.names) for message in messages)


def encode_seat(seat: Seat) -> pb.Seat:
    return pb.Seat(
        name=seat.name,
        index=seat.index,
        observation_space=encode_space(seat.observation_space),
        action_space=encode_space(seat.action_space),
        observation_leaves=encode_leaves(seat.observation_space),
        action_leaves=encode_leaves(seat.action_space),
        masked=seat.masked,
        advisory_mask=seat.advisory_mask,
        action_names=seat.action_names,
    )


def decode_seats(messages: Iterable[pb.Seat]) -> dict[str, Seat]:
    return {
        seat.name: Seat(
            seat.name,
            seat.index,
            decode_space(seat.observation_space),
            decode_space(seat.action_space),
            seat.masked,
            seat.advisory_mask,
            tuple(seat.action_names),
        )
        for seat in messages
    }


def encode_description(env: EnvDescription) -> pb.EnvDescription:
    return pb.EnvDescription(
        env=encode_described(env),
        api=encode_api(env.api),
        seats=map(encode_seat, env.seats.values()),
        roles=encode_groups(env.roles),
        sides=encode_groups(env.sides),
        sides_known=env.sides_known,
        hides_information=env.hides_information,
        state_space=None if env.state_space is None else encode_space(env.state_space),
        fast=env.fast,
        has_time_limit=env.has_time_limit,
        batched=env.batched,
        weak_seeds=env.weak_seeds,
        max_copies=env.max_copies or 0,
    )


def decode_description(message: pb.EnvDescription) -> EnvDescription:
    return EnvDescription(
        id=message.env.id,
        kwargs=decode_kwargs(message.env),
        api=decode_api(message.api),
        seats=decode_seats(message.seats),
        roles=decode_groups(message.roles),
        sides=decode_groups(message.sides),
        sides_known=message.sides_known,
        hides_information=message.hides_information,
        state_space=decode_space(message.state_space) if message.HasField("state_space") else None,
        fast=message.fast,
        max_episode_steps=message.env.max_episode_steps or None,
        has_time_limit=message.has_time_limit,
        batched=message.batched,
        weak_seeds=message.weak_seeds,
        max_copies=message.max_copies or None,
    )
