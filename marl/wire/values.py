"""Python values to and from `Value` messages, with their types."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from marl.errors import InputError
from marl.v1.env_pb2 import Value
from marl.wire.tensors import decode_tensor, write_tensor

DEPTH = 32
"""Each level is two messages, and protobuf parses no more than a hundred."""
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, bool, list, dict)}


def refuse(value: object) -> NoReturn:
    raise InputError(
        f"a {type(value).__name__} cannot be sent to an env: use numbers, text, arrays, "
        f"and lists, tuples, sets or dicts of them, at most {DEPTH} deep"
    )


def write_value(
    message: Value, value: Any, otherwise: Callable[[Any], str] = refuse, depth: int = DEPTH
) -> None:
    """Fill a message in place. `otherwise` gives the text for a value that has no encoding."""

    def write_all(messages: Any, values: Iterable[Any]) -> None:
        for item in values:
            write_value(messages.add(), item, otherwise, depth - 1)

    message.SetInParent()
    if value is None:
        return
    if isinstance(value, np.ndarray | np.generic) and _is_numeric(value.dtype):
        tensor = message.array if isinstance(value, np.ndarray) else message.scalar
        write_tensor(tensor, np.asarray(value))
    elif isinstance(value, bool):
        message.flag = value
    elif isinstance(value, int):
        if -(1 << 63) <= value < 1 << 63:
            message.integer = value
        else:
            message.big_integer = f"{value:x}"
    elif isinstance(value, float):
        message.real = value
    elif isinstance(value, str):
        message.text = value
    elif isinstance(value, bytes):
        message.data = value
    elif not depth:
        message.text = otherwise(value)
    elif isinstance(value, Mapping):
        message.dict.ordered = isinstance(value, OrderedDict)
        if (factory := getattr(value, "default_factory", None)) in _DEFAULTS.values():
            message.dict.defaults_to = factory.__name__  # type: ignore[union-attr]
        write_all(message.dict.keys, value.keys())
        write_all(message.dict.values, value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        kind = "list" if isinstance(value, list) else "tuple" if isinstance(value, tuple) else "set"
        getattr(message, kind).SetInParent()
        write_all(getattr(message, kind).items, value)
    elif isinstance(value, np.ndarray):
        message.elements.kind = "U" if value.dtype.kind == "U" else "O"
        message.elements.shape.extend(value.shape)
        write_all(message.elements.items, value.flat)
    elif (array := _as_array(value)) is not None:
        write_tensor(message.array, array)
    else:
        message.text = otherwise(value)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _as_array(value: Any) -> Any:
    """Another library's array, such as a torch tensor, as NumPy's."""
    try:
        array = np.asarray(value) if hasattr(value, "__array__") else None
    except (RuntimeError, TypeError, ValueError):
        return None
    return array if array is not None and _is_numeric(array.dtype) else None


def decode_value(message: Value) -> Any:
    try:
        return _decode(message)
    except (TypeError, ValueError) as error:
        raise InputError(f"a value is malformed: {error}") from None


def _decode(message: Value) -> Any:
    match kind := message.WhichOneof("kind"):
        case None:
            return None
        case "big_integer":
            return int(message.big_integer, 16)
        case "array":
            return decode_tensor(message.array)
        case "scalar":
            return decode_tensor(message.scalar)[()]
        case "elements":
            elements = message.elements
            flat = np.fromiter(map(_decode, elements.items), object, len(elements.items))
            return (flat.astype(str) if elements.kind == "U" else flat).reshape(elements.shape[:])
        case "list":
            return list(map(_decode, message.list.items))
        case "tuple":
            return tuple(map(_decode, message.tuple.items))
        case "set":
            return set(map(_decode_key, message.set.items))
        case "dict":
            return _decode_dict(message.dict)
    return getattr(message, kind)


def _decode_dict(entries: Value.Entries) -> dict[Any, Any]:
    pairs = zip(map(_decode_key, entries.keys), map(_decode, entries.values), strict=True)
    if entries.defaults_to in _DEFAULTS:
        return defaultdict(_DEFAULTS[entries.defaults_to], pairs)
    return OrderedDict(pairs) if entries.ordered else dict(pairs)


def _decode_key(message: Value) -> Any:
    key = _decode(message)
    return frozenset(key) if isinstance(key, set) else key
