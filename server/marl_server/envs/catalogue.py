"""What a worker can do with envs: list them, describe one, and open copies of one.

Importing this imports PettingZoo and pygame, and calling it runs envs, so only workers do.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from marl.actions import sample
from marl.description import Api, EnvDescription
from marl.errors import ArenaError
from marl_server.envs.building import Builder
from marl_server.envs.copies import Actions, Copies, Recipe, Schedule
from marl_server.envs.describing import examine
from marl_server.envs.fast.forms import fast_rules
from marl_server.envs.fast.vectorised import Vectorised
from marl_server.envs.instances import Instances
from marl_server.envs.registries import all_entries


def list_envs(factories: Mapping[str, str]) -> list[tuple[str, Api, str]]:
    """Every id in order, with its api and what must be installed before it can be hosted.

    No upstream env is built. The operator's own are, since only that shows their api.
    """
    listed = {id: (entry.api, entry.needs) for id, entry in all_entries().items() if entry.api}
    listed |= {id: _list_factory(Recipe(id, factories=factories)) for id in factories}
    return [(id, *listed[id]) for id in sorted(listed)]


def _list_factory(recipe: Recipe) -> tuple[Api, str]:
    try:
        return examine(Builder.of(recipe))[0].api, ""
    except ArenaError:
        return "parallel", "arguments or a repair: describe it to see which"


def describe(recipe: Recipe) -> EnvDescription:
    """Its `kwargs` build the same env upstream, and may be given again in a recipe."""
    builder = Builder.of(recipe)
    description, agents = examine(builder)
    if builder.entry.upstream and recipe.kwargs:
        # Upstream stores many arguments unchecked, and stumbles over them only in its first step.
        once = Schedule(seed=0, stride=1, first=np.zeros(1, np.int64), episodes=1)
        with builder.on_trial(), closing(Instances(builder, description, agents, once)) as copies:
            _take_one_step(copies, description)
    return replace(description, fast=recipe.fast and fast_rules(builder) is not None)


def _take_one_step(copies: Copies, env: EnvDescription) -> None:
    rng = np.random.default_rng(0)
    try:
        copies.step(
            {
                name: Actions(rows.copy, sample(env.seats[name].action_space, 1, rows.mask, rng))
                for name, rows in copies.start().rows.items()
            }
        )
    except ArenaError as error:
        raise error.__cause__ or error from None


def open_copies(recipe: Recipe, schedule: Schedule) -> Copies:
    builder = Builder.of(recipe)
    description, agents = examine(builder)
    grants = {"grant_info": recipe.grant_info, "grant_state": recipe.grant_state}
    if recipe.fast and (rules := fast_rules(builder)):
        return Vectorised(rules, description, schedule, **grants)
    return Instances(builder, description, agents, schedule, voids=recipe.voids, **grants)
