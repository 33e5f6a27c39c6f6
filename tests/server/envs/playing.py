"""Two ways to play an env, for comparison: through Copies, and with upstream's own loops."""

import sys
from collections import defaultdict
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pettingzoo
import pytest

from marl import spaces
from marl.actions import sample
from marl_server.envs.catalogue import describe, open_copies
from marl_server.envs.interface import Actions, EnvConfig, EpisodeSchedule


class Row(NamedTuple):
    observation: Any
    mask: Any
    reward: float
    terminated: bool
    truncated: bool


@dataclass
class History:
    """One episode, by seat."""

    rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    actions: list[dict[str, Any]] = field(default_factory=list)
    returns: dict[str, float] = field(default_factory=dict)


def toy(name, grant_info=False, grant_state=False, **kwargs):
    return EnvConfig("toy", kwargs, {"toy": f"tests.toy_envs:{name}"}, grant_info, grant_state)


def schedule(copies=1, episodes=1, seed=7):
    return EpisodeSchedule(seed, copies, np.arange(copies), episodes)


def outcomes(config, plan):
    """Each outcome, with the legal random actions that answer it. They depend only on the row."""
    seats = describe(config).seats
    with closing(open_copies(config, plan)) as copies:
        outcome = copies.start()
        while True:
            acting = {name: rows.acting() for name, rows in outcome.rows.items() if rows.acts.any()}
            actions = {name: _choose(seats[name], rows) for name, rows in acting.items()}
            yield outcome, actions
            if not actions:
                return
            outcome = copies.step(actions)


def _choose(seat, rows):
    chosen = []
    for i in range(len(rows)):
        rng = np.random.default_rng([rows.episode[i], rows.move[i], seat.index])
        one = sample(seat.action_space, 1, rows[i : i + 1].mask, rng)
        chosen += spaces.unstack(seat.action_space, one)
    return Actions(rows.copy, spaces.stack(seat.action_space, chosen))


def hosted(config, plan):
    """Each episode's history, by its number. Checks the bookkeeping columns on the way."""
    seats = describe(config).seats
    histories = defaultdict(History)
    steps = 0
    for outcome, actions in outcomes(config, plan):
        steps += outcome.steps
        assert list(outcome.rows) == [name for name in seats if name in outcome.rows]
        moves = defaultdict(dict)
        for name, rows in outcome.rows.items():
            _check_columns(rows, seats[name], plan)
            for i, observation in enumerate(
                spaces.unstack(seats[name].observation_space, rows.observation)
            ):
                earlier = histories[rows.episode[i]].rows[name]
                assert rows.move[i] == len(earlier)
                mask = None if rows.mask is None else rows.mask[i]
                ending = rows.terminated[i], rows.truncated[i]
                earlier.append(Row(observation, mask, rows.reward[i], *ending))
            if name in actions:
                values = spaces.unstack(seats[name].action_space, actions[name].action)
                for episode, action in zip(rows.acting().episode, values, strict=True):
                    moves[episode][name] = action
        for episode, move in moves.items():
            histories[episode].actions.append(move)
        if done := outcome.finished:
            for episode, length, returns in zip(
                done.episode, done.length, done.returns, strict=True
            ):
                assert length == len(histories[episode].actions)
                histories[episode].returns = dict(zip(seats, returns, strict=True))
    assert steps == sum(len(history.actions) for history in histories.values())
    return dict(histories)


def _check_columns(rows, seat, plan):
    dtypes = [column.dtype for column in (rows.copy, rows.episode, rows.move, rows.reward)]
    assert dtypes == [np.int32, np.int64, np.int32, np.float64]
    flags = [rows.terminated, rows.truncated, rows.void, rows.acts]
    assert all(flag.dtype == bool and flag.shape == (len(rows),) for flag in flags)
    assert (rows.mask is not None) == seat.masked
    assert rows.mask is None or rows.mask.dtype == bool
    space = seat.observation_space
    for leaf, array in zip(
        spaces.leaves(space), spaces.flatten(space, rows.observation), strict=True
    ):
        assert (array.dtype, array.shape) == (leaf.dtype, (len(rows), *leaf.shape))
    assert not rows.void.any()
    assert (rows.acts == ~(rows.terminated | rows.truncated)).all()
    assert (rows.copy == rows.episode % plan.stride).all()
    order = list(zip(rows.copy, rows.episode, strict=True))
    assert order == sorted(set(order))


def upstream(env, seed, actions):
    """The history of a new upstream env that is given these actions. `env` is a description."""
    if env.api == "gymnasium":
        made = gymnasium.make(env.id, **env.kwargs)
    else:
        made = pettingzoo.make(env.api, env.id, **env.kwargs)
    history = History(actions=actions)

    def note(agent, observation, reward, terminated, truncated, info):
        holder = observation if isinstance(observation, dict) else info
        mask = np.array(holder["action_mask"], bool) if "action_mask" in holder else None
        space = env.seats[agent].observation_space
        parts = zip(spaces.leaves(space), spaces.flatten(space, observation), strict=True)
        kept = spaces.nest(space, [np.array(part, leaf.dtype) for leaf, part in parts])
        history.rows[agent].append(Row(kept, mask, float(reward), terminated, truncated))

    with closing(made):
        _LOOPS[env.api](made, seed, iter(actions), note)
    # Added one by one, as a loop would. From Python 3.12 on, `sum` rounds less.
    history.returns = {
        name: reduce(add, (row.reward for row in history.rows[name]), 0) for name in env.seats
    }
    return history


def _gymnasium_loop(env, seed, actions, note):
    observation, info = env.reset(seed=seed)
    note("agent_0", observation, 0, False, False, info)
    for action in actions:
        note("agent_0", *env.step(action["agent_0"]))


def _parallel_loop(env, seed, actions, note):
    observations, infos = env.reset(seed=seed)
    for agent in env.agents:
        note(agent, observations[agent], 0, False, False, infos[agent])
    while env.agents:
        results = env.step(next(actions))
        for agent in results[0]:
            note(agent, *(result[agent] for result in results))


def _aec_loop(env, seed, actions, note):
    env.reset(seed=seed)
    finals = {}
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, info = env.last()
        if terminated or truncated:  # A dead step passes the turn on, which changes the masks.
            finals = finals or {other: deepcopy(env.observe(other)) for other in env.agents}
            observation = finals[agent]
        note(agent, observation, reward, terminated, truncated, info)
        env.step(None if terminated or truncated else next(actions)[agent])


_LOOPS = {"gymnasium": _gymnasium_loop, "parallel": _parallel_loop, "aec": _aec_loop}


def assert_same(ours, theirs):
    assert ours.rows.keys() == theirs.rows.keys()
    for name, rows in ours.rows.items():
        assert len(rows) == len(theirs.rows[name])
        for move, (row, other) in enumerate(zip(rows, theirs.rows[name], strict=True)):
            np.testing.assert_equal(row._asdict(), other._asdict(), f"{name}, move {move}")
    assert ours.returns == theirs.returns


def skip_if_no_wheel(id):
    """`make test` compiles no package."""
    if sys.version_info >= (3, 14) and id.startswith(("sisl/multiwalker", "Lunar", "Bipedal")):
        pytest.importorskip("Box2D", reason="Box2D has no wheel for this Python")
