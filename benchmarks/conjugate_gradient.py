"""Conjugate gradient on the damped Fisher matrix."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge import (
    Bound,
    Check,
    Evaluation,
    FunctionRoutine,
    HardInputs,
    Inputs,
    Limit,
    Variant,
    Workload,
    grade,
    regimes,
)

from ._samples import Maker, cartpole, linear_system, synthetic
from ._variants import EVERY_WIDTH, ours_and_published

WELL_CONDITIONED = 1e2
ITERATE_BOUND = Bound(norm=1e-5)


class Solution(NamedTuple):
    x: Tensor
    fisher: Tensor


def krylov_minimiser(
    grad_logp: Tensor, damping: float, b: Tensor, start: Tensor, steps: int
) -> Tensor:
    """The iterate by its definition: the best point in start + span(r, A r, A^2 r, ...)."""

    def fisher_times(rows: Tensor) -> Tensor:
        return (rows @ grad_logp.T) @ grad_logp + damping * rows

    residual = b - fisher_times(start)
    basis, vector = b.new_zeros(0, len(b)), residual
    for _ in range(min(steps, len(b))):
        if not vector.any():
            break
        vector = vector / vector.abs().max()
        for _ in range(2):
            vector = vector - (basis @ vector) @ basis
        if vector.norm() < 1e-15:
            break
        vector = vector / vector.norm()
        vector = vector - (basis @ vector) @ basis
        basis = torch.cat([basis, vector[None] / vector.norm()])
        vector = fisher_times(basis[-1])
    projected = fisher_times(basis) @ basis.T
    x: Tensor = start + torch.linalg.solve(projected, basis @ residual) @ basis
    # Zero in exact arithmetic. It takes out the rounding that a start larger than x leaves.
    x += torch.linalg.solve(projected, basis @ (b - fisher_times(x))) @ basis
    return x


def damped_fisher(grad_logp: Tensor, damping: float) -> Tensor:
    identity = torch.eye(grad_logp.shape[1], dtype=grad_logp.dtype)
    return grad_logp.T @ grad_logp + damping * identity


def oracle(
    grad_logp: Tensor, b: Tensor, x0: Tensor | None = None, nsteps: int = 10, damping: float = 0.1
) -> Solution:
    x = krylov_minimiser(grad_logp, damping, b, 0 * b if x0 is None else x0, nsteps)
    return Solution(x, damped_fisher(grad_logp, damping))


def textbook(
    grad_logp: Tensor, b: Tensor, x0: Tensor | None = None, nsteps: int = 10, damping: float = 0.1
) -> Tensor:
    """The published recurrence without its early stop. It lives here so that no commit moves it."""
    x = torch.zeros_like(b) if x0 is None else x0
    r = p = b - (grad_logp @ x) @ grad_logp - damping * x
    for _ in range(nsteps):
        q = (grad_logp @ p) @ grad_logp + damping * p
        step = (r @ r / (p @ q)).nan_to_num(0, 0, 0)
        x, next_r = x + step * p, r - step * q
        r, p = next_r, next_r + (next_r @ next_r / (r @ r)).nan_to_num(0, 0, 0) * p
    return x


def condition_number(fisher: Tensor) -> float:
    eigenvalues = torch.linalg.eigvalsh(fisher)
    return float(eigenvalues[-1] / eigenvalues[0].clamp_min(0)) if len(fisher) else 1.0


def judge(evaluation: Evaluation) -> Iterator[Check]:
    x, (iterate, fisher) = evaluation.value, evaluation.expected
    start = evaluation.inputs.get("x0", 0 * iterate)
    if start.norm() > iterate.norm():
        # x is x0 plus a correction, so a start larger than x brings its own rounding.
        typical = float(start.norm()) / len(start) ** 0.5
        closeness = grade("x", x, iterate, Bound(absolute=ITERATE_BOUND.norm), scale=typical)
    else:
        closeness = grade("x", x, iterate, ITERATE_BOUND)
    if condition_number(fisher) <= WELL_CONDITIONED or not math.isfinite(x.double().norm()):
        yield closeness
        return

    # Iterates of an ill-conditioned system part ways in any precision, so judge where they lead.
    b, dtype = evaluation.inputs["b"], evaluation.dtype
    narrow = {name: tensor.to(dtype) for name, tensor in evaluation.inputs.items()}

    def objective(point: Tensor) -> float:
        return float(0.5 * point @ fisher @ point - b @ point)

    published = textbook(**narrow, **evaluation.options).double()
    initial, reached, baseline, best = map(objective, (start, x.double(), published, iterate))
    # A baseline that broke down excuses nothing: the objective must still fall.
    baseline = min(baseline, initial) if math.isfinite(baseline) else initial
    blur = torch.finfo(dtype).eps / 2 * iterate.abs()
    rounding = float((fisher @ iterate - b).abs() @ blur + blur @ fisher.abs() @ blur)
    margin = max(1e-3 * (initial - best) + rounding, 1e-300)
    plainly_wrong = min(objective(factor * iterate) for factor in (0.75, 1.25))

    def against(goal: float, origin: str) -> Check:
        return Check(
            "objective",
            max(reached - goal, 0) / margin,
            f"is {reached:.6g}; published reaches {baseline:.6g}, exact arithmetic {best:.6g}",
            error=closeness.error,
            msprobe=closeness.msprobe,
            noise_floor=closeness.noise_floor,
            limit=Limit("baseline", margin, f"0.1% of the exact decrease, beyond {origin}"),
            wrong_answer_used=(plainly_wrong - goal) / margin if iterate.any() else None,
        )

    # Where the published method does badly, only the exact objective can vouch for a variant.
    loose, tight = (
        against(max(baseline, best), "the published result"),
        against(best, "the exact one"),
    )
    yield tight if (loose.status, tight.status) == ("unchecked", "ok") else loose


def one_product(grad_logp: Tensor, **_: Any) -> Tensor:
    return torch.mv(grad_logp, grad_logp[0])


def workloads(adapt: Callable[[Maker], Maker]) -> list[Workload]:
    return [
        Workload("2000x50", adapt(synthetic(2000, 50)), dtypes=EVERY_WIDTH),
        Workload("5000x1000", adapt(synthetic(5000, 1000)), threaded=True, tier="standard"),
        Workload("25000x1000", adapt(synthetic(25_000, 1000)), threaded=True, tier="large"),
        Workload("cartpole", adapt(cartpole), tier="large"),
    ]


def random_system(rows: int, width: int, *, warm: bool = False) -> Maker:
    def make(generator: torch.Generator) -> Inputs:
        grad_logp = torch.randn(rows, width, generator=generator)
        b, guess = torch.randn(2, width, generator=generator)
        return {"grad_logp": grad_logp, "b": b} | ({"x0": guess / rows} if warm else {})

    return make


MATRICES = [
    "ordinary",
    "tiny",
    "small",
    "large",
    *regimes.VALUES,
    *regimes.CONDITIONING,
    *regimes.LAYOUTS,
]
HARD = [
    # Well conditioned, and with rows left over from any grouping.
    HardInputs(random_system, (303, 41), (), ["ordinary"], suffix="odd", searched=False),
    HardInputs(random_system, (300, 40), ("grad_logp",), MATRICES),
    HardInputs(random_system, (300, 40), ("b",), [*regimes.SCALES, *regimes.VALUES], suffix="b"),
    HardInputs(
        partial(random_system, warm=True),
        (300, 40),
        ("grad_logp",),
        ["ordinary", "condition_1e2"],
        {"nsteps": 4, "damping": 2.0},
        suffix="warm",
    ),
]
ONE_PRODUCT = Variant("torch_mv", one_product, role="reference")

conjugate_gradient = FunctionRoutine(
    name="conjugate_gradient",
    oracle=oracle,
    bound=None,
    judge=judge,
    traffic=lambda grad_logp, nsteps=10, **_: nsteps * grad_logp.nbytes,
    hard=HARD,
    variants=[*ours_and_published("conjugate_gradient", "samples"), ONE_PRODUCT],
    workloads=workloads(linear_system),
)
