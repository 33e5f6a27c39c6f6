"""A new algorithm from `marl.blocks`: Munchausen DQN (Vieillard et al., 2020).

marl train CartPole-v1 --seat agent_0=examples/munchausen.py:Munchausen --steps 100000
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch

import marl
from marl import blocks


class Munchausen(marl.Agent):
    """Soft Q-learning that adds the policy's own log-probability to each reward."""

    declared_settings: ClassVar = {"lr": 2e-3, "gamma": 0.99, "temperature": 0.03, "alpha": 0.9}

    def __init__(self, setup: marl.Setup) -> None:
        super().__init__(setup)
        seat, rng = setup.seat, np.random.default_rng(setup.seed)
        self.lessons = marl.LessonRequest(batch_size=128, rate=1 / 8)
        self.encode = blocks.ObservationEncoder(seat.observation_space, setup.device)
        self.q = blocks.network(self.encode, seat.action_space.n, rng).to(setup.device)
        self.target = blocks.TargetNetwork(self.q)
        self.explorer = blocks.EpsilonGreedyPolicy(1.0, 0.05, 5e-4, rng)
        self.adam = torch.optim.Adam(self.q.parameters(), setup.settings["lr"], fused=True)
        training = {"target": self.target, "explorer": self.explorer, "adam": self.adam, "rng": rng}
        self.checkpointer = blocks.Checkpointer({"encoder": self.encode, "q": self.q}, training)

    @torch.no_grad()
    def act(self, rows: marl.Rows) -> np.ndarray:
        values = self.q(self.encode(rows.observation))
        return self.explorer.choose(values, rows.mask, explore=self.setup.training)

    def learn(self, lesson: marl.Lesson) -> marl.Report:
        batch, settings, device = lesson.transitions, self.setup.settings, self.setup.device
        reward = torch.tensor(batch.reward, dtype=torch.float32, device=device)
        discount = torch.tensor(batch.discount, device=device)
        taken = torch.arange(len(batch)), torch.tensor(batch.action)
        self.encode.fit(batch.observation)
        features = self.encode(batch.observation)

        values, soft_value = self.soft_values(features, batch.mask)
        bonus = settings["alpha"] * (values[taken] - soft_value).clamp(min=-1)
        _, next_value = self.soft_values(self.encode(batch.next_observation), batch.next_mask)
        target = reward + bonus + settings["gamma"] * discount * next_value
        loss = torch.nn.functional.mse_loss(self.q(features)[taken], target)

        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.target.polyak_update(0.05)
        self.explorer.advance()
        return marl.Report({"loss": loss.item(), "epsilon": self.explorer.epsilon})

    def soft_values(self, features: torch.Tensor, mask: np.ndarray | None) -> tuple:
        """The target's Q-values, and their soft maximum over the legal actions."""
        values, temperature = self.target.network(features), self.setup.settings["temperature"]
        if mask is not None:  # A final mask may allow nothing.
            values[torch.tensor(~mask & mask.any(axis=1, keepdims=True))] = -1e9
        return values, temperature * (values / temperature).logsumexp(dim=1)

    def save(self) -> Mapping[str, bytes]:
        return self.checkpointer.save()

    def load(self, state: Mapping[str, bytes]) -> None:
        self.checkpointer.load(state)
