"""Checking a recorded call of a custom Function against differences of its forward pass."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.errors import explain
from gradgauge.core.snapshots import laid_out, widened
from gradgauge.core.tensors import all_finite
from gradgauge.core.torch_internals import map_leaves
from gradgauge.declarations.variant import Variant
from gradgauge.devices import Device, open_device
from gradgauge.numerics.checks import Check
from gradgauge.numerics.differences import Differences, Point
from gradgauge.subjects.operator.declaring import DerivativeRoutine, RecordedDriver
from gradgauge.subjects.operator.sandbox import (
    TAKES_A_MODULE,
    USES_OTHER_TENSORS,
    NotReplayable,
    Sandbox,
    on_its_own_device,
    sandboxed,
)


class DerivativeDriver(RecordedDriver[DerivativeRoutine]):
    def consult_oracle(self) -> None:
        """The differences depend on the gradient that the backward pass claims."""

    def check(self, variant: Variant) -> list[Check]:
        try:
            try:
                checks = self._checks(None)
            except Exception as error:
                # A kernel for a card refuses float64 and the CPU, and may keep tensors on the card.
                on_the_cpu = self._tested == "cpu"
                if isinstance(error, NotReplayable) and (
                    on_the_cpu or str(error) != USES_OTHER_TENSORS
                ):
                    raise
                checks = self._checks(open_device(self._tested))
        except NotReplayable as error:
            return [Check.unchecked("derivative", str(error))]
        except Exception as error:
            reason = f"it cannot be run a second time: {explain(error)[:200]}"
            return [Check.unchecked("derivative", reason)]
        vouched = any(check.status == "ok" for check in checks)
        return [replace(check, optional=vouched) for check in checks]

    def _checks(self, device: Device | None) -> list[Check]:
        """Check it in float64 on the CPU, or else in its own dtypes on this device."""
        if not all_finite(self.call.state):
            raise NotReplayable("it inherits NaN or infinity")
        upstream = {name: widened(x) for name, x in self.call.state.items()}
        given = {p: widened(x) for p, x in self.call.tensors().items() if x.requires_grad}
        if any(x.is_complex() for x in (*given.values(), *upstream.values())):
            raise NotReplayable("it is a function of complex numbers")
        dtype = torch.float64 if device is None else self.dtype
        return Differences(partial(self._run, device), given, upstream, self.seed, dtype).checks()

    def _run(
        self, device: Device | None, point: Point, weights: Point | None
    ) -> tuple[Point, Point]:
        """The results that have an upstream gradient, and with `weights` the gradients."""

        def placed(path: str, values: Tensor, like: Tensor) -> Tensor:
            if device is None:
                return _relaid(values, like, "cpu")
            place = "cpu" if path in self.routine.on_cpu else device.place
            return _relaid(values.to(like.dtype), like, place)

        given = Call(self.call.args, self.call.kwargs)
        tensors = {p: placed(p, point.get(p, widened(x)), x) for p, x in given.tensors().items()}
        upstream = {n: placed(n, x, self.call.state[n]) for n, x in (weights or {}).items()}
        call = given.with_tensors(tensors.values())
        call = call.replacing(map_leaves(_own_copy, call.inputs))
        owners = [self.target] if isinstance(self.target, type) else []
        with ExitStack() as stack, torch.enable_grad():
            if device is None:
                stack.enter_context(sandboxed([tensors, upstream], *owners))
            else:
                stack.enter_context(on_its_own_device(device, *owners))
                stack.enter_context(Sandbox([tensors, upstream], as_written=True))
            leaves = {path: tensors[path].requires_grad_() for path in point}
            # Autograd forbids overwriting a leaf.
            call = call.with_tensors(
                x.new_empty_strided(x.shape, x.stride()).copy_(x) if path in leaves else x
                for path, x in tensors.items()
            )
            apply = self.target.apply if owners else self.target
            results = named_leaves("value", apply(*call.args.values(), **call.kwargs))
            outputs = {name: results[name] for name in self.call.state}
            values = {name: widened(x.cpu()) for name, x in outputs.items()}
            if weights is None:
                return values, {}
            gradients = torch.autograd.grad(
                list(outputs.values()), list(leaves.values()), list(upstream.values()),
                materialize_grads=True,
            )  # fmt: skip
        return values, {path: widened(x.cpu()) for path, x in zip(leaves, gradients, strict=True)}


def _relaid(values: Tensor, like: Tensor, place: str) -> Tensor:
    """A copy with the real tensor's strides, on which a wrong backward pass may depend."""
    strides = values.contiguous().stride() if 0 in like.stride() else like.stride()
    return laid_out(values, strides, 0, place)


def _own_copy(value: Any) -> Any:
    if isinstance(getattr(value, "__self__", value), torch.nn.Module):
        raise NotReplayable(TAKES_A_MODULE)
    return value if isinstance(value, Tensor) else copy.deepcopy(value)
