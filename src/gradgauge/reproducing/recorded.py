"""A call from a training step as a source of cases, and as a file."""

import base64
import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradgauge.cases import Group, Setting
from gradgauge.core.call import Call, narrowest_dtype
from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, write_by_content
from gradgauge.core.snapshots import laid_out
from gradgauge.core.tensors import raw_bytes
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.engine import evaluate
from gradgauge.reproducing import scripts
from gradgauge.results.records import Result
from gradgauge.subjects.operator.declaring import (
    DerivativeRoutine,
    OperationRoutine,
    RecordedRoutine,
)

FORMAT, FORMAT_VERSION = "gradgauge-recorded-call", 2
WORKLOAD, VARIANT = "saved_case", "subject"
_MOST_READABLE = 4096  # A larger tensor is stored as compressed bytes.
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_STORED = ("routine", "target", "kind", "device", "dtype", "on_cpu", "reduced_precision", "finding")


@dataclass(frozen=True)
class RecordedCall:
    routine: str  # "aten.sigmoid", or a Function's name.
    target: str  # "aten.sigmoid.default", or a Function's "module:name".
    kind: str  # "operation", or "derivative" for a Function's or a custom operator's.
    device: str
    dtype: str
    call: Call  # On the CPU, with the strides that the tensors had.
    on_cpu: Collection[str] = ()
    reduced_precision: str = ""
    finding: str = ""
    generated: bool = False  # Whether its values are random ones, and not those of the training.
    modules: Sequence[str] = ()  # Importing these registers the operator's kernels.
    scripts: Sequence[str] | None = None  # The files that a replay must not run, if they are known.
    find: Callable[[], Any] = field(default=lambda: None, compare=False)  # Gives the target.
    variant = VARIANT

    @cached_property
    def elements(self) -> int:
        return sum(map(Tensor.numel, self.call.tensors().values()))

    def declared(self, observed: Mapping[str, Any] | None = None) -> RecordedRoutine:
        """With `observed` those results are judged, and otherwise the call is made again."""
        shared: dict[str, Any] = {
            "name": self.routine,
            "oracle": self.find,
            "variants": [Variant(VARIANT, self.find, role="subject")],
            "workloads": [Workload(WORKLOAD, lambda _: self.call, dtypes=(self.dtype,))],
        }
        shared["hard"] = shared["workloads"]
        if self.kind == "derivative":
            return DerivativeRoutine(**shared)
        return OperationRoutine(
            **shared,
            observed=observed,
            observed_on_cpu=self.device == "cpu",
            on_cpu=self.on_cpu,
            reduced_precision=self.reduced_precision,
        )

    def evaluated(
        self, device: str, observed: Mapping[str, Any] | None = None, **how: Any
    ) -> Result:
        setting = Setting(self.routine, WORKLOAD, self.dtype, device, torch.get_num_threads())
        group = Group(setting, (VARIANT,))
        return evaluate(self.declared(observed), group, ("error", "bound_used"), **how)[0]


def dtype_of(call: Call, results: object = ()) -> str:
    return narrowest_dtype([call.inputs, results])


def write_recorded(case: RecordedCall, folder: Path) -> Path:
    document: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION}
    document |= {key: getattr(case, key) for key in _STORED} | {"on_cpu": sorted(case.on_cpu)}
    document |= {"torch": str(torch.__version__), "generated": case.generated}
    document |= {"modules": case.modules, "scripts": case.scripts}
    document |= {
        part: {name: _encode(value) for name, value in values.items()}
        for part, values in vars(case.call).items()
    }
    name = "".join(letter if letter.isalnum() or letter in "._" else "_" for letter in case.routine)
    return write_by_content(folder, f"{name}-{case.dtype}", document)


def decode_recorded(path: Path, stored: Any) -> RecordedCall:
    with decoding(path, stored, FORMAT, FORMAT_VERSION) as document:
        parts = ({n: _decode(x) for n, x in document[part].items()} for part in vars(Call()))
        facts = {key: str(document[key]) for key in _STORED}
        facts_and_call: dict[str, Any] = facts | {"call": Call(*parts)}
        facts_and_call["on_cpu"] = list(map(str, document["on_cpu"]))
        modules, files = list(map(str, document.get("modules", ()))), document.get("scripts")
        files = None if files is None else list(map(str, files))
        return RecordedCall(
            **facts_and_call,
            generated=document.get("generated") is True,
            modules=modules,
            scripts=files,
            find=scripts.finder(facts["target"], modules, files),
        )


def _encode(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _encode_tensor(value)
    if isinstance(value, list | tuple):
        items = list(map(_encode, value))
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [list(map(_encode, item)) for item in value.items()]}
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
    stored = {"tensor": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
    stored |= {"strides": list(x.stride()), "offset": x.storage_offset()}  # type: ignore[dict-item]
    stored |= {"requires_grad": True} if x.requires_grad else {}  # type: ignore[dict-item]
    if x.numel() > _MOST_READABLE:
        return stored | {"bytes": base64.b64encode(zlib.compress(raw_bytes(x), 1)).decode()}
    return stored | {"values": list(map(_encode, x.flatten().tolist()))}


def _decode(stored: Any) -> Any:
    match stored:
        case list():
            return list(map(_decode, stored))
        case {"tensor": name, "shape": shape, "strides": strides, "offset": offset}:
            dtype = _decode({"torch": name})
            if "bytes" in stored:
                data = bytearray(zlib.decompress(base64.b64decode(stored["bytes"])))
                values = torch.frombuffer(data, dtype=dtype)
            else:
                values = torch.tensor(_decode(stored["values"]), dtype=dtype)
            x = laid_out(values.reshape(shape), tuple(strides), offset, "cpu")
            return x.requires_grad_(bool(stored.get("requires_grad")))
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": items}:
            return dict(_decode(items))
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
