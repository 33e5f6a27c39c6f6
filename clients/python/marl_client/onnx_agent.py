"""Plays an ONNX model that has the inputs and outputs of `marl export`, without torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from marl import actions, spaces
from marl.agent import Agent, Setup
from marl.batch import Array, Batch
from marl.description import Seat, describe_spaces
from marl.errors import ArenaError, InputError
from marl.rows import Rows
from marl.spaces import Space

# Unless this is set before onnxruntime is imported, it reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

SAVED = "weights.onnx"
SPACES = "marl.spaces"
"""The key of the metadata in which an exported model has `describe_spaces` of its seat."""
_RANDOM_OPERATORS = ("Random", "Multinomial", "Bernoulli")


def input_names(space: Space) -> dict[int, str]:
    """For each leaf of an observation but its mask, by position: the input that takes it."""
    read = spaces.without_mask(space)
    return {i: "observation" + leaf.path * (len(read) > 1) for i, leaf in read.items()}


class Port(NamedTuple):
    """An input or an output, as a model declares it. A length that it leaves open is None."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> Self:
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return cls(np.dtype(dtype), shape if tensor.HasField("shape") else None)

    def holds(self, row: Sequence[int | None]) -> bool:
        """Whether it takes rows of this shape: any number of them, or one at a time."""
        if self.shape is None:
            return True
        return len(self.shape) == 1 + len(row) and all(
            own in (None, wanted) for own, wanted in zip(self.shape, (1, *row), strict=True)
        )

    def __str__(self) -> str:
        lengths = [length or ("?" if i else "rows") for i, length in enumerate(self.shape or ())]
        return f"{self.dtype} [{', '.join(map(str, lengths))}]"


class Model:
    """A model's bytes, and what it declares. None of it is run here."""

    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name = data, name
        try:
            model = onnx.ModelProto.FromString(data)
        except DecodeError:
            model = onnx.ModelProto()
        if not (model.graph.output and model.opset_import):
            raise InputError(f"{name} is damaged, or is not an ONNX model. Export it again.")
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.is_random = False
        for part in _messages(model):
            if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
                raise InputError(
                    f"{name} keeps weights in another file, which is not read. Save it as one "
                    "file: in torch.onnx.export, with external_data=False."
                )
            if isinstance(part, onnx.NodeProto):
                self.is_random |= str(part.op_type).startswith(_RANDOM_OPERATORS)
        graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
        try:
            self.inputs = {v.name: Port.of(v) for v in graph.input if v.name not in weights}
            self.outputs = {value.name: Port.of(value) for value in graph.output}
        except KeyError:
            raise InputError(f"{name} has an input or an output that is not a tensor") from None
        state = self.inputs.get("state")
        if state and not (state.shape and all(state.shape[1:]) and "next_state" in self.outputs):
            raise InputError(
                f"{name} takes a `state`, so it must declare all its lengths but the first, and "
                "return `next_state`"
            )

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            return cls(Path(path).read_bytes(), path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def require_fit(self, seat: Seat) -> None:
        """Raise unless the seat has all that the model takes, and the model returns its action."""
        refusal = f"{self.name} does not fit seat {seat.name}"
        if (own := self.metadata.get(SPACES)) and own != describe_spaces(seat):
            raise InputError(
                f"{refusal}: it is for {own}, and the seat has {describe_spaces(seat)}"
            )
        leaves = spaces.leaves(seat.observation_space)
        offered: dict[str, Sequence[int | None]] = {
            name: leaves[i].shape for name, i in _leaves_by_name(seat.observation_space).items()
        }
        if size := spaces.mask_size(seat.action_space):
            offered["mask"] = (size,)
        state = self.inputs.get("state")
        offered["state"] = state.shape[1:] if state and state.shape else ()
        if unknown := [name for name in self.inputs if name not in offered]:
            raise InputError(f"{refusal}: it takes {unknown[0]!r}, not one of {', '.join(offered)}")
        wanted = {f"action{leaf.path}": leaf.shape for leaf in spaces.leaves(seat.action_space)}
        if missing := [name for name in wanted if name not in self.outputs]:
            raise InputError(f"{refusal}: it returns {', '.join(self.outputs)}, not {missing[0]}")
        ports = self.inputs | {name: self.outputs[name] for name in wanted}
        for name, port in ports.items():
            if not port.holds(row := (offered | wanted)[name]):
                needed = ", ".join(map(str, ("rows", *row)))
                raise InputError(f"{refusal}: its {name} is {port}, and must be [{needed}]")


def _leaves_by_name(space: Space) -> dict[str, int]:
    """Every name by which a model may ask for a leaf of an observation, and the leaf's position."""
    usual = {name: i for i, name in input_names(space).items()}
    return usual | {f"observation{leaf.path}": i for i, leaf in enumerate(spaces.leaves(space))}


def _messages(message: Message) -> Iterator[Message]:
    """All within it, at any depth: a tensor may be in an attribute, a subgraph or a function."""
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield part
                yield from _messages(part)


class OnnxAgent(Agent):
    """Keeps a model's state for each seat and copy, and begins each episode with zeros.

    It saves the model, so a run does not depend on the file that its opponent came from.
    """

    def __init__(self, setup: Setup, model: Model) -> None:
        super().__init__(setup)
        self._leaves = {n: _leaves_by_name(s.observation_space) for n, s in setup.seats.items()}
        self._start(model)

    def _start(self, model: Model) -> None:
        for seat in self.setup.seats.values():
            model.require_fit(seat)
        self._model, self._session = model, _session(model, self.setup.seed)
        self._one_at_a_time = any(p.shape and p.shape[0] == 1 for p in model.inputs.values())
        # For each seat: each copy's state, and the episode that it is from.
        self._states: dict[str, tuple[Array, Array]] = {}
        if (state := model.inputs.get("state")) and state.shape:
            copies, shape = self.setup.copies, [length or 0 for length in state.shape[1:]]
            for name in self.setup.seats:
                self._states[name] = np.zeros((copies, *shape), state.dtype), np.full(copies, -1)

    def act(self, rows: Rows) -> Batch:
        outputs, space = self._run(rows), self.setup.seats[rows.seat].action_space
        if self._states:
            states, episodes = self._states[rows.seat]
            if outputs["next_state"].shape != (shape := (len(rows), *states.shape[1:])):
                raise InputError(f"{self._model.name} must return a next_state of {list(shape)}")
            states[rows.copy], episodes[rows.copy] = outputs["next_state"], rows.episode
        return spaces.nest(space, (outputs[f"action{leaf.path}"] for leaf in spaces.leaves(space)))

    def probabilities(self, rows: Rows) -> Array:
        """1 for the choices that the model makes, and 0 for the rest."""
        seat = self.setup.seats[rows.seat]
        space = seat.action_space
        if self._model.is_random or not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            raise InputError(
                f"{self._model.name} has no probabilities: its actions are random or not discrete"
            )
        start, count = actions.choices(space)
        action = actions.conform(space, self._run(rows)["action"], actions.binding(seat, rows))
        taken = np.asarray(action) - start
        counts, choices = np.broadcast_to(count, space.shape or ()), taken.reshape(len(rows), -1)
        parts = zip(choices.T, counts.ravel(), strict=True)
        return np.hstack([part[:, None] == np.arange(n) for part, n in parts], dtype=np.float32)

    def save(self) -> Mapping[str, bytes]:
        return {SAVED: self._model.data}

    def load(self, state: Mapping[str, bytes]) -> None:
        if state.get(SAVED, self._model.data) != self._model.data:
            self._start(Model(state[SAVED], self._model.name))

    def _run(self, rows: Rows) -> dict[str, Array]:
        given = self._inputs(rows)
        inputs = {n: np.asarray(given[n], port.dtype) for n, port in self._model.inputs.items()}
        names = list(self._model.outputs)
        try:
            if not self._one_at_a_time:
                return dict(zip(names, self._session.run(names, inputs), strict=True))
            singles = ({name: a[i : i + 1] for name, a in inputs.items()} for i in range(len(rows)))
            columns = zip(*(self._session.run(names, single) for single in singles), strict=True)
            return dict(zip(names, map(np.concatenate, columns), strict=True))
        except Exception as error:  # onnxruntime's errors have no other base.
            raise ArenaError(f"{self._model.name} failed on {len(rows)} rows: {error}") from None

    def _inputs(self, rows: Rows) -> dict[str, Array]:
        seat = self.setup.seats[rows.seat]
        leaves = spaces.flatten(seat.observation_space, rows.observation)
        inputs = {name: leaves[i] for name, i in self._leaves[rows.seat].items()}
        size = spaces.mask_size(seat.action_space)
        inputs["mask"] = np.ones((len(rows), size), bool) if rows.mask is None else rows.mask
        if self._states:
            states, episodes = self._states[rows.seat]
            inputs["state"] = states[rows.copy]
            inputs["state"][(rows.move == 0) | (episodes[rows.copy] != rows.episode)] = 0
        return inputs


def _session(model: Model, seed: int) -> Any:
    import onnxruntime  # Not at the top: a server's process checks models, and runs none.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Other players share the cores.
    options.log_severity_level = 4  # What it would log is in its exceptions.
    # It would also take bytes in a format of its own, which `Model` has not looked into.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    onnxruntime.set_seed(seed % 2**31)  # For the model's random operators.
    try:
        return onnxruntime.InferenceSession(model.data, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"onnxruntime cannot load {model.name}: {error}") from None
