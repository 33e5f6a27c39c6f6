"""Toy envs that step all copies at once, and the play loop in small, without a server."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from marl import (
    Agent,
    Decision,
    Lesson,
    Report,
    Rows,
    Seat,
    Setup,
    Transitions,
    actions,
    batch,
    spaces,
)
from marl.batch import Array, Batch
from marl.learners import ALGORITHMS
from marl.replay.transitions import TransitionAssembler, empty

VECTOR = Box(-1, 1, (2,))
STEERING = Seat("agent_0", 0, VECTOR, Box(0, 1, (2,)))
CHOOSING = Seat("agent_0", 0, VECTOR, Discrete(3), masked=True)
SEATS = dict.fromkeys(("ddpg", "td3", "maddpg", "sac"), STEERING)
SEATS |= dict.fromkeys(("dqn", "vdn", "qmix", "a2c", "ppo", "mappo"), CHOOSING)


def build(
    algorithm: str,
    *seats: Seat,
    seed: int = 0,
    copies: int = 32,
    training: bool = True,
    pipeline: bool = False,
    device: str = "cpu",
    **settings: Any,
) -> Agent:
    setup = Setup(
        seats={seat.name: seat for seat in seats or [SEATS[algorithm]]},
        seed=seed,
        copies=copies,
        training=training,
        pipeline=pipeline,
        device=device,
        settings=settings,
    )
    return ALGORITHMS[algorithm].build(setup)


def frozen(learner: Agent, **changes: Any) -> Agent:
    """The learner as it is evaluated: a new agent that has only the weights."""
    settings = {**learner.setup.settings, **changes}
    seats = learner.setup.seats.values()
    agent = build(learner.settings.algorithm, *seats, seed=99, training=False, **settings)
    agent.load({"weights.safetensors": weights(learner)})
    return agent


def weights(agent: Agent) -> bytes:
    return agent.save()["weights.safetensors"]


def rows_of(
    seat: Seat,
    observation: Batch,
    *,
    lap: int = 0,
    move: int = 0,
    mask: Array | None = None,
    reward: Array | float = 0.0,
    terminated: bool = False,
    truncated: bool = False,
) -> Rows:
    """A row for each copy, all at one move of their episode number `lap`."""
    count = len(spaces.flatten(seat.observation_space, observation)[0])
    return Rows(
        seat=seat.name,
        copy=np.arange(count, dtype=np.int32),
        episode=np.arange(count) + lap * count,
        move=np.full(count, move, np.int32),
        observation=observation,
        mask=mask,
        reward=np.zeros(count) + reward,
        terminated=np.full(count, terminated),
        truncated=np.full(count, truncated),
        void=np.zeros(count, bool),
        acts=np.full(count, not (terminated or truncated)),
    )


def random_rows(seat: Seat, seed: int = 0, count: int = 32, **columns: Any) -> Rows:
    rng = np.random.default_rng(seed)
    mask = None
    if seat.masked:
        mask = np.ones((count, spaces.mask_size(seat.action_space)), bool)
        mask[np.arange(count), rng.integers(mask.shape[1], size=count)] = False
    observation = actions.sample(seat.observation_space, count, None, rng)
    return rows_of(seat, observation, mask=mask, **columns)


def actions_of(answer: Batch | Decision) -> Batch:
    return answer.actions if isinstance(answer, Decision) else answer


def steps_of(seat: Seat, present: Array, **columns: Any) -> Transitions:
    """A seat's flat rows of a lesson, which are zeros where it is not `present`.

    A column is one value for all the steps, or is shaped like `present`, with a value for each. By
    default the seat takes the action 0, earns 0 and goes on, and all its actions are legal.
    """
    zeros = batch.apply(
        lambda a: np.zeros((present.size, *a.shape[1:]), a.dtype), asdict(empty(seat))
    )
    defaults = {"seat": seat.index, "discount": 1, "mask": True, "next_mask": True}
    for name, values in (defaults | columns).items():
        if (column := zeros[name]) is not None:
            column.reshape(*present.shape, *column.shape[1:])[:] = values
            column[~present.ravel()] = 0
    return Transitions(**zeros)


class Loop:
    """Drives an agent as the play loop and a team of one do, and checks every action."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.reports: list[Report] = []
        self._seats = agent.setup.seats
        copies, state_space = agent.setup.copies, agent.setup.state_space
        self._assemblers = {
            n: TransitionAssembler(s, copies, state_space) for n, s in self._seats.items()
        }
        self._table: list[Transitions] = []
        self._rng = np.random.default_rng(0)

    def turn(self, rows: Rows) -> Batch:
        assembler = self._assemblers[rows.seat]
        transitions = assembler.observe(rows)
        if len(transitions) and self.agent.setup.training:
            reports = [self.agent.remember(transitions), *self._teach(transitions)]
            self.reports += filter(None, reports)
        if not (rows := rows.acting()):
            return None
        answer = self.agent.act(rows)
        taken = actions.conform(self._seats[rows.seat].action_space, actions_of(answer), rows)
        assembler.acted(taken, answer.extras if isinstance(answer, Decision) else {})
        return taken

    def _teach(self, transitions: Transitions) -> list[Report | None]:
        if (request := self.agent.lessons) is None:
            return []
        table = Transitions.concatenate([*self._table, transitions])
        self._table = [table]
        draws = (round(request.rate * len(transitions)), request.batch_size)
        return [
            self.agent.learn(self._lesson(table[i]))
            for i in self._rng.integers(0, len(table), draws)
        ]

    def _lesson(self, batch: Transitions) -> Lesson:
        if not self.agent.lessons.joint:
            return Lesson(batch)
        (name,) = self._seats
        return Lesson(batch, joint={name: batch}, present={name: np.ones(len(batch), bool)})


@dataclass(frozen=True)
class Bandit:
    """Episodes of one move, from a random observation."""

    seat: Seat
    reward: Callable[[Rows, Batch], Array]

    def play(self, loop: Loop, laps: range) -> float:
        """The mean reward of the last lap."""
        for lap in laps:
            first = random_rows(self.seat, seed=lap, count=loop.agent.setup.copies, lap=lap)
            reward = self.reward(first, loop.turn(first))
            final = {"lap": lap, "move": 1, "reward": reward, "terminated": True}
            loop.turn(rows_of(self.seat, first.observation, mask=first.mask, **final))
        return float(np.mean(reward))


def exercise(agent: Agent, laps: range) -> list[Report]:
    """One update a lap, given `ONE_UPDATE`, on experience that depends on the agent's actions.

    It needs no table, so a new process can carry on from any lap.
    """
    reports = []
    for lap in laps:
        loop = Loop(agent)
        toy = Bandit(agent.setup.seat, lambda _, taken: taken.reshape(len(taken), -1).sum(axis=1))
        toy.play(loop, range(lap, lap + 1))
        reports += loop.reports
    return reports


ONE_UPDATE = {
    "ddpg": {"rate": 1 / 32, "batch_size": 16, "noise": "ou", "critic_max_grad_norm": 1.0},
    "sac": {"rate": 1 / 32, "batch_size": 16},
    "dqn": {"rate": 1 / 32, "batch_size": 16, "epsilon_decay": 0.04},
    "ppo": {"rollout": 32, "horizon": 1, "epochs": 1},
    "mappo": {"rollout": 32, "horizon": 1, "epochs": 1},
    "a2c": {"rollout": 32, "horizon": 1},
}
ONE_UPDATE |= {"td3": ONE_UPDATE["ddpg"] | {"policy_delay": 3}, "maddpg": ONE_UPDATE["ddpg"]}
ONE_UPDATE |= dict.fromkeys(("vdn", "qmix"), ONE_UPDATE["dqn"])
