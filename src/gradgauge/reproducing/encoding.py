"""A saved case's arguments as JSON.

Numbers, strings and lists stand for themselves. Any other value is an object whose key says what it
is, such as `{"tuple": [1, 2]}` or `{"float": "-inf"}`. A tensor keeps its dtype and its strides,
because a fault may depend on either. Reading a file never runs code, unlike reading a pickle.
"""

import base64
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.errors import UsageError
from gradgauge.core.snapshots import laid_out
from gradgauge.core.tensors import raw_bytes

_MOST_READABLE = 4096  # A larger tensor is stored as compressed bytes.
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any) -> Any:
    """Return a value as JSON can hold it, or raise a UsageError if no file can."""
    if isinstance(value, Tensor):
        return _encode_tensor(value)
    if isinstance(value, list | tuple):
        items = list(map(encode, value))
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [list(map(encode, item)) for item in value.items()]}
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"complex" if isinstance(value, complex) else "float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UsageError(f"one of its arguments is a {type(value).__name__}, which a file cannot hold")


def _encode_tensor(x: Tensor) -> dict[str, Any]:
    stored: dict[str, Any] = {"tensor": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
    stored |= {"strides": list(x.stride()), "offset": x.storage_offset()}
    stored |= {"requires_grad": True} if x.requires_grad else {}
    if x.numel() > _MOST_READABLE:
        return stored | {"bytes": base64.b64encode(zlib.compress(raw_bytes(x), 1)).decode()}
    return stored | {"values": list(map(encode, x.flatten().tolist()))}


def decode(stored: Any) -> Any:
    """Return the value that `encode` has stored."""
    match stored:
        case list():
            return list(map(decode, stored))
        case {"tensor": name, "shape": shape, "strides": strides, "offset": offset}:
            dtype = decode({"torch": name})
            if "bytes" in stored:
                data = bytearray(zlib.decompress(base64.b64decode(stored["bytes"])))
                values = torch.frombuffer(data, dtype=dtype)
            else:
                values = torch.tensor(decode(stored["values"]), dtype=dtype)
            x = laid_out(values.reshape(shape), tuple(strides), offset, "cpu")
            return x.requires_grad_(bool(stored.get("requires_grad")))
        case {"kind": kind, "shape": shape, "values": numbers}:  # A search's case of version 1.
            dtype = {"float": torch.float64, "bool": torch.bool, "int": torch.int64}[kind]
            values = torch.tensor(list(map(float, numbers)), dtype=torch.float64)
            return values.to(dtype).reshape(shape)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": items}:
            return dict(decode(items))
        case {"torch": name} if isinstance(getattr(torch, name), _NAMED):
            return getattr(torch, name)
        case {"device": "cpu"}:
            return torch.device("cpu")
        case {"device": _}:  # Any other stands for the device that the case runs on.
            return torch.device("meta")
        case {"float": text} | {"complex": text}:
            return float(text) if "float" in stored else complex(text)
        case dict():
            raise ValueError(f"{stored} is no argument of a call")
    return stored
