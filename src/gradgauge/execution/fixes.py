"""Telling what a fix explains from whatever else changed in the same commit.

A commit that mends a fault changes results, and that is no regression. It may change other things
too, in other cases or even in the mended one. So the part of the change that the fix explains is
undone in the head's outputs, and what remains is compared with the base like any other change.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.subjects import versions
from gradgauge.subjects.driver import Driver, Outputs

# Stands for the outputs that no check is named after, such as an optimizer's updates.
OTHER_OUTPUTS = ""


def without_the_fix(
    driver: Driver[Routine],
    variant: Variant,
    head: Outputs,
    exact: bool,
    share: float,
    room: Mapping[str, float],
) -> Outputs:
    """Return the head's outputs with the base's values wherever a fix explains the change.

    This runs in the base's worker. `room` gives the share of its norm by which the fix may have
    moved each output. Beyond that, an element's change is explained as far as it leads to the
    trusted answer, of which it may fall short by `share`. Without a trusted answer, it is explained
    only if the base made a NaN or an infinity from finite inputs, and the head does not.
    """
    base, _ = versions.best_outputs(driver, variant, exact)
    trusted, remaining = _trusted_outputs(driver), dict(head)
    for name, old in base.items():
        new, allowed = head.get(name, []), room.get(name, room[OTHER_OUTPUTS])
        if math.isinf(allowed):
            remaining[name] = old
        elif _shapes(new) == _shapes(old):
            new, old = ([x.to_dense() for x in each] for each in (new, old))
            if driver.is_own_oracle(variant):
                new = list(map(_without_mended_elements, new, old))
            if _shapes(right := trusted.get(name, [])) == _shapes(old):
                new = [_short_of(*each, share) for each in zip(new, old, right, strict=True)]
            remaining[name] = old if allowed and _is_within(allowed, new, old) else new
    return remaining


def _trusted_outputs(driver: Driver[Routine]) -> Outputs:
    oracle = driver.routine.oracle
    if not driver.routine.oracle_is_subject:
        with suppress(Exception), uncompiled():  # An oracle that refuses confirms nothing.
            variant = oracle if isinstance(oracle, Variant) else Variant("oracle", oracle)
            return driver.outputs(variant, exact=True)
    return {}


def _without_mended_elements(new: Tensor, old: Tensor) -> Tensor:
    return torch.where(new.isfinite() & ~old.isfinite(), old, new)


def _short_of(new: Tensor, old: Tensor, right: Tensor, share: float) -> Tensor:
    """Where `new` has moved toward `right`, keep only its distance from there as the change."""
    right = right.to_dense().to(new.dtype)
    if not (new.is_floating_point() or new.is_complex()):
        return torch.where(new == right, old, new)
    nearer = (new - right).abs() < (new - old).abs()
    arrived = torch.isclose(new, right, rtol=share, atol=0)
    return torch.where(arrived, old, torch.where(nearer, old + (new - right), new))


def _is_within(share: float, new: list[Tensor], old: list[Tensor]) -> bool:
    pairs = list(zip(new, old, strict=True))
    if any((b.isfinite() & ~a.isfinite()).any() for a, b in pairs):
        return False
    wide = [
        (a.to(torch.cdouble), b.to(torch.cdouble)) for a, b in pairs
    ]  # Any dtype fits into this one.
    distance = math.hypot(*(finite_l2((a - b).abs()) for a, b in wide))
    return distance <= share * math.hypot(*(finite_l2(a.abs()) for a, _ in wide))


def _shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
