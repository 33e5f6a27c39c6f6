"""OpenSpiel: Lanctot et al., "A framework for reinforcement learning in games", 2019."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyspiel
from gymnasium.spaces import Box, Discrete

from marl.batch import Array, Batch
from marl.description import Api
from marl.envs.batched import BatchedEnv, TimeStep

_TYPE = pyspiel.GameType
_PARTNERSHIPS = ("bridge", "euchre", "spades")


def names() -> dict[str, Api]:
    """The games that need no parameters, and whose states can be seen as numbers."""
    apis: dict[Any, Api] = {
        _TYPE.Dynamics.SEQUENTIAL: "aec",
        _TYPE.Dynamics.SIMULTANEOUS: "parallel",
    }
    return {
        kind.short_name: apis[kind.dynamics]
        for kind in pyspiel.registered_games()
        if kind.default_loadable
        and kind.short_name != "crossword"  # It promises a tensor, and has none.
        and kind.dynamics in apis
        and (kind.provides_information_state_tensor or kind.provides_observation_tensor)
    }


def tensor_of(game: Any) -> tuple[Callable[[Any, int], list[float]], int]:
    """What a player sees in a state, and its size: the information state, if that has a tensor."""
    if game.get_type().provides_information_state_tensor:
        return pyspiel.State.information_state_tensor, game.information_state_tensor_size()
    return pyspiel.State.observation_tensor, game.observation_tensor_size()


class SpielEnv(BatchedEnv):
    """Takes the game's parameters. Chance is drawn from each episode's seed."""

    has_time_limit = True

    def __init__(self, name: str, /, num_envs: int, **parameters: Any) -> None:
        self._load = partial(pyspiel.load_game, name)
        self._game = game = self._load(parameters)
        kind, self.num_envs = game.get_type(), num_envs
        self._tensor, size = tensor_of(game)
        self.possible_agents = agents = [f"player_{i}" for i in range(game.num_players())]
        self.observation_spaces = dict.fromkeys(agents, Box(-np.inf, np.inf, (size,)))
        self.action_spaces = dict.fromkeys(agents, Discrete(game.num_distinct_actions()))
        self.turn_based = kind.dynamics == _TYPE.Dynamics.SEQUENTIAL
        self.hides_information = kind.information == _TYPE.Information.IMPERFECT_INFORMATION
        # Such a game draws its chance events itself.
        self.weak_seeds = kind.chance_mode == _TYPE.ChanceMode.SAMPLED_STOCHASTIC
        sides = [agents[::2], agents[1::2]] if name in _PARTNERSHIPS else [[a] for a in agents]
        self.metadata = {"sides": [agents] if kind.utility == _TYPE.Utility.IDENTICAL else sides}
        self._states: list[Any] = [None] * num_envs
        self._generators = [random.Random() for _ in range(num_envs)]
        self._returns = np.zeros((num_envs, len(agents)))

    def reset(self, copies: Array, seeds: Array) -> TimeStep:
        if self.weak_seeds and len(copies) == self.num_envs:
            self._game = self._load({**self._game.get_parameters(), "rng_seed": int(seeds[0])})
        for copy, seed in zip(copies.tolist(), seeds.tolist(), strict=True):
            self._states[copy] = self._game.new_initial_state()
            self._generators[copy].seed(seed)
            self._play_chance(copy)
        self._returns[copies] = 0
        return self._observe([self._states[copy] for copy in copies])

    def step_copies(self, copies: Array, actions: Mapping[str, Batch]) -> TimeStep:
        states = [self._states[copy] for copy in copies]
        chosen = np.column_stack([actions[agent] for agent in self.possible_agents]).tolist()
        for copy, state, joint in zip(copies.tolist(), states, chosen, strict=True):
            if state.is_simultaneous_node():
                legal = map(state.legal_actions, range(len(joint)))
                state.apply_actions(
                    [a if some else 0 for a, some in zip(joint, legal, strict=True)]
                )
            else:
                state.apply_action(joint[state.current_player()])
            self._play_chance(copy)
        step, returns = self._observe(states), np.array([state.returns() for state in states])
        rewards, self._returns[copies] = returns - self._returns[copies], returns
        step.rewards = dict(zip(self.possible_agents, rewards.T, strict=True))
        step.terminated = np.array([state.is_terminal() for state in states])
        return step

    def _play_chance(self, copy: int) -> None:
        state = self._states[copy]
        while state.is_chance_node():
            outcomes, probabilities = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(self._generators[copy].choices(outcomes, probabilities)[0])

    def _observe(self, states: list[Any]) -> TimeStep:
        observations, masks = {}, {}
        for player, agent in enumerate(self.possible_agents):
            tensors = [self._tensor(state, player) for state in states]
            observations[agent] = np.array(tensors, np.float32)
            masks[agent] = np.zeros((len(states), self._game.num_distinct_actions()), bool)
            for mask, state in zip(masks[agent], states, strict=True):
                if legal := state.legal_actions(player):
                    mask[legal] = True
        acting = {agent: np.logical_or.reduce(mask, axis=1) for agent, mask in masks.items()}
        return TimeStep(observations, masks=masks, acting=acting)
