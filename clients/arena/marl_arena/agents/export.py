"""`export`: a run's policy as an ONNX model."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format

from marl import actions, spaces
from marl.description import Seat, describe_spaces
from marl.errors import ArenaError, InputError
from marl.learners import ALGORITHMS
from marl.system.files import replacing
from marl.wire.envs import encode_seat
from marl_arena import console
from marl_arena.agents.policy import SEAT, Policy, SavedPolicy, playing_model
from marl_client.names import names_model
from marl_client.onnx_agent import SPACES, Model, input_names

_TRIAL_ROWS, _TRIAL_MOVES = (1, 33), 3
_NEAR_TIES = 0.02
"""The share of the trial's actions that may differ, since two runtimes round differently."""


@dataclass(frozen=True)
class Export:
    """The result of `export`."""

    out: str
    seat: str
    step: int
    """That of the checkpoint."""
    inputs: dict[str, str]
    """Each one's dtype and shape, by its name."""
    outputs: dict[str, str]
    warnings: list[str]
    """Why the model may not play as was wanted."""


def export(
    run: str | os.PathLike[str],
    seat: str | None = None,
    *,
    out: str | os.PathLike[str],
    trust: bool = False,
) -> Export:
    """Write the greedy policy in one seat of RUN, or of RUN@STEP, as the ONNX model `out`.

    `seat` and `trust` are as for `load`. The model is first tried against the run's own policy,
    and is written only if they agree.
    """
    path, notes = Path(out).expanduser(), console.Warnings(shown=True)
    if not names_model(str(path)):
        raise InputError(f"a model's name must end in .onnx, unlike {path}")
    source = SavedPolicy.open(run, seat)
    saved, name = source.saved, source.seat.name
    if saved.agent not in ALGORITHMS:
        raise InputError(
            f"only a built-in learner can be exported, and in {run}, {name} is played by "
            f"{saved.agent}"
        )
    source = source.checked(trust, greedy=True if "greedy" in saved.settings else None)
    if saved.settings.get("greedy") is False:
        notes.add(f"{run} samples its actions, and the model always takes the likeliest.")
    if saved.settings.get("agent_id") and len(saved.seats) > 1 and seat != name:
        notes.add(f"the policy is told its seat, and this model is {name}'s. Choose with --seat.")

    with _naming_the_network(saved.settings.get("network"), notes):
        model = Model(_trace(source).SerializeToString(), "the model")
        _compare(source.policy(), playing_model(model, source.seat), source.seat)
    with replacing(path) as file:
        file.write(model.data)
    inputs, outputs = (
        {n: str(p) for n, p in each.items()} for each in (model.inputs, model.outputs)
    )
    return Export(str(path), name, source.checkpoint.step, inputs, outputs, notes.texts)


def _trace(source: SavedPolicy) -> onnx.ModelProto:
    from marl.learners.common import traced  # Torch takes seconds, so errors are looked for first.

    seat, learner = source.seat, source.agent().inner
    actor = learner.greedy_actor()  # type: ignore[attr-defined]
    model = traced.to_onnx(actor, seat, learner.view, input_names(seat.observation_space))
    described = json_format.MessageToJson(encode_seat(seat), indent=None)
    onnx.helper.set_model_props(model, {SPACES: describe_spaces(seat), SEAT: described})
    return model


def _compare(policy: Policy, exported: Policy, seat: Seat) -> None:
    """Play both on random observations. Tracing would not notice a path that it had not taken."""
    rng, same = np.random.default_rng(0), []
    for rows in _TRIAL_ROWS:
        size = spaces.mask_size(seat.action_space)
        masks = np.ones((rows, size), bool) if seat.masked else None
        for _ in range(_TRIAL_MOVES):
            seen = actions.sample(seat.observation_space, rows, None, rng)
            own, other = (np.asarray(each.act_batch(seen, masks)) for each in (policy, exported))
            margin = 1e-3 * max(1.0, np.abs(own).max()) if own.dtype.kind == "f" else 0
            same += np.isclose(own, other, rtol=0, atol=margin).ravel().tolist()
        policy.reset()
        exported.reset()
    if (differing := 1 - np.mean(same)) > _NEAR_TIES:
        raise ArenaError(f"the model differs from the policy in {differing:.0%} of its actions")


@contextmanager
def _naming_the_network(network: str | None, notes: console.Warnings) -> Iterator[None]:
    """Blame a user's network for what goes wrong, and pass on what tracing has doubts about."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except Exception as error:
            if network is None:
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"network={network} cannot be exported: {cause}. It may use only what ONNX has, "
                "must not branch on its input's values, and must count rows by shape[0], not len."
            ) from None
    own_file = network and network.rpartition(":")[0]
    for each in caught:
        if each.filename == own_file and str(each.message).startswith("Converting a tensor"):
            notes.add(
                f"{each.filename}:{each.lineno} turns a tensor into a Python value, which is a "
                "constant in the model. That is wrong if it depends on the observation."
            )
