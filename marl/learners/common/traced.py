"""A learner's greedy policy as an ONNX model, from the env's observation to the env's action.

The networks are traced as they are. Around them, this repeats in torch what `ImagePreprocessor`,
`Encoder`, `DiscreteLayout` and `ActionScale` do in NumPy and Pillow, with the same rounding.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.typing import DTypeLike
from onnx import helper
from PIL import Image
from torch import Tensor, nn

from marl import spaces
from marl.description import Seat
from marl.learners.common.encoding import ActionScale, DiscreteLayout, Encoder
from marl.learners.common.networks import GreedyActor
from marl.learners.common.normaliser import CLIP
from marl.learners.common.recurrent import RecurrentNetwork
from marl.replay.preprocessing import View, has_channels_first, image_shape, is_image
from marl.spaces import Leaf

OPSET = 17
_LUMA = (19595.0, 38470.0, 7471.0)
"""Pillow's weights of red, green and blue, out of 2 ** 16."""
_ONE = 2.0**22
"""Pillow resizes in fixed point, where this stands for 1."""


class Port(NamedTuple):
    """An input or an output of a model. Its shape is that of one row."""

    name: str
    dtype: DTypeLike
    shape: tuple[int, ...]

    def declaration(self) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return helper.make_tensor_value_info(self.name, kind, ["rows", *self.shape])


def to_onnx(
    actor: GreedyActor, seat: Seat, view: View | None, names: Mapping[int, str]
) -> onnx.ModelProto:
    """`names` has the input's name for each leaf that the encoder reads, by its position."""
    policy = TracedPolicy(actor, seat, view or View(), names)
    # Torch lacks some of NumPy's dtypes. So each input is traced as int8, which makes its first
    # operator a cast from whatever it is then declared to be. The action's cast is added last.
    examples = [torch.zeros(2, *port.shape, dtype=torch.int8) for port in policy.inputs]
    action, *rest = policy.outputs
    file, is_fused = io.BytesIO(), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # ONNX has no form of the fused attention.
    try:
        with torch.no_grad():
            torch.onnx.export(
                policy.eval(),
                tuple(examples),
                file,  # type: ignore[arg-type]
                input_names=[port.name for port in policy.inputs],
                output_names=["uncast_action", *(port.name for port in rest)],
                dynamic_axes={port.name: {0: "rows"} for port in policy.inputs},
                opset_version=OPSET,
                dynamo=False,  # The newer exporter needs onnxscript, a recent torch, and seconds.
            )
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fused)
    model = onnx.load_from_string(file.getvalue())
    graph, kind = model.graph, action.declaration().type.tensor_type.elem_type
    graph.node.append(helper.make_node("Cast", ["uncast_action"], [action.name], to=kind))
    for declared, ports in ((graph.input, policy.inputs), (graph.output, policy.outputs)):
        del declared[:]
        declared.extend(port.declaration() for port in ports)
    return model


class TracedPolicy(nn.Module):
    """Takes a tensor for each of `inputs`, and returns one for each of `outputs`.

    The state is the network's memory, each leaf's earlier frames and, if there are any, a 1 that
    tells them from the zeros with which an episode begins.
    """

    def __init__(
        self, actor: GreedyActor, seat: Seat, view: View, names: Mapping[int, str]
    ) -> None:
        super().__init__()
        given, viewed = (spaces.leaves(s.observation_space) for s in (seat, view.seat(seat)))
        changed = view.changes(seat) if view != View() else []
        # A leaf with no numbers is an input that nothing reads.
        self._read = {i: name for i, name in names.items() if math.prod(given[i].shape)}
        self._views = [LeafView(given[i], view if i in changed else View()) for i in self._read]
        self._encoders = [LeafEncoder(actor.encode, i, viewed[i]) for i in self._read]
        self._ids = None
        if len(actor.encode.leaves) > len(names):
            ids = DiscreteLayout(actor.encode.leaves[-1])
            self._ids = ids.one_hot(np.array([seat.index]), "cpu")
        self.network, self._head = actor.network, actor.head
        space = seat.action_space
        self._to_env = BoxAction(space) if isinstance(space, Box) else DiscreteAction(space)

        memory = actor.network.state_size if isinstance(actor.network, RecurrentNetwork) else 0
        stacks = [each.state_size for each in self._views]
        self._sizes = [memory, *stacks, int(any(stacks))]
        self.inputs = [Port(name, given[i].dtype, given[i].shape) for i, name in names.items()]
        self.outputs = [Port("action", np.dtype(space.dtype), space.shape or ())]
        if seat.masked:
            self.inputs.append(Port("mask", bool, (spaces.mask_size(space),)))
        if size := sum(self._sizes):
            self.inputs.append(Port("state", np.float32, (size,)))
            self.outputs.append(Port("next_state", np.float32, (size,)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = {port.name: each for port, each in zip(self.inputs, inputs, strict=True)}
        mask = given["mask"].bool() if "mask" in given else None
        state = given["state"].float() if "state" in given else None
        memory, *earlier, has_begun = self._split(state)
        parts, kept = [], []
        for name, view, encode, frames in zip(
            self._read.values(), self._views, self._encoders, earlier, strict=True
        ):
            values = view.frame(given[name])
            if frames is not None and has_begun is not None:
                values, frames = view.push(values, frames, has_begun > 0)
                kept.append(frames)
            parts.append(encode(values.flatten(1)))
        if self._ids is not None:
            parts.append(self._ids.expand(parts[0].shape[0], -1))
        features = torch.cat(parts, dim=1)
        if has_begun is not None:
            kept.append(torch.ones_like(has_begun))
        if isinstance(self.network, RecurrentNetwork) and memory is not None:
            outputs, memory = self.network.step(features, memory)
            kept.insert(0, memory)
        else:
            outputs = self.network(features)
        action = self._to_env(self._head(outputs), mask)
        return (action, torch.cat(kept, dim=1)) if kept else (action,)

    def _split(self, state: Tensor | None) -> Sequence[Tensor | None]:
        """Its parts, with None for each that is empty."""
        parts = iter(() if state is None else state.split([*filter(None, self._sizes)], dim=1))  # type: ignore[no-untyped-call]
        return [next(parts) if size else None for size in self._sizes]


class LeafView:
    """`ImagePreprocessor` for one leaf. Its values are float64, or an image's float32."""

    def __init__(self, leaf: Leaf, view: View) -> None:
        self._given, self._view = leaf.shape, view
        self._is_image = is_image(leaf.space)
        self._shape = leaf.shape or (1,)
        """Of one frame."""
        if self._is_image and view != View():
            *size, channels = image_shape(leaf.shape)
            self._shape = (*(view.size or size), 1 if view.greyscale else channels)
            self._passes = _resizing(size, view.size) if view.size else []
        # A number that a float32 cannot hold is kept as the sum of two.
        is_wide = isinstance(leaf.space, Box) and not np.can_cast(leaf.dtype, np.float32)
        self._terms = 2 if is_wide else 1
        self.state_size = self._terms * (view.frames - 1) * math.prod(self._shape)

    def frame(self, leaf: Tensor) -> Tensor:
        if not self._is_image:
            return leaf.double().reshape(-1, *self._shape)
        if self._view == View():
            return leaf.float()
        image = leaf.float().reshape(-1, *(*self._given, 1)[:3])
        image = image if has_channels_first(self._given) else image.permute(0, 3, 1, 2)
        if self._view.greyscale:
            image = _grey(image, channels=image_shape(self._given)[2])
        for axis, weights in self._passes:
            # onnxruntime 1.20 would fuse a transpose of the image into an operator that it lacks.
            summed = weights @ image.double() if axis == 2 else image.double() @ weights
            image = _rounded(summed, _ONE)
        return image.float().permute(0, 2, 3, 1)

    def push(self, frame: Tensor, state: Tensor, has_begun: Tensor) -> tuple[Tensor, Tensor]:
        """The stack that ends with this frame, and the next state. A first frame fills it."""
        terms = state.to(frame.dtype).reshape(-1, self._terms, self.state_size // self._terms)
        filled = torch.cat([frame] * (self._view.frames - 1), dim=-1)
        earlier = terms.sum(dim=1).where(has_begun, filled.flatten(1)).reshape_as(filled)
        stack = torch.cat([earlier, frame], dim=-1)
        kept = stack[..., self._shape[-1] :].flatten(1)
        rounded = kept.float()
        remainder = [(kept - rounded.double()).float()] if self._terms == 2 else []
        return stack, torch.cat([rounded, *remainder], dim=1)


def _grey(image: Tensor, channels: int) -> Tensor:
    """[rows, channels, height, width] to one channel."""
    if channels != 3:
        return (image.sum(dim=1, keepdim=True) / channels).round()
    red, green, blue = (image[:, i : i + 1] * weight for i, weight in enumerate(_LUMA))
    return _rounded(red + green + blue, 2.0**16)


def _resizing(old: Sequence[int], new: Sequence[int]) -> list[tuple[int, Tensor]]:
    """Pillow's two passes, each as its axis in [rows, channels, height, width] and its weights.

    It rounds between them, and their order depends on its version and on the sizes. So it is asked.
    The height's weights are [new, old], since they multiply from the left.
    """
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=old, dtype=np.uint8))
    size, box = (new[1], new[0]), Image.Resampling.BOX
    width_first = noise.resize((new[1], old[0]), box).resize(size, box) == noise.resize(size, box)
    passes = [(2, _pass_weights(old[0], new[0]).T), (3, _pass_weights(old[1], new[1]))]
    return passes[::-1] if width_first else passes


def _pass_weights(old: int, new: int) -> Tensor:
    """[old, new]: how much each pixel adds to each new one, in fixed point."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    covered = np.asarray(identity.resize((new, old), Image.Resampling.BOX)) > 0
    return torch.tensor(np.floor(covered / covered.sum(axis=0) * _ONE + 0.5))


def _rounded(fixed_point: Tensor, one: float) -> Tensor:
    """To whole numbers, with halves up. None is negative."""
    return ((fixed_point + one / 2) / one).int().to(fixed_point.dtype)


class LeafEncoder:
    """`Encoder` for the leaf at one position: [rows, numbers] to float32 [rows, features]."""

    def __init__(self, encode: Encoder, position: int, leaf: Leaf) -> None:
        self._brightest = encode.brightest.get(position)
        self._statistics = self._choices = None
        if normaliser := encode.normalisers.get(position):
            statistics = (normaliser.mean, normaliser.scale, normaliser.centre)
            self._statistics = [torch.tensor(each) for each in statistics]
        if isinstance(leaf.space, Discrete | MultiDiscrete):
            layout = DiscreteLayout(leaf.space)
            part, choice = layout.exists.nonzero()
            self._choices = torch.tensor(part), torch.tensor(layout.start[part] + choice)

    def __call__(self, values: Tensor) -> Tensor:
        if self._choices:
            part, value = self._choices
            return (values.long()[:, part] == value).float()
        if self._statistics:
            mean, scale, centre = self._statistics
            return ((values - mean) * scale + centre).float().clamp(-CLIP, CLIP)
        return values.float() / self._brightest if self._brightest else values.float()


class DiscreteAction:
    """Each part's legal choice with the highest score, as a value of the space."""

    def __init__(self, space: spaces.Space) -> None:
        layout = DiscreteLayout(space)
        self._shape, self._padded = space.shape or (), layout.shape
        self._start, self._columns = torch.tensor(layout.start), torch.tensor(layout.columns)
        self._exists = torch.tensor(layout.exists)

    def __call__(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        legal = self._exists if mask is None else mask[:, self._columns] & self._exists
        choice = scores.reshape(-1, *self._padded).where(legal, -torch.inf).argmax(dim=2)
        return (choice + self._start).reshape(-1, *self._shape)


class BoxAction:
    """`ActionScale.to_env`."""

    def __init__(self, space: Box) -> None:
        scale, self._shape = ActionScale(space), space.shape
        self._centre, self._radius, self._low, self._high = (
            torch.tensor(each.ravel(), dtype=torch.float64)
            for each in (scale.centre, scale.radius, space.low, space.high)
        )

    def __call__(self, scaled: Tensor, mask: Tensor | None) -> Tensor:
        action = self._centre + self._radius * scaled.double()
        return action.maximum(self._low).minimum(self._high).reshape(-1, *self._shape)
