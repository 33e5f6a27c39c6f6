"""Lists envs, describes one, and opens copies or a renderer of one.

Importing this imports PettingZoo and pygame, and calling it runs envs, so only workers do.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from marl.description import Api, EnvDescription
from marl.errors import ArenaError
from marl_server.envs.adapters import EnvAdapter
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.description import examine
from marl_server.envs.fast import comparison
from marl_server.envs.fast.forms import fast_rules, untested_versions
from marl_server.envs.fast.vectorised import VectorisedCopies
from marl_server.envs.interface import (
    EnvConfig,
    EnvCopies,
    EpisodeSchedule,
    random_actions,
)
from marl_server.envs.registry import all_entries, find
from marl_server.envs.renderer import Renderer
from marl_server.envs.serial import SerialCopies


def list_envs(factories: Mapping[str, str]) -> list[tuple[str, Api, str]]:
    """Every id in order, with its api and what must be installed before it can be hosted.

    No upstream env is built. The operator's own are, since only that shows their api.
    """
    listed = {id: (entry.api, entry.needs) for id, entry in all_entries().items() if entry.api}
    listed |= {id: _list_factory(EnvConfig(id, factories=factories)) for id in factories}
    return [(id, *listed[id]) for id in sorted(listed)]


def _list_factory(config: EnvConfig) -> tuple[Api, str]:
    try:
        return examine(EnvBuilder.of(config), config)[0].api, ""
    except ArenaError:
        return "parallel", "arguments or a repair: describe it to see which"


def describe(config: EnvConfig) -> EnvDescription:
    """Its `kwargs` build the same env upstream, and may be given again in a config."""
    builder = EnvBuilder.of(config)
    description, agents = examine(builder, config)
    if builder.entry.upstream and config.kwargs:
        # Upstream stores many arguments unchecked, and stumbles over them only in its first step.
        once = EpisodeSchedule(seed=0, stride=1, first=np.zeros(1, np.int64), episodes=1)
        with (
            builder.first_use(),
            closing(SerialCopies(builder, description, agents, once)) as copies,
        ):
            _take_one_step(copies, description)
    fast = config.fast and fast_rules(builder) is not None and not _fast_form_fault(config)
    return replace(description, fast=fast)


def _take_one_step(copies: EnvCopies, env: EnvDescription) -> None:
    try:
        copies.step(random_actions(env, copies.start(), np.random.default_rng(0)))
    except ArenaError as error:
        raise error.__cause__ or error from None


def open_copies(config: EnvConfig, schedule: EpisodeSchedule) -> EnvCopies:
    builder = EnvBuilder.of(config)
    description, agents = examine(builder, config)
    grants = {"grant_info": config.grant_info, "grant_state": config.grant_state}
    rules = fast_rules(builder) if config.fast else None
    fault = rules and _fast_form_fault(config)
    if rules and not fault:
        return VectorisedCopies(rules, description, schedule, **grants)
    copies = SerialCopies(
        builder,
        description,
        agents,
        schedule,
        voids=config.voids,
        diagnoses=config.diagnoses,
        **grants,
    )
    if fault:
        copies.warn("fast form", fault)
    return copies


def _fast_form_fault(config: EnvConfig) -> str | None:
    """Why the env's fast form cannot stand in for the version that is installed."""
    if not (versions := untested_versions()):
        return None
    difference = _compare_with_upstream(config.id, json.dumps(config.kwargs), versions)
    return difference and (
        f"its fast form does not match {versions}: {difference}. "
        "The upstream env is stepped instead, which is much slower."
    )


@cache
def _compare_with_upstream(id: str, kwargs_json: str, versions: str) -> str | None:
    builder = EnvBuilder.of(config := EnvConfig(id, json.loads(kwargs_json)))
    env, agents = examine(builder, config)
    rules, schedule = fast_rules(builder), comparison.SCHEDULE
    assert rules
    return comparison.first_difference(
        env,
        VectorisedCopies(rules, env, schedule, grant_state=True),
        SerialCopies(builder, env, agents, schedule, grant_state=True),
    )


def open_renderer(env: EnvDescription, factories: Mapping[str, str]) -> Renderer:
    def build(kwargs: Mapping[str, Any]) -> EnvAdapter:
        builder = EnvBuilder.of(EnvConfig(env.id, kwargs, factories))
        with builder.first_use():
            return builder.build()

    return Renderer(env, build, rebuild=find(env.id, factories).facts.rebuild, seeds_globals=True)
