"""Checking a recorded call of a custom Function against differences of its forward pass."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.errors import explain
from gradgauge.core.snapshots import laid_out, widened
from gradgauge.core.tensors import all_finite
from gradgauge.core.torch_internals import map_leaves
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.numerics.differences import Differences, Point
from gradgauge.subjects.operator.declaring import DerivativeRoutine, RecordedDriver
from gradgauge.subjects.operator.sandbox import TAKES_A_MODULE, NotReplayable, sandboxed


class DerivativeDriver(RecordedDriver[DerivativeRoutine]):
    def consult_oracle(self) -> None:
        """The differences depend on the gradient that the backward pass claims."""

    def check(self, variant: Variant) -> list[Check]:
        try:
            checks = self._checks()
        except NotReplayable as error:
            return [Check.unchecked("derivative", str(error))]
        except Exception as error:
            reason = f"it does not run in float64 on the CPU: {explain(error)[:200]}"
            return [Check.unchecked("derivative", reason)]
        vouched = any(check.status == "ok" for check in checks)
        return [replace(check, optional=vouched) for check in checks]

    def _checks(self) -> list[Check]:
        if not all_finite(self.call.state):
            raise NotReplayable("it inherits NaN or infinity")
        upstream = {name: widened(x) for name, x in self.call.state.items()}
        given = {p: widened(x) for p, x in self.call.tensors().items() if x.requires_grad}
        if any(x.is_complex() for x in (*given.values(), *upstream.values())):
            raise NotReplayable("it is a function of complex numbers")
        return Differences(self._run, given, upstream, self.seed).checks()

    def _run(self, point: Point, weights: Point | None) -> tuple[Point, Point]:
        """The results that have an upstream gradient, and with `weights` the gradients."""
        given = Call(self.call.args, self.call.kwargs)
        tensors = {p: _relaid(point.get(p, widened(x)), x) for p, x in given.tensors().items()}
        upstream = {name: _relaid(x, self.call.state[name]) for name, x in (weights or {}).items()}
        call = given.with_tensors(tensors.values())
        call = call.replacing(map_leaves(_own_copy, call.inputs))
        is_class = isinstance(self.target, type)
        with sandboxed([tensors, upstream], *[self.target] * is_class), torch.enable_grad():
            leaves = {path: tensors[path].requires_grad_() for path in point}
            # Autograd forbids overwriting a leaf.
            call = call.with_tensors(
                x.new_empty_strided(x.shape, x.stride()).copy_(x) if path in leaves else x
                for path, x in tensors.items()
            )
            apply = self.target.apply if is_class else self.target
            results = named_leaves("value", apply(*call.args.values(), **call.kwargs))
            outputs = {name: results[name] for name in self.call.state}
            values = {name: x.detach().double().clone() for name, x in outputs.items()}
            if weights is None:
                return values, {}
            gradients = torch.autograd.grad(
                list(outputs.values()), list(leaves.values()), list(upstream.values()),
                materialize_grads=True,
            )  # fmt: skip
        return values, dict(zip(leaves, gradients, strict=True))


def _relaid(values: Tensor, like: Tensor) -> Tensor:
    """A copy with the real tensor's strides, on which a wrong backward pass may depend."""
    strides = values.contiguous().stride() if 0 in like.stride() else like.stride()
    return laid_out(values, strides, 0, "cpu")


def _own_copy(value: Any) -> Any:
    if isinstance(getattr(value, "__self__", value), torch.nn.Module):
        raise NotReplayable(TAKES_A_MODULE)
    return value if isinstance(value, Tensor) else copy.deepcopy(value)
