"""From an agent's name to the agent, in the process where it will play."""

import json
import os
import random
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from marl.agent import Agent, Decision, RandomAgent, Setup
from marl.batch import Batch
from marl.description import Seat
from marl.errors import InputError
from marl.experience.views import Viewer
from marl.learners import ALGORITHMS, devices
from marl.rows import Rows
from marl_arena import inheritance, notation
from marl_arena.notation import AgentName
from marl_arena.runs.checkpoint import Checkpoint
from marl_arena.runs.run import Run
from marl_client import agents


class Frozen(Agent):
    """Plays with saved weights, and learns nothing. It saves them again, so a run stands alone."""

    def __init__(self, agent: Agent, state: Mapping[str, bytes]) -> None:
        super().__init__(agent.setup)
        self._agent, self._state, self.view = agent, state, agent.view
        if state:
            agent.load(state)

    def act(self, rows: Rows) -> Batch | Decision:
        return self._agent.act(rows)

    def save(self) -> Mapping[str, bytes]:
        return self._state


class Ensemble(Agent):
    """Several frozen agents as one player, each in its own seats and with its own view."""

    def __init__(self, setup: Setup, members: Iterable[Agent]) -> None:
        super().__init__(setup)
        self._members = {
            name: (member, Viewer(member.view, seat, setup.copies) if member.view else None)
            for member in members
            for name, seat in member.setup.seats.items()
        }

    def act(self, rows: Rows) -> Batch | Decision:
        member, viewer = self._members[rows.seat]
        return member.act(viewer(rows) if viewer else rows)


class Builder:
    """Builds one agent, and then knows what to tell the server about it."""

    def __init__(self, name: AgentName, *, rank: int = 0, trusted: bool, alone: bool) -> None:
        """`alone` says that the process is the agent's: its folder and its generators are set."""
        self._name, self._rank, self._trusted, self._alone = name, rank, trusted, alone
        self.about = {"pid": str(os.getpid())}

    def __call__(self, setup: Setup) -> Agent:
        if self._name.kind != "run":
            agent = self._new(self._name, setup)
            if weights := inheritance.weights(setup):
                agent.load(weights)
            return agent
        checkpoint = Run.checkpoint_named_by(self._name.text)
        shares: dict[int, dict[str, Seat]] = {}
        for name, seat in setup.seats.items():
            # In training a group shares one set of weights, which it saves as its own.
            share = 0 if setup.training else checkpoint.agents.index(checkpoint.find(seat)[0])
            shares.setdefault(share, {})[name] = seat
        members = [self._frozen(checkpoint, replace(setup, seats=s)) for s in shares.values()]
        return members[0] if len(members) == 1 else Ensemble(setup, members)

    def _frozen(self, checkpoint: Checkpoint, setup: Setup) -> Agent:
        saved = checkpoint.agent_for(setup, self._trusted)
        frozen = replace(setup, training=False, settings={**saved.settings, **setup.settings})
        self.about["frozen"] = "true"
        return Frozen(self._new(notation.parse(saved.agent), frozen), checkpoint.state(saved))

    def _new(self, name: AgentName, setup: Setup) -> Agent:
        agent: Agent
        if name.kind == "random":
            agent = RandomAgent(replace(setup, device="cpu"))
        elif name.kind == "learner":
            algorithm = ALGORITHMS[name.text]
            settings = algorithm.configure(setup.settings).model_dump(mode="json")
            algorithm.check(setup)
            device = devices.resolve(setup.device, self._rank)
            setup = replace(setup, settings=settings, device=device)
            agent = algorithm.build(setup)
        elif name.kind == "code":
            agent = self._from_code(name, setup)
        else:
            raise InputError(f"{name.text} is a program of its own, and cannot be loaded")
        device = getattr(agent, "setup", setup).device
        self.about |= {"agent": name.text, "device": device, "settings": json.dumps(setup.settings)}
        return agent

    def _from_code(self, name: AgentName, setup: Setup) -> Agent:
        if self._alone:
            os.chdir(name.folder or Path.cwd())
            random.seed(setup.seed)
            np.random.seed(setup.seed)
        build = agents.load(name.target)
        # Only code that has brought in torch is worth the search for a GPU.
        wanted = "cpu" if setup.device == "auto" and "torch" not in sys.modules else setup.device
        return build(replace(setup, device=devices.resolve(wanted, self._rank)))
