"""Compiles every Triton kernel for two generations of NVIDIA's cards. It needs no card."""

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradgauge_impl.triton_kernels import elements, information, optimizers

_APPROXIMATE = re.compile(r"\b(?:\w+\.approx|div\.full|\w+(?:\.\w+)*\.ftz)\b")
Job = tuple[Any, dict[str, str], dict[str, Any]]  # A kernel, its pointers' types and its constants.


def jobs() -> Iterator[Job]:
    for dtype in elements.DTYPES.values():
        wide = "*fp64" if dtype.name == "fp64" else "*fp32"
        pointers = {"blocks": "*i32", "table": "*i64", "scalars": wide}
        masters = (9, 11, 13, 15) if dtype.primitive_bitwidth == 16 else ()
        forms = [(optimizers.grda, 1), *((optimizers.rmsprop, n) for n in (1, 3, 5, 7, *masters))]
        for (kernel, present), aligned in itertools.product(forms, (True, False)):
            yield (
                kernel,
                pointers,
                {"DTYPE": dtype, "PRESENT": present, "ALIGNED": aligned, "BLOCK": optimizers.BLOCK},
            )
        pointers = dict.fromkeys(("logits", "gradient"), f"*{dtype.name}") | {"labels": "*i64"}
        pointers |= dict.fromkeys(("memo", "values", "upstream"), wide)
        passes, widths = (information.forward, information.backward), (1, 32, information.TILE)
        for kernel, columns, labelled in itertools.product(passes, widths, (True, False)):
            constants = {
                "ROWS": information.TILE // columns,
                "COLUMNS": columns,
                "column_stride": 1,
            }
            # Triton makes a constant of an argument that is 1.
            constants |= dict.fromkeys(("classes", "rows", "inner"), 1) if columns == 1 else {}
            yield kernel, pointers, constants | ({} if labelled else {"labels": None})


def main() -> None:
    count = 0
    for (kernel, pointers, constants), generation in itertools.product(jobs(), (80, 90)):
        types = {
            n: "constexpr" if n in constants else pointers.get(n, "i32") for n in kernel.arg_names
        }
        compiled = triton.compile(
            ASTSource(kernel, types, constants), target=GPUTarget("cuda", generation, 32)
        )
        ptx, name = compiled.asm["ptx"], f"{kernel.__name__} {constants} for sm_{generation}"
        count += bool(compiled.asm["cubin"])
        if "DTYPE" in constants and (found := _APPROXIMATE.search(ptx)):
            sys.exit(f"{name} has the inexact instruction {found[0]}")
        if constants.get("ALIGNED") and not re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx):
            sys.exit(f"{name} does not load 16 bytes at a time")
    print(f"{count} kernels compiled.")


if __name__ == "__main__":
    main()
