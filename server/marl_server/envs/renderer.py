"""Replays an episode from its seed and actions, and renders it, for GIFs and the live page."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from marl import spaces
from marl.batch import Array
from marl.description import EnvDescription
from marl.envs.adapters import Agent, EnvAdapter, Info
from marl.errors import InputError, UnsupportedError
from marl_server.envs.isolation import GlobalGenerators


class Renderer:
    """Replays and renders one episode at a time. It implements `StepListener`."""

    def __init__(
        self,
        env: EnvDescription,
        build: Callable[..., EnvAdapter],
        *,
        rebuild: bool = False,
        seeds_globals: bool = False,
    ) -> None:
        """`build` takes the env's keyword arguments. With `rebuild`, each episode calls it.

        With `seeds_globals`, this process's global generators are seeded as in a match.
        """
        try:
            self._build = partial(build, {**env.kwargs, "render_mode": "rgb_array"})
            self._adapter = self._build()
        except InputError:  # The env may render without having that argument.
            self._build = partial(build, env.kwargs)
            self._adapter = self._build()
        self._env, self._rebuild, self._seeds_globals = env, rebuild, seeds_globals
        self._metadata = getattr(self._adapter.env, "metadata", None) or {}
        self.fps = float(self._metadata.get("render_fps") or 10)
        self.returns: dict[str, float] = {}
        """Each seat's, so far in the episode."""
        self._to_move: dict[str, Agent] = {}
        self._agents = {str(agent): agent for agent in self._adapter.spaces()}
        self._frame: Array | Exception | None = None

    def reset(self, seed: int) -> None:
        if self._rebuild and self.returns:
            self.close()
            self._adapter = self._build()
        self.returns, self._to_move, self._frame = dict.fromkeys(self._env.seats, 0.0), {}, None
        if self._seeds_globals:
            GlobalGenerators(self._adapter.env).seed(seed)
        self._adapter.reset(seed, self)

    def step(self, actions: Mapping[str, Any]) -> None:
        """Take one step of a record. Raises KeyError for an unknown seat, or one out of turn."""
        if not self._to_move:  # The env does not repeat the episode, and has ended it sooner.
            return
        agents = self._to_move if self._adapter.api == "aec" else self._agents
        by_agent = {}
        for seat, action in actions.items():
            space = self._env.seats[seat].action_space
            (by_agent[agents[seat]],) = spaces.unstack(space, spaces.typed(space, action))
        self._to_move, self._frame = {}, None
        self._adapter.step(by_agent, self)

    def render(self) -> Array:
        """The current frame, [height, width, 3]."""
        if isinstance(frame := self._frame, Exception):
            raise frame
        # An env without this mode might open a window.
        if frame is None and "rgb_array" in (self._metadata.get("render_modes") or ["rgb_array"]):
            with suppress(NotImplementedError):
                frame = self._adapter.env.render()
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise UnsupportedError(
                f'env {self._env.id!r} draws no pictures: with render_mode="rgb_array", its '
                "render() must return an array [height, width, 3]"
            )
        return frame[..., :3]

    def close(self) -> None:
        self._adapter.env.close()

    def on_reward(self, agent: Agent, reward: Any) -> None:
        self.returns[str(agent)] += np.asarray(reward).item()

    def on_warning(self, cause: str, text: str) -> None:
        """The match that played the episode has given it."""

    def on_observation(
        self, agent: Agent, observation: Any, terminated: bool, truncated: bool, info: Info
    ) -> None:
        if not (terminated or truncated):
            self._to_move[str(agent)] = agent
        elif self._adapter.api == "aec":  # Render now, before the agent is removed from the env.
            try:
                self._frame = self.render().copy()
            except Exception as error:  # It is `render` that has failed, and not this step.
                self._frame = error
