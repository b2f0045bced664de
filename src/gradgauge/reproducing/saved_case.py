"""A small case as a file: its inputs in full, to read and to replay."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Inputs
from gradgauge.core.files import decoding, read_json, write_by_content
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.workload import Workload
from gradgauge.reproducing import recorded

FORMAT, FORMAT_VERSION = "gradgauge-case", 1
WORKLOAD = "saved_case"
# A few rows give a few draws for each call, so more would slow a search to a crawl.
_DRAWS = 1000


@dataclass(frozen=True)
class SavedCase:
    routine: str
    variant: str
    dtype: str
    options: dict[str, Any]
    inputs: Inputs
    finding: str = ""

    def added_to(self, routine: Routine) -> Routine:
        """The routine with this case as its only workload."""
        example = getattr(routine, "from_example", None)
        workload = Workload(
            WORKLOAD,
            lambda _: example.rebuilt(self.inputs) if example else self.inputs,
            self.options,
            (self.dtype,),
            draws=_DRAWS,
            generated=True,
        )
        return replace(routine, workloads=[workload], hard=())


def write_case(case: SavedCase, folder: Path) -> Path:
    inputs = {name: _encode(value) for name, value in case.inputs.items()}
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **vars(case),
        "inputs": inputs,
    }
    return write_by_content(folder, f"{case.routine}-{case.variant}-{case.dtype}", document)


def read_case(path: Path) -> SavedCase | recorded.RecordedCall:
    """One that a search has saved, or one from an audit."""
    stored = read_json(path)
    if isinstance(stored, dict) and stored.get("format") == recorded.FORMAT:
        return recorded.decode_recorded(path, stored)
    with decoding(path, stored, FORMAT, FORMAT_VERSION) as document:
        inputs = {name: _decode(value) for name, value in document["inputs"].items()}
        routine, variant, dtype = (str(document[key]) for key in ("routine", "variant", "dtype"))
        return SavedCase(routine, variant, dtype, dict(document["options"]), inputs)


def _encode(value: Tensor | list[Tensor]) -> Any:
    if isinstance(value, list):
        return [_encode(tensor) for tensor in value]
    kind = "float" if value.is_floating_point() else "bool" if value.dtype == torch.bool else "int"
    values = [x if math.isfinite(x) else str(x) for x in value.flatten().tolist()]
    return {"kind": kind, "shape": list(value.shape), "values": values}


def _decode(stored: Any) -> Tensor | list[Any]:
    if isinstance(stored, list):
        return [_decode(tensor) for tensor in stored]
    dtype = {"float": torch.float64, "bool": torch.bool, "int": torch.int64}[stored["kind"]]
    values = torch.tensor([float(x) for x in stored["values"]], dtype=torch.float64)
    return values.to(dtype).reshape(stored["shape"])
