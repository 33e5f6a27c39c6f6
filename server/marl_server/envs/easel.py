"""An instance of the upstream env that plays an episode again, only to be drawn."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from marl import spaces
from marl.batch import Batch
from marl.errors import ArenaError, UnsupportedError
from marl_server.envs.building import Builder
from marl_server.envs.copies import Recipe
from marl_server.envs.describing import examine


class Easel:
    """Also its game's `Listener`, which needs to hear nothing."""

    def __init__(self, recipe: Recipe) -> None:
        try:
            self._open(replace(recipe, kwargs={**recipe.kwargs, "render_mode": "rgb_array"}))
        except ArenaError:  # It may draw without being asked to.
            self._open(recipe)
        self._metadata = getattr(self._game.env, "metadata", None) or {}
        self.pace = float(self._metadata.get("render_fps") or 10)
        """The steps in a second at which the env is meant to be seen."""

    def draw(self, seed: int | None, steps: Sequence[Mapping[str, Batch]]) -> str:
        """The picture after these steps, as a URL. A seed first begins an episode."""
        from marl_server.envs.pictures import data_url  # Other workers start without Pillow.

        if seed is not None:
            if self._builder.entry.facts.rebuild:
                self.close()
                self._game = self._builder.build()
            self._game.reset(seed, self)
        for step in steps:
            actions = {
                agent: spaces.unstack(seat.action_space, step[seat.name])[0]
                for agent, seat in self._seats.items()
                if seat.name in step
            }
            self._game.step(actions, self)
        frame = None
        if "rgb_array" in (self._metadata.get("render_modes") or ["rgb_array"]):
            with suppress(NotImplementedError):
                frame = self._game.env.render()
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise UnsupportedError('this env draws no pictures with render_mode="rgb_array"')
        return data_url(frame[..., :3])

    def close(self) -> None:
        self._game.env.close()

    def earn(self, agent: Any, reward: Any) -> None:
        pass

    def show(
        self, agent: Any, observation: Any, terminated: bool, truncated: bool, info: Any
    ) -> None:
        pass

    def _open(self, recipe: Recipe) -> None:
        self._builder = Builder.of(recipe)
        description, agents = examine(self._builder)
        self._seats = dict(zip(agents, description.seats.values(), strict=True))
        self._game = self._builder.build()
