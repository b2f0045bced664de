"""Checking a function on an input of over 2^31 elements, where an offset of 32 bits overflows.

No oracle could hold such an input in float64. So it is made of many copies of a few rows, and every
copy must give what those rows give alone. That is checked on slices, most of which lie past 2^31.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.errors import Unavailable
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.subjects.function.autodiff import Differentiator
from gradgauge.subjects.function.driver import FunctionDriver

_HEADROOM = 1.25  # For the function's own temporaries.


class CopiesDriver(FunctionDriver):
    def verdicts(self, variant: Variant, *, thorough: bool) -> list[Check]:
        calling = self.workload.calling
        places = dict(self._row_wise())
        if not places:
            return [Check.unchecked("value", "no result or gradient belongs to one row alone")]
        differentiated = self._affordable(places)
        small = self._runs.bind(variant)
        small.run()
        large = _copied(small.call, calling.copied, calling.copies)
        bound = self._runs.differentiator(variant.load, large, calling, differentiated)
        got = _run_with(bound, small.upstream)
        checks = []
        for name, (dim, shrinks) in places.items():
            if name not in got:
                checks.append(Check.unchecked(name, "there is no memory for the backward pass"))
                continue
            rows = _slices(got[name].detach(), dim, calling.copies).cpu()
            check = self._grader.grade(name, rows * calling.copies if shrinks else rows, None)
            checks.append(replace(check, remark=None if check.passed else _WHERE))
        vouched = any(check.error is not None for check in checks)
        return [replace(check, optional=vouched and bool(check.skipped)) for check in checks]

    def _row_wise(self) -> Iterator[tuple[str, tuple[int, bool]]]:
        """Yield each quantity that has rows, with their axis and whether copies divide it."""
        runs, copied = self._runs, self.workload.calling.copied
        once, upstream = runs.as_oracle(lambda bound: (bound.run().quantities(), bound.upstream))
        try:
            twice = runs.as_oracle(lambda b: _run_with(b, upstream), _copied(self.call, copied, 2))
        except Exception:  # Copies are no valid input, as for offsets.
            return
        for name, x in once.items():
            y = twice.get(name)
            if not (
                isinstance(x, Tensor) and isinstance(y, Tensor) and y.numel() == 2 * x.numel() > 0
            ):
                continue
            dim = [a == b for a, b in zip(x.shape, y.shape, strict=True)].index(False)
            # The gradient of a mean would underflow float16.
            for shrinks in (False, True)[: 1 if self.dtype == torch.float16 else 2]:
                if torch.allclose(
                    (1 + shrinks) * y.double(), torch.cat([x, x], dim).double(), 1e-6
                ):
                    yield name, (dim, shrinks)
                    break

    def _affordable(self, places: Mapping[str, Any]) -> list[str]:
        """Return the inputs to differentiate, or raise before any memory is taken."""
        calling, tensors = self.workload.calling, self.call.tensors()
        results = (x for name, x in self._expected.results().items() if name in places)
        elements = sum(x.numel() for x in results)
        size = sum(tensors[path].nbytes for path in calling.copied) + elements * self.dtype.itemsize
        needed, free = _HEADROOM * size * calling.copies, self.device.free_bytes()
        if (least := needed if elements else 2 * needed) > free:  # A loss has only its gradient.
            raise Unavailable(
                f"it needs {least / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free. A half type "
                "needs less"
            )
        paths = [path for path in calling.copied if f"gradient of {path}" in places]
        return paths if 2 * needed <= free else []


_WHERE = "The index is into slices of the result, whose second half is the result's end"


def _copied(call: Call, axes: Mapping[str, int], copies: int) -> Call:
    def copy(path: str, x: Tensor) -> Tensor:
        counts = [copies if axes.get(path) == dim else 1 for dim in range(x.dim())]
        return x.detach().repeat(counts).requires_grad_(x.requires_grad) if path in axes else x

    return call.with_tensors(copy(path, x) for path, x in call.tensors().items())


def _run_with(bound: Differentiator, upstream: Mapping[str, Tensor]) -> dict[str, Any]:
    """Run on copied inputs, with the upstream gradient copied likewise."""
    outcome = bound.forward()
    results = outcome.results()
    for name, x in upstream.items() if bound.leaves else ():
        bound.upstream[name] = x.repeat(
            [b // a for a, b in zip(x.shape, results[name].shape, strict=True)]
        )
    return bound.backward(outcome).quantities()


def _slices(x: Tensor, dim: int, copies: int) -> Tensor:
    """Take each row from another copy: the first half evenly spread, and the rest from the last."""
    rows = x.shape[dim] // copies
    which = (torch.arange(rows) * 2 * copies // rows).clamp_max(copies - 1)
    return torch.stack(
        [x.select(dim, int(copy) * rows + row) for row, copy in enumerate(which)], dim
    )
