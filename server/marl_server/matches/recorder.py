"""Records: one JSON line per episode, enough to play it again in the upstream env."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from marl import spaces
from marl.description import EnvDescription
from marl_server.envs.copies import Actions, Episodes, Schedule

VERSION = 1


class Recorder:
    def __init__(self, env: EnvDescription, schedule: Schedule) -> None:
        self._env, self._schedule = env, schedule
        self._steps: list[list[dict[str, Any]]] = [[] for _ in range(schedule.stride)]

    def note(self, actions: Mapping[str, Actions]) -> None:
        """Call this with the actions of each tick."""
        steps: dict[int, dict[str, Any]] = {}
        for name, seat in self._env.seats.items():
            if name in actions:
                values = spaces.unstack(seat.action_space, actions[name].action)
                for copy, value in zip(actions[name].copy.tolist(), values, strict=True):
                    steps.setdefault(copy, {})[name] = value
        for copy, step in steps.items():
            self._steps[copy].append(step)

    def steps(self, copy: int) -> list[dict[str, Any]]:
        """Those of the copy's open episode."""
        return self._steps[copy]

    def forget(self, episodes: Iterable[int]) -> None:
        for episode in episodes:
            self._steps[episode % self._schedule.stride].clear()

    def finish(self, episodes: Episodes) -> list[str]:
        lines = []
        seeds = self._schedule.seeds(episodes.episode)
        for episode, seed, returns in zip(episodes.episode, seeds, episodes.returns, strict=True):
            steps = self._steps[episode % self._schedule.stride]
            record = {
                "version": VERSION,
                "env": self._env.id,
                "kwargs": self._env.kwargs,
                "api": self._env.api,
                "episode": episode,
                "seed": seed,
                "actions": steps,
                "returns": dict(zip(self._env.seats, returns, strict=True)),
            }
            lines.append(json.dumps(record, default=lambda array: array.tolist()))
            steps.clear()
        return lines
