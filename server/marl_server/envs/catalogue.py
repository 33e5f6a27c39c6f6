"""Lists envs, describes one, and opens copies or a renderer of one.

Calling it runs envs, so only workers do, and the threads that stand for simulators.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from marl.description import Api, EnvDescription
from marl.envs.adapters import EnvAdapter
from marl.envs.batched import BatchedEnv
from marl.errors import ArenaError
from marl_server.envs.batched import BatchedCopies
from marl_server.envs.builder import EnvBuilder
from marl_server.envs.description import describe_batched, examine
from marl_server.envs.fast import comparison
from marl_server.envs.fast.forms import fast_rules, untested_versions
from marl_server.envs.fast.rules import fast_copies
from marl_server.envs.interface import (
    EnvConfig,
    EnvCopies,
    EpisodeSchedule,
    Factories,
    random_actions,
)
from marl_server.envs.registry import all_entries, family_ids, find
from marl_server.envs.renderer import Renderer
from marl_server.envs.serial import SerialCopies
from marl_server.envs.time_steps import CheckingReader

_TRIAL_COPIES = 3


def list_envs(factories: Mapping[str, str]) -> list[tuple[str, Api, str]]:
    """Every id in order, with its api and what must be installed before it can be hosted.

    No upstream env is built. The operator's own are, since only that shows their api.
    """
    listed = {id: (entry.api, entry.needs) for id, entry in all_entries().items() if entry.api}
    listed |= {id: (api, needs) for id, api, needs in family_ids()}
    listed |= {id: _list_factory(EnvConfig(id, factories=factories)) for id in factories}
    return [(id, *listed[id]) for id in sorted(listed)]


def _list_factory(config: EnvConfig) -> tuple[Api, str]:
    try:
        return describe(config).api, ""
    except ArenaError:
        return "parallel", "arguments or a repair: describe it to see which"


def describe(config: EnvConfig) -> EnvDescription:
    """Its `kwargs` build the same env upstream, and may be given again in a config."""
    builder = EnvBuilder.of(config)
    with builder.first_use():
        if env := builder.make_batched(_TRIAL_COPIES):
            with closing(env):
                return _describe_batched(env, config, takes_a_step=not builder.entry.upstream)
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


def _describe_batched(env: BatchedEnv, config: EnvConfig, *, takes_a_step: bool) -> EnvDescription:
    describe_batched(env, config, masked=())  # Before its spaces are relied on.
    copies = np.arange(env.num_envs)
    first: Any = env.reset(copies, copies)
    masks = CheckingReader(env, {}, with_state=True).read(first, copies, is_first=True).masks
    description = describe_batched(env, config, masked=masks)
    if takes_a_step:
        schedule = EpisodeSchedule(0, len(copies), copies)
        _take_one_step(BatchedCopies(env, replace(config, grant_state=True), schedule), description)
    return description


def _take_one_step(copies: EnvCopies, env: EnvDescription) -> None:
    try:
        copies.step(random_actions(env, copies.start(), np.random.default_rng(0)))
    except ArenaError as error:
        raise error.__cause__ or error from None


def open_copies(config: EnvConfig, schedule: EpisodeSchedule) -> EnvCopies:
    builder = EnvBuilder.of(config)
    with builder.first_use():
        if env := builder.make_batched(len(schedule.first)):
            return BatchedCopies(env, config, schedule)
    description, agents = examine(builder, config)
    rules = fast_rules(builder) if config.fast else None
    fault = rules and _fast_form_fault(config)
    if rules and not fault:
        return fast_copies(rules, description, config, schedule)
    copies = SerialCopies(
        builder,
        description,
        agents,
        schedule,
        voids=config.voids,
        diagnoses=config.diagnoses,
        grant_info=config.grant_info,
        grant_state=config.grant_state,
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
        fast_copies(rules, env, replace(config, grant_state=True), schedule),
        SerialCopies(builder, env, agents, schedule, grant_state=True),
    )


def open_renderer(env: EnvDescription, factories: Factories) -> Renderer:
    def build(kwargs: Mapping[str, Any]) -> EnvAdapter:
        builder = EnvBuilder.of(EnvConfig(env.id, kwargs, factories))
        with builder.first_use():
            return builder.build()

    return Renderer(env, build, rebuild=find(env.id, factories).facts.rebuild, seeds_globals=True)
