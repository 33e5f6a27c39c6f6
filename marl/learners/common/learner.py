"""What every built-in learner has: its settings, its random generator, `save` and `load`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from marl import spaces
from marl.agent import Agent, Setup
from marl.batch import Array
from marl.errors import ArenaError, InputError
from marl.learners.common import checkpoints
from marl.learners.common.checkpoints import TRAINING, WEIGHTS, Stateful, checksum
from marl.learners.common.distributions import CONTINUOUS
from marl.learners.common.encoding import STATISTICS, Encoder
from marl.learners.common.networks import GreedyActor
from marl.learners.common.optimisers import TargetNetwork
from marl.learners.settings.base import Settings
from marl.rows import Rows

SettingsT = TypeVar("SettingsT", bound=Settings)


class Learner(Agent, Generic[SettingsT]):
    """A subclass fills in `networks` and, if it trains, `training_state`.

    The names in both, and the networks' attribute names, are keys in stored checkpoints.
    """

    def __init__(self, setup: Setup, settings: SettingsT) -> None:
        super().__init__(setup)
        _keep_freed_memory()
        self.settings = settings
        self.view = settings.view()
        self.rng = np.random.default_rng(setup.seed)
        self.encode = Encoder.of(setup.seat, settings, setup.device, settings.agent_ids(setup))
        self.networks = nn.ModuleDict()
        """With the encoder's statistics, these are the weights, which are enough to play."""
        self.training_state: dict[str, Stateful] = {}
        """All else that resuming needs. It is restored in this order."""

    def greedy_actor(self) -> GreedyActor:
        raise NotImplementedError

    def probabilities(self, rows: Rows) -> Array:
        raise InputError(CONTINUOUS)

    def weights(self) -> dict[str, Array]:
        return checkpoints.to_arrays(self.networks.state_dict()) | self.encode.state()

    def save(self) -> Mapping[str, bytes]:
        weights = self.weights()
        # Only parameters: a buffer may hold an infinity, as an attention mask does.
        if not all(
            np.isfinite(weights[name]).all() for name, _ in self.networks.named_parameters()
        ):
            raise ArenaError("learning diverged: the weights are not finite. Lower lr.")
        files = {WEIGHTS: checkpoints.pack(weights, self._purpose)}
        if self.training_state:
            training = checkpoints.gather(self.training_state)
            files[TRAINING] = checkpoints.pack(training, checksum(weights))
        return files

    def load(self, state: Mapping[str, bytes]) -> None:
        """Given only weights, target networks start as their copies. A refusal changes nothing."""
        weights = self._read_weights(state)
        if resumes := bool(self.training_state) and TRAINING in state:
            checkpoints.resume(self.training_state, state[TRAINING], weights)
        checkpoints.fill(self.networks.state_dict(), weights)
        self.encode.restore(weights)
        for part in self.training_state.values():
            if isinstance(part, TargetNetwork) and not resumes:
                part.polyak_update(tau=1.0)

    @property
    def _purpose(self) -> str:
        seat = self.setup.seat
        return (
            f"{self.settings.algorithm} with observations {spaces.brief(seat.observation_space)} "
            f"and actions {spaces.brief(seat.action_space)}"
        )

    def _read_weights(self, files: Mapping[str, bytes]) -> dict[str, Array]:
        if WEIGHTS not in files:
            raise InputError(f"the checkpoint has no {WEIGHTS}. Use another.")
        weights, purpose = checkpoints.unpack(WEIGHTS, files[WEIGHTS])
        if purpose != self._purpose:
            raise InputError(
                f"the weights are for {purpose}, not for {self._purpose}. "
                "Use the algorithm, env and arguments that they were trained with."
            )
        if not self.settings.normalise and any(name.startswith(STATISTICS) for name in weights):
            raise InputError("the weights are for normalised observations. Leave normalise unset.")
        if shapes(self.networks.state_dict()) != shapes(weights):
            raise InputError(
                "the weights are for networks of other sizes. Set hidden, network, recurrent, "
                "agent_id, resize, greyscale and frames as they were in their run. With agent_id, "
                "the env must also have as many seats."
            )
        return weights


@dataclass(frozen=True)
class CentralNetworkState:
    """Saves a network that fits one match's seats and state alone, and so is not a weight."""

    name: str
    network: nn.Module
    encode_state: Encoder | None

    def state(self) -> Mapping[str, Array]:
        statistics = self.encode_state.state() if self.encode_state else {}
        return checkpoints.to_arrays(self.network.state_dict()) | statistics

    def restore(self, state: Mapping[str, Array]) -> None:
        own = self.network.state_dict()
        if shapes(own) != shapes(state):
            raise InputError(
                f"{self.name} was saved for another state or other seats. "
                "Resume in a match like the first, or start from the weights with --set init=RUN."
            )
        checkpoints.fill(own, state)
        if self.encode_state:
            self.encode_state.restore(state)


def _keep_freed_memory() -> None:
    """Once it has freed a large block, glibc keeps twice as much, and reuses it.

    Otherwise each update hands its activations' pages back to the system, and the next faults on
    every one of them.
    """
    np.empty(16 << 20, np.uint8)


def shapes(weights: Mapping[str, Array | Tensor]) -> dict[str, tuple[int, ...]]:
    """Those of the networks, without an encoder's statistics."""
    return {k: tuple(each.shape) for k, each in weights.items() if not k.startswith(STATISTICS)}
