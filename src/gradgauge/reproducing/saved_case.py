"""A small case as a file, with its inputs in full.

A search saves inputs for a routine of the suite, and an audit saves a call that needs no suite. The
two kinds of file differ only in how they name the code to run.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gradgauge.core.call import Call, Inputs
from gradgauge.core.files import decoding, read_json, write_by_content
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.workload import Workload
from gradgauge.reproducing import scripts
from gradgauge.reproducing.encoding import decode, encode
from gradgauge.reproducing.recorded import WORKLOAD, RecordedCall

_SEARCHED, _RECORDED, _FORMAT_VERSION = "gradgauge-case", "gradgauge-recorded-call", 2
_TEXTS = ("routine", "target", "kind", "device", "dtype", "reduced_precision", "finding")
# A few rows give a few draws for each call, so more would slow a search to a crawl.
_DRAWS = 1000


@dataclass(frozen=True)
class SavedCase:
    """Inputs for one variant of a declared routine."""

    routine: str
    variant: str
    dtype: str
    options: dict[str, Any]
    inputs: Inputs
    finding: str = ""

    def added_to(self, routine: Routine) -> Routine:
        """Return the routine with this case as its only workload."""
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


def write_case(case: SavedCase | RecordedCall, folder: Path) -> Path:
    """Write the case under a name that no other has, and return its path."""
    if isinstance(case, SavedCase):
        name, parts = f"{case.routine}-{case.variant}", {"inputs": case.inputs}
        facts = {"format": _SEARCHED, "format_version": _FORMAT_VERSION, **vars(case)}
    else:
        name, parts = re.sub(r"[^\w.]", "_", case.routine), vars(case.call)
        facts = {"format": _RECORDED, "format_version": _FORMAT_VERSION}
        facts |= {key: getattr(case, key) for key in (*_TEXTS, "generated", "modules", "scripts")}
        facts |= {"on_cpu": sorted(case.on_cpu), "torch": str(torch.__version__)}
    facts |= {part: {n: encode(x) for n, x in values.items()} for part, values in parts.items()}
    return write_by_content(folder, f"{name}-{case.dtype}", facts)


def read_case(path: Path) -> SavedCase | RecordedCall:
    """Read a case of either kind, or raise a UsageError that says what is wrong with the file."""
    stored = read_json(path)
    kind = _RECORDED if is_recorded(stored) else _SEARCHED
    with decoding(path, stored, kind, _FORMAT_VERSION) as document:
        if kind == _RECORDED:
            return _recorded_call(document)
        routine, variant, dtype = (str(document[key]) for key in ("routine", "variant", "dtype"))
        inputs = _arguments(document["inputs"])
        return SavedCase(routine, variant, dtype, dict(document["options"]), inputs)


def is_recorded(stored: Any) -> bool:
    """Tell whether a JSON document is a case from an audit."""
    return isinstance(stored, dict) and stored.get("format") == _RECORDED


def _recorded_call(document: dict[str, Any]) -> RecordedCall:
    texts: dict[str, Any] = {key: str(document[key]) for key in _TEXTS}
    modules, files = list(map(str, document.get("modules", ()))), document.get("scripts")
    files = None if files is None else list(map(str, files))
    return RecordedCall(
        **texts,
        call=Call(*(_arguments(document[part]) for part in vars(Call()))),
        on_cpu=list(map(str, document["on_cpu"])),
        generated=document.get("generated") is True,
        modules=modules,
        scripts=files,
        find=scripts.finder(texts["target"], modules, files),
    )


def _arguments(stored: dict[str, Any]) -> Inputs:
    return {name: decode(value) for name, value in stored.items()}
