"""Telling what a fix explains from whatever else changed in the same commit.

A commit that mends a fault changes results, and that is no regression. It may change other things
too, in other cases or even in the mended one. So the part of the change that the fix explains is
undone in the head's results, and what remains is compared with the base like any other change.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2
from gradgauge.declarations.variant import Variant
from gradgauge.numerics import policy
from gradgauge.numerics.checks import WORST, Check
from gradgauge.subjects.versions import Base, Computed, compute

# Stands for the results that no check is named after, such as an optimizer's updates.
OTHER_RESULTS = ""


def reach_of_mending(fault: Check) -> float:
    """Return the share of its norm by which mending this fault may move a result."""
    if fault.error is None:
        return math.inf
    # A NaN says nothing of how far the other elements were off.
    errors = [fault.error, *(error for _, error in fault.curve or ())]
    return policy.TIMES_THE_KNOWN_ERROR * max((x for x in errors if x < WORST), default=0.0)


def without_the_fix(base: Base, head: Computed, room: Mapping[str, float]) -> Computed:
    """Return the head's results with the base's values wherever a fix explains the change.

    `room` gives the share of its norm by which the fix may have moved each result. Beyond that, an
    element's change is explained as far as it leads to the trusted answer. Without a trusted
    answer, it is explained only if the base made a NaN or an infinity from finite inputs, and the
    head does not.
    """
    trusted, values, shapes = _trusted_results(base), dict(head.values), dict(head.shapes)
    for name, old in base.computed.values.items():
        shape, allowed = base.computed.shapes[name], room.get(name, room[OTHER_RESULTS])
        if math.isinf(allowed):
            values[name], shapes[name] = old, shape
        elif shapes.get(name) == shape:
            new = values[name]
            if base.driver.is_own_oracle(base.variant):
                new = torch.where(new.isfinite() & ~old.isfinite(), old, new)
            if trusted and trusted.shapes.get(name) == shape:
                near = base.threshold or policy.UNMEASURED_CHANGE
                new = _short_of(new, old, trusted.values[name].to(new.dtype), near)
            values[name] = old if allowed and _is_within(allowed, new, old) else new
    return replace(head, values=values, shapes=shapes)


def _trusted_results(base: Base) -> Computed | None:
    oracle = base.driver.routine.oracle
    if not base.driver.routine.oracle_is_subject:
        with suppress(Exception):  # An oracle that refuses confirms nothing.
            variant = oracle if isinstance(oracle, Variant) else Variant("oracle", oracle)
            return compute(base.driver, variant)
    return None


def _short_of(new: Tensor, old: Tensor, right: Tensor, near: float) -> Tensor:
    """Where `new` has moved toward `right`, keep only its distance from there as the change."""
    if not new.is_floating_point():
        return torch.where(new == right, old, new)
    nearer = (new - right).abs() < (new - old).abs()
    arrived = torch.isclose(new, right, rtol=near, atol=0)
    return torch.where(arrived, old, torch.where(nearer, old + (new - right), new))


def _is_within(share: float, new: Tensor, old: Tensor) -> bool:
    if (old.isfinite() & ~new.isfinite()).any():
        return False
    return finite_l2(new.double() - old) <= share * finite_l2(new.double())
