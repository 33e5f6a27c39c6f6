"""Runs that are written without a match, and onnxruntime as another program would use it."""

import numpy as np
import torch

import marl_arena
from marl import Setup, actions, spaces
from marl.description import EnvDescription
from marl.learners import ALGORITHMS
from marl.wire.parts import to_chunks
from marl_arena.runs.checkpoint import SavedAgent, write_checkpoint
from marl_arena.runs.run import Run
from marl_client import onnx_agent
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig


def described(*seats):
    names = (tuple(seat.name for seat in seats),)
    by_name = {seat.name: seat for seat in seats}
    return EnvDescription("toy", {}, "parallel", by_name, names, names, True, False, None)


def write_run(path, agent, seats, settings=None, files=None):
    run = Run(path, described(*seats), None, {})
    files = {"match.json": b"{}"} | {f"players/0/{n}": data for n, data in (files or {}).items()}
    run.write_settings()
    saved = SavedAgent([seat.name for seat in seats], agent, settings or {})
    write_checkpoint(run.checkpoints, to_chunks(files), [saved], step=1)
    return path


def trained_run(path, algorithm, *seats, **settings):
    """With fitted statistics, and weights that are far from the first and give varied actions."""
    env, rng = described(*seats), np.random.default_rng(0)
    learner = ALGORITHMS[algorithm].build(
        Setup(seats=env.seats, sides=env.sides, settings=settings)
    )
    for part in getattr(learner, "groups", [learner]):
        seat = part.view.seat(part.setup.seat) if part.view else part.setup.seat
        part.encode.fit(observations(seat.observation_space, 50, rng))
        for weights in part.networks.parameters():
            scale = weights.shape[-1] ** -0.5 if weights.dim() > 1 else 0.05
            weights.data += torch.tensor(rng.normal(0, scale, weights.shape), dtype=torch.float32)
    settings = learner.settings.model_dump(mode="json")
    return write_run(path, algorithm, seats, settings, learner.save())


def write_model(out, env, algorithm="ppo", **settings):
    """Export a policy for the env's first seat. Returns its run."""
    seats = describe(EnvConfig(env, {})).seats.values()
    run = trained_run(out.with_suffix(""), algorithm, *seats, **settings)
    marl_arena.export(run, out=out)
    return run


def observations(space, count, rng):
    """An image's rows differ in brightness, which noise alone would hide from a convolution."""
    leaves = spaces.flatten(space, actions.sample(space, count, None, rng))
    for leaf in leaves:
        if leaf.dtype == np.uint8 and leaf.ndim > 2:
            leaf >>= rng.integers(4, size=(*leaf.shape[:2], *[1] * (leaf.ndim - 2)), dtype=np.uint8)
    return spaces.nest(space, leaves)


def masks(seat, count, rng):
    """Random ones, in which each part of an action has a legal choice."""
    if not seat.masked:
        return None
    parts = []
    for choices in np.ravel(actions.choices(seat.action_space)[1]):
        parts.append(part := rng.random((count, choices)) < 0.6)
        part[np.arange(count), rng.integers(choices, size=count)] = True
    return np.hstack(parts)


class Session:
    """Runs a model by its documented inputs, and keeps its state."""

    def __init__(self, path, seat):
        import onnxruntime  # After onnx_agent, which turns off its telemetry.

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._space = seat.observation_space
        self.inputs = {each.name: each for each in self._session.get_inputs()}
        self.state = None

    def act(self, seen, mask=None):
        leaves = spaces.flatten(self._space, seen)
        given = {name: leaves[i] for i, name in onnx_agent.input_names(self._space).items()}
        given |= {} if mask is None else {"mask": mask}
        if "state" not in self.inputs:
            return self._session.run(["action"], given)[0]
        if self.state is None:
            self.state = np.zeros((len(leaves[0]), self.inputs["state"].shape[1]), np.float32)
        given["state"] = self.state
        action, self.state = self._session.run(["action", "next_state"], given)
        return action
