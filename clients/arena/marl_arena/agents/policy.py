"""`load`: a trained policy, for use with no server and no env."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from google.protobuf import json_format
from gymnasium.spaces import MultiDiscrete, Tuple

from marl import spaces
from marl.actions import binding, choices, conform
from marl.agent import Agent, Decision, Setup
from marl.batch import Array, Batch
from marl.description import Seat, alike, select_seats
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl.replay.preprocessing import ImagePreprocessor
from marl.rows import Rows
from marl.v1 import env_pb2
from marl.wire.envs import decode_seats
from marl_arena.agents import names
from marl_arena.agents.builder import AgentBuilder, FrozenAgent
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_client.names import names_model
from marl_client.services import require_whole

if TYPE_CHECKING:
    from marl_client.onnx_agent import Model

SEAT = "marl.seat"
"""The key of the metadata in which an exported model has its `Seat` message, as JSON."""


def load(
    run: str | os.PathLike[str],
    seat: str | None = None,
    *,
    greedy: bool | None = None,
    seed: int = 0,
    device: str = "cpu",
    trust: bool = False,
) -> "Policy":
    """The agent in one seat of RUN, or of RUN@STEP. `seat` is needed if the run has several agents.

    With `greedy=False` it samples its actions, repeatably for one `seed`. By default it plays as
    the run's settings say, which is greedily unless they were changed. A run whose agent or network
    is the user's code is refused, unless `trust` is true. `run` may also be a file from `export`.
    """
    require_whole("seed", seed, 0, 2**64)
    if names_model(text := os.fspath(run)) and not Run.is_named_by(text):
        model = names.read_model(names.parse(text).text)
        if greedy is False:
            raise InputError(f"{run} has only the greedy action. To sample, load its run.")
        return playing_model(model, _exported_seat(model), seed)
    return SavedPolicy.open(run, seat).checked(trust, greedy).policy(seed, device)


@dataclass(frozen=True)
class SavedPolicy:
    """The agent in one seat of a checkpoint."""

    checkpoint: Checkpoint
    seat: Seat
    saved: SavedAgent
    state: Mapping[str, bytes] = field(default_factory=dict)
    """Its weights, once it is `checked`. A run that goes on may delete their files."""

    @classmethod
    def open(cls, run: str | os.PathLike[str], seat: str | None) -> Self:
        checkpoint = Run.checkpoint_named_by(os.fspath(run))
        if seat is None:
            only, *others = checkpoint.agents
            first, *rest = (checkpoint.env.seats[name] for name in only.seats)
            # A team's learner, such as qmix, has a network for each kind of seat.
            if others or (only.agent in ALGORITHMS and not all(alike(first, s) for s in rest)):
                raise InputError(
                    f"{run} has several {'agents' if others else 'kinds of seat'}. Give one of "
                    f"these as --seat (in Python, `seat`): {', '.join(checkpoint.env.seats)}."
                )
            seat = first.name
        chosen = checkpoint.env.seats[select_seats([seat], list(checkpoint.env.seats))[0]]
        return cls(checkpoint, chosen, checkpoint.find(chosen)[0])

    def checked(self, trust: bool, greedy: bool | None) -> Self:
        """Ready to be built. Raises if its code is not trusted, or its files are damaged."""
        saved = self.checkpoint.agent_for(Setup(seats={self.seat.name: self.seat}), trust)
        ready = replace(self, saved=saved, state=self.checkpoint.state(saved))
        return ready if greedy is None else ready._playing(greedy)

    def _playing(self, greedy: bool) -> Self:
        saved, algorithm = self.saved, ALGORITHMS.get(self.saved.agent)
        # A class's defaults are not stored, and show only once it is built.
        known = algorithm.settings.model_fields if algorithm else self.agent().setup.settings
        if "greedy" in known:
            settings = {**saved.settings, "greedy": greedy}
            return replace(self, saved=replace(saved, settings=settings))
        already = names_model(saved.agent) if greedy else saved.agent == "random"
        if algorithm or already:  # A Q-function's draw is its greedy action.
            return self
        raise InputError(f"{saved.agent} has no setting `greedy`. Leave it out.")

    def agent(self, copies: int = 1, seed: int = 0, device: str = "cpu") -> FrozenAgent:
        seats, sides = {self.seat.name: self.seat}, self.checkpoint.env.sides
        setup = Setup(seats=seats, sides=sides, copies=copies, seed=seed, device=device)
        builder = AgentBuilder(names.frozen(self.checkpoint), trusted=True, own_process=False)
        return builder.restore(self.saved, self.state, setup)

    def policy(self, seed: int = 0, device: str = "cpu") -> "Policy":
        settings, is_known = self.saved.settings, self.saved.agent in ("random", *ALGORITHMS)
        remembers = not is_known or bool(settings.get("recurrent")) or settings.get("frames", 1) > 1
        return Policy(lambda n: self.agent(n, _seed_for(n, seed), device), self.seat, remembers)


def playing_model(model: "Model", seat: Seat, seed: int = 0) -> "Policy":
    from marl_client.onnx_agent import OnnxAgent

    def build(copies: int) -> Agent:
        setup = Setup(seats={seat.name: seat}, copies=copies, seed=_seed_for(copies, seed))
        return OnnxAgent(setup, model)

    return Policy(build, seat, remembers="state" in model.inputs)


def _exported_seat(model: "Model") -> Seat:
    try:
        (seat,) = decode_seats([json_format.Parse(model.metadata[SEAT], env_pb2.Seat())]).values()
    except (KeyError, ValueError, json_format.ParseError):
        raise InputError(
            f"{model.name} is not from `marl export`, so its spaces are unknown. It can still be "
            "a command's AGENT."
        ) from None
    return seat


def _seed_for(copies: int, seed: int) -> int:
    """So that an agent that is built for a larger batch does not repeat the draws so far."""
    return seed if copies == 1 else int(np.random.SeedSequence([seed, copies]).generate_state(1)[0])


def asking(
    seat: Seat, episode: Array, move: int | Array, observation: Batch, mask: Array | None
) -> Rows:
    """Rows that need an action and have no reward: one for each episode, in the first copies."""
    count = len(episode)
    return Rows(
        seat=seat.name,
        copy=np.arange(count, dtype=np.int32),
        episode=episode.astype(np.int64),
        move=np.full(count, move, np.int32),
        observation=observation,
        mask=mask,
        reward=np.zeros(count),
        terminated=np.zeros(count, bool),
        truncated=np.zeros(count, bool),
        void=np.zeros(count, bool),
        acts=np.ones(count, bool),
    )


class Policy:
    """A trained policy, from `load`. It plays one episode, or one for each row of a batch."""

    def __init__(self, build: Callable[[int], Agent], seat: Seat, remembers: bool) -> None:
        """`build` makes its agent for a number of copies."""
        self._build, self._seat, self._remembers = build, seat, remembers
        self._copies = self._episodes_begun = 0
        self._begin(1)

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The action for one of the env's own observations. `mask` is by default the one in it."""
        return spaces.unstack(self._seat.action_space, self._act(self._one(observation, mask)))[0]

    def act_batch(self, observations: Any, masks: Any = None) -> Batch:
        """An action for each observation. Both arguments are batches, or lists of single ones.

        With a memory or stacked frames, each row goes on from the same row of the last call. So the
        number of rows can change only after `reset()`.
        """
        return self._act(self._rows(observations, masks, "a batch or a list of observations"))

    def probabilities(self, observation: Any, mask: Any = None) -> Array:
        """The chance of each discrete action, laid out as a mask is, if the policy samples.

        It is not a move: a policy with a memory remembers only what `act` is given.
        """
        rows = self._one(observation, mask)
        rows = copy.deepcopy(self._preprocess)(rows) if self._preprocess else rows
        return np.asarray(self._agent.probabilities(rows)[0])

    def reset(self, rows: Any = None) -> None:
        """Begin a new episode. Only a policy with memory or stacked frames needs this.

        In a batch, `rows` chooses the rows that begin one: by their positions, or a bool for each.
        """
        ended = np.zeros(len(self._move), bool)
        wanted = f"positions among the last batch's {len(ended)}, or a bool for each"
        try:
            chosen = np.asarray(True if rows is None else rows)
            ended[chosen if chosen.size else []] = True
        except (IndexError, ValueError):
            raise InputError(f"`rows` must be {wanted}") from None
        count = int(ended.sum())
        if chosen.dtype != bool and chosen.size > count:  # Most likely flags of 0 and 1.
            raise InputError(f"`rows` must be {wanted}, and these numbers name a row twice")
        self._episode[ended], self._move[ended] = self._episodes_begun + np.arange(count), 0
        self._episodes_begun += count

    def _begin(self, count: int) -> None:
        """Begin an episode in each of this many rows."""
        if count > self._copies:
            self._agent, self._copies = self._build(count), count
            view = self._agent.view
            self._preprocess = ImagePreprocessor(view, self._seat, count) if view else None
        self._episode, self._move = np.zeros(count, np.int64), np.zeros(count, np.int32)
        self.reset()

    def _act(self, rows: Rows) -> Batch:
        self._move += 1
        decision = self._agent.act(self._preprocess(rows) if self._preprocess else rows)
        actions = decision.actions if isinstance(decision, Decision) else decision
        return conform(self._seat.action_space, actions, binding(self._seat, rows))

    def _one(self, observation: Any, mask: Any) -> Rows:
        return self._rows([observation], [mask], "one observation")

    def _rows(self, observations: Any, masks: Any, needed: str) -> Rows:
        seen = self._observations(observations, needed)
        count = len(spaces.flatten(self._seat.observation_space, seen)[0])
        legal = self._masks(seen, masks, count)
        if count != len(self._move):
            if self._remembers and self._move.any():
                raise InputError(
                    f"the policy remembers an episode for each of {len(self._move)} rows, and was "
                    f"given {count}. Keep each episode in its row, or call reset() first."
                )
            self._begin(count)
        return asking(self._seat, self._episode, self._move, seen, legal)

    def _observations(self, given: Any, needed: str) -> Batch:
        space = self._seat.observation_space
        try:
            is_listed = isinstance(given, list if isinstance(space, Tuple) else list | tuple)
            batch = spaces.stack(space, given) if is_listed and given else given
            parts = zip(spaces.leaves(space), spaces.flatten(space, batch), strict=True)
            arrays = [(leaf, np.array(part, leaf.dtype)) for leaf, part in parts]
            count = len(arrays[0][1])
            if count and all(array.shape == (count, *leaf.shape) for leaf, array in arrays):
                return spaces.nest(space, (array for _, array in arrays))
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError(f"seat {self._seat.name} needs {needed} of {spaces.brief(space)}")

    def _masks(self, seen: Any, masks: Any, count: int) -> Array | None:
        name, space = self._seat.name, self._seat.action_space
        size, has_parts = spaces.mask_size(space), isinstance(space, MultiDiscrete)
        is_listed = isinstance(masks, list if has_parts else list | tuple)
        if is_listed and len(masks) == count and all(mask is None for mask in masks):
            masks, is_listed = None, False
        if masks is None and self._seat.masked:
            inside = isinstance(seen, dict) and "action_mask" in seen
            masks = seen["action_mask"] if inside else np.ones((count, size))
        if masks is None:
            return None
        if not size:
            raise InputError(f"seat {name} takes no mask: its actions are {spaces.brief(space)}")
        counts = np.ravel(choices(space)[1])
        try:  # A MultiDiscrete's mask may be a tuple, with an array for each part.
            masks = [np.hstack(mask) for mask in masks] if is_listed else masks
            legal = np.array(np.hstack(masks) if isinstance(masks, tuple) else masks, bool)
            starts = counts.cumsum() - counts
            if legal.shape == (count, size) and np.logical_or.reduceat(legal, starts, axis=1).all():
                return legal
        except (TypeError, ValueError):
            pass
        each = " for every part" * has_parts + f", in each of {count} rows" * (count > 1)
        raise InputError(f"seat {name} needs a mask of {size} with a legal action{each}")
