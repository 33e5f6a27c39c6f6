"""Builds an agent from its name, in the process where it will play."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from marl.agent import Agent, Decision, RandomAgent, Setup
from marl.batch import Array, Batch
from marl.description import Seat
from marl.errors import InputError
from marl.learners import ALGORITHMS
from marl.learners.common import devices
from marl.replay.preprocessing import ImagePreprocessor
from marl.rows import Rows
from marl.system.memory import import_frozen
from marl_arena.agents import names
from marl_arena.agents.names import AgentName
from marl_arena.runs.checkpoint import Checkpoint, SavedAgent
from marl_arena.runs.run import Run
from marl_client import agents
from marl_client.names import names_model
from marl_client.stdio import StdioAgent

if TYPE_CHECKING:
    from marl_client.onnx_agent import Model


class FrozenAgent(Agent):
    """Plays with saved weights, and does not learn.

    It saves those weights again, so the new run does not depend on the one that they came from.
    """

    def __init__(self, agent: Agent, state: Mapping[str, bytes]) -> None:
        super().__init__(agent.setup)
        self.inner, self._state, self.view = agent, state, agent.view
        if state:
            agent.load(state)

    def act(self, rows: Rows) -> Batch | Decision:
        return self.inner.act(rows)

    def probabilities(self, rows: Rows) -> Array:
        return self.inner.probabilities(rows)

    def save(self) -> Mapping[str, bytes]:
        return self._state


class Ensemble(Agent):
    """Several frozen agents as one player, each in its own seats and with its own view."""

    def __init__(self, setup: Setup, members: Iterable[Agent]) -> None:
        super().__init__(setup)
        self._members = {
            name: (
                member,
                ImagePreprocessor(member.view, seat, setup.copies) if member.view else None,
            )
            for member in members
            for name, seat in member.setup.seats.items()
        }

    def act(self, rows: Rows) -> Batch | Decision:
        member, preprocess = self._members[rows.seat]
        return member.act(preprocess(rows) if preprocess else rows)


class AgentBuilder:
    """Builds one agent. Afterwards, `about` holds what to tell the server about it."""

    def __init__(self, name: AgentName, *, trusted: bool, own_process: bool) -> None:
        """With `own_process`, it may change the working directory and seed global generators."""
        self._name, self._trusted, self._own_process = name, trusted, own_process
        self._gpu = devices.GPUClaim()
        self.about = {"pid": str(os.getpid())}

    def __call__(self, setup: Setup) -> Agent:
        if self._name.kind != "run":
            agent = self._new(self._name, setup)
            if (init := setup.settings.get("init")) is not None:
                source = Run.checkpoint_named_by(init)
                if weights := source.state(source.find_first(setup)[0]):
                    agent.load(weights)
            return agent
        checkpoint = Run.checkpoint_named_by(self._name.text)
        seats_by_agent: dict[int, dict[str, Seat]] = {}
        for name, seat in setup.seats.items():
            # In training a group shares one set of weights, which it saves as its own.
            index = 0 if setup.training else checkpoint.agents.index(checkpoint.find(seat)[0])
            seats_by_agent.setdefault(index, {})[name] = seat
        members = [
            self._frozen(checkpoint, replace(setup, seats=s)) for s in seats_by_agent.values()
        ]
        return members[0] if len(members) == 1 else Ensemble(setup, members)

    def _frozen(self, checkpoint: Checkpoint, setup: Setup) -> Agent:
        saved = checkpoint.agent_for(setup, self._trusted)
        return self.restore(saved, checkpoint.state(saved), setup)

    def restore(self, saved: SavedAgent, state: Mapping[str, bytes], setup: Setup) -> FrozenAgent:
        """A run's agent, from what it saved. Its code must be trusted."""
        frozen = replace(setup, training=False, settings={**saved.settings, **setup.settings})
        self.about["frozen"] = "true"
        # A model is among what was saved, so its own file may be gone.
        is_model = names_model(saved.agent)
        name = AgentName("model", saved.agent) if is_model else names.parse(saved.agent)
        return FrozenAgent(self._new(name, frozen, state), state)

    def _new(
        self, name: AgentName, setup: Setup, saved: Mapping[str, bytes] | None = None
    ) -> Agent:
        agent: Agent
        if name.kind == "random":
            agent = RandomAgent(replace(setup, device="cpu"))
        elif name.kind == "learner":
            algorithm = ALGORITHMS[name.text]
            settings = algorithm.check(setup)
            if self._own_process:
                import_frozen("torch")
            device, reason = devices.for_learner(setup, settings, self._gpu)
            self.about |= {"device_reason": reason} if reason else {}
            setup = replace(setup, settings=settings.model_dump(mode="json"), device=device)
            agent = algorithm.build(setup, settings)
        elif name.kind == "model":
            from marl_client.onnx_agent import OnnxAgent

            model = self._model if saved is None else names.read_model(name.text, saved)
            agent = OnnxAgent(replace(setup, device="cpu"), model)
        elif name.kind == "stdio":
            agent = StdioAgent(name, replace(setup, device="cpu"))
        elif name.kind == "code":
            agent = self._from_code(name, setup)
        else:
            raise InputError(f"{name.text} is a program of its own, and cannot be loaded")
        device = getattr(agent, "setup", setup).device
        self.about |= {"agent": name.text, "device": device, "settings": json.dumps(setup.settings)}
        return agent

    @cached_property
    def _model(self) -> "Model":
        """Read once, so that a new export does not change an entrant between its matches."""
        return names.read_model(self._name.text)

    def _from_code(self, name: AgentName, setup: Setup) -> Agent:
        if self._own_process:
            agents.prepare_process(name, setup.seed)
        build = agents.load(name.target)
        # Looking for a GPU is slow, so it is done only for code that has imported torch.
        wanted = "cpu" if setup.device == "auto" and "torch" not in sys.modules else setup.device
        return build(replace(setup, device=self._gpu.take(wanted)))
