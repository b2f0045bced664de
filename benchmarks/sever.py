"""Sever."""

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
    Limit,
    Probe,
    grade,
    regimes,
)

from ._samples import Maker, synthetic, with_broken_rows
from ._variants import ours_and_published
from .conjugate_gradient import (
    ITERATE_BOUND,
    ONE_PRODUCT,
    WELL_CONDITIONED,
    condition_number,
    damped_fisher,
    krylov_minimiser,
    workloads,
)

RECALL_MARGIN = 0.02
# Where the oracle's cosine to the clean direction reaches the first, a variant's must the second.
ORACLE_COSINE, REQUIRED_COSINE = 0.995, 0.99
# The share of its length by which a direction may miss the exact solve on the rows that it kept.
# Right filters start that solve from different points, and it need not have converged.
DIRECTION_TOLERANCE = 0.1
# Beyond this condition number the iterates of conjugate gradient part ways in any precision.
ILL_CONDITIONED = 1e4
ONE_EPSILON = Bound(absolute=torch.finfo(torch.float32).eps)


class Filtered(NamedTuple):
    direction: Tensor
    kept: Tensor
    clean_direction: Tensor
    before_refit: Tensor


def oracle(
    loss_grad: Tensor,
    grad_logp: Tensor,
    outliers: Tensor,
    rounds: int = 4,
    fraction: float = 0.05,
    nsteps: int = 10,
    damping: float = 0.1,
    normalize: bool = False,
    refit: bool = True,
) -> Filtered:
    def solve(rows: Tensor, start: Tensor, steps: int = nsteps) -> Tensor:
        scores = grad_logp[rows].div_(len(rows) ** 0.5 if normalize else 1)
        return krylov_minimiser(scores, damping, loss_grad[rows].mean(0), start, steps)

    finite = loss_grad.isfinite().all(1) & grad_logp.isfinite().all(1)
    kept, quota = finite.nonzero()[:, 0], round(len(grad_logp) * fraction)
    x = grad_logp.new_zeros(grad_logp.shape[1])
    if not len(kept):
        return Filtered(x, kept, x, x)
    for _ in range(rounds):
        x = solve(kept, x)
        residuals = (grad_logp * (grad_logp @ x)[:, None]).sub_(loss_grad)[kept]
        residuals -= residuals.mean(0)
        residuals /= residuals.abs().max().clamp_min(1e-300)
        top = torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
        kept = kept[
            (residuals @ top).abs().argsort(descending=True, stable=True)[quota:].sort().values
        ]
    # As many steps as the filter's solves take together.
    clean = solve((finite & ~outliers).nonzero()[:, 0], torch.zeros_like(x), nsteps * (rounds + 1))
    return Filtered(solve(kept, x) if refit or rounds == 0 else x, kept, clean, x)


def cosine(first: Tensor, second: Tensor) -> float:
    first, second = (v.double() / v.double().abs().max() for v in (first, second))
    return float(first @ second / (first.norm() * second.norm()))


def judge(evaluation: Evaluation) -> Iterator[Check]:
    (direction, kept), expected = evaluation.value, evaluation.expected
    outliers = evaluation.inputs["outliers"]
    well_formed = len(kept) == len(expected.kept) and bool((kept.diff() > 0).all())
    yield Check.that(
        "kept", well_formed, f"has {len(kept)} rows, should have {len(expected.kept)}, ascending"
    )

    planted = max(int(outliers.sum()), 1)
    recall, right = (1 - int(outliers[rows].sum()) / planted for rows in (kept, expected.kept))
    yield Check(
        "recall",
        max(right - recall, 0) / RECALL_MARGIN,
        f"is {recall:.3f}; the exact filter's is {right:.3f}",
        limit=Limit("baseline", RECALL_MARGIN, "the shortfall allowed against the exact filter"),
    )

    # Once the outliers are gone the scores are close, and filters part on which good rows to drop.
    # So the distance from the oracle's direction is reported, and the cosine judged.
    distance = grade("direction", direction, expected.direction, Bound(norm=1.0))
    rounded = expected.direction.to(direction.dtype)
    mine, best = (cosine(d, expected.clean_direction) for d in (direction, rounded))
    shortfall = max(1 - mine, 0) / (1 - REQUIRED_COSINE) if best >= ORACLE_COSINE else 0.0
    yield Check(
        "direction",
        shortfall if direction.isfinite().all() else float("inf"),
        f"has cosine {mine:.4f} to the clean one; the exact filter's has {best:.4f}",
        error=distance.error,
        msprobe=distance.msprobe,
        noise_floor=(1 - ORACLE_COSINE**2) ** 0.5,
        limit=Limit("element", 1 - REQUIRED_COSINE, "the most by which the cosine may miss 1"),
    )
    if well_formed and direction.shape == expected.direction.shape:
        yield _direction_is_the_solve(evaluation)


def _direction_is_the_solve(evaluation: Evaluation) -> Check:
    """A cosine sees no length, and says nothing where the exact filter misses the clean one."""
    (direction, kept), expected, options = evaluation.value, evaluation.expected, evaluation.options
    damping, start = options.get("damping", 0.1), expected.before_refit

    def solve(rows: Tensor) -> tuple[Tensor, Tensor]:
        scores = evaluation.inputs["grad_logp"][rows]
        scores /= len(rows) ** 0.5 if options.get("normalize") else 1
        b = evaluation.inputs["loss_grad"][rows].sum(0) / max(len(rows), 1)
        return krylov_minimiser(scores, damping, b, start, options.get("nsteps", 10)), scores

    right, scores = solve(kept)
    share = f"{DIRECTION_TOLERANCE} of the exact solve's length"
    other_rows = 0.0
    if not options.get("refit", True):  # Its rows are unknown, so allow for their choice.
        other_rows, right = 2 * float((right - solve(expected.kept)[0]).norm()), expected.direction
    # Where the rows cancel, or the start dwarfs the answer, their rounding outweighs it.
    typical = scores.norm() ** 2 / max(len(right), 1) + damping
    losses = torch.linalg.vector_norm(evaluation.inputs["loss_grad"][kept], 1, 0) / max(
        len(kept), 1
    )
    terms = float((losses.norm() / typical).nan_to_num(0) + start.norm())
    info = torch.finfo(evaluation.dtype)
    rounding = (
        100 * min(info.eps, ONE_EPSILON.absolute) * terms + info.tiny * info.eps * len(right) ** 0.5
    )
    limits = (
        Limit("norm", DIRECTION_TOLERANCE * float(right.norm()), share),
        Limit("sensitivity", other_rows, "twice what its other choice of rows does to the solve"),
        Limit("sensitivity", rounding, "the rounding of the terms that cancel in it"),
    )
    limit, miss = max(limits, key=lambda each: each.value), direction.double() - right
    used = float(miss.norm()) / limit.value if miss.any() else 0.0
    if used > 1:
        energy = [
            float((scores @ x).square().sum() + damping * x @ x) ** 0.5 for x in (miss, right)
        ]
        close = energy[0] < DIRECTION_TOLERANCE * energy[1]
        if close and condition_number(damped_fisher(scores, damping)) > ILL_CONDITIONED:
            used = energy[0] / (DIRECTION_TOLERANCE * energy[1])
    detail = f"is {miss.norm():.3g} from the exact solve on its rows, of length {right.norm():.3g}"
    wrong = 0.25 * float(right.norm()) / limit.value if right.any() else None
    return Check("length and direction", used, detail, limit=limit, wrong_answer_used=wrong)


def direction_solves_the_kept_rows(probe: Probe) -> Iterator[Check]:
    """Where conjugate gradient has as many steps as unknowns, its answer is the exact one."""
    options, (direction, kept) = probe.options, probe.run(probe.inputs).value
    all_losses, all_scores = (probe.inputs[name].double() for name in ("loss_grad", "grad_logp"))
    loss_grad, grad_logp = all_losses[kept], all_scores[kept]
    grad_logp /= len(kept) ** 0.5 if options.get("normalize") else 1
    fisher = damped_fisher(grad_logp, options.get("damping", 0.1))
    solved = options.get("refit", True) and len(fisher) <= options.get("nsteps", 10)
    if (
        solved
        and len(kept)
        and fisher.isfinite().all()
        and condition_number(fisher) <= WELL_CONDITIONED
    ):
        exact = torch.linalg.solve(fisher, loss_grad.mean(0))
        before_refit = {**options, "refit": False}
        start = oracle(all_losses, all_scores, probe.inputs["outliers"], **before_refit).direction
        # Where the rows cancel, or the start dwarfs the answer, their rounding outweighs it.
        terms = fisher.inverse().abs() @ (loss_grad.abs().mean(0) + fisher.abs() @ start.abs())
        if (ONE_EPSILON.absolute * terms).norm() > ITERATE_BOUND.norm * exact.norm():
            bound, scale = ONE_EPSILON, float(terms.norm())
        else:
            bound, scale = ITERATE_BOUND, 1.0
        yield grade(
            "direction on the kept rows", direction, exact, bound, scale=scale
        ).without_errors()


def traffic(grad_logp: Tensor, rounds: int = 4, nsteps: int = 10, **_: Any) -> int:
    """For each solve its steps and the mean loss, and for each round both matrices once."""
    return ((rounds + 1) * (nsteps + 1) + 2 * rounds) * grad_logp.nbytes


def hard_inputs(suffix: str, samples: Callable[[int, int], Maker], **options: Any) -> HardInputs:
    return HardInputs(samples, (1000, 8), (), ["ordinary"], options, suffix, searched=False)


HARD = [
    HardInputs(
        synthetic, (1000, 8), ("loss_grad",), ["ordinary", *regimes.SCALES, "zeros"], searched=False
    ),
    HardInputs(synthetic, (1000, 8), ("loss_grad", "grad_logp"), regimes.LAYOUTS, searched=False),
    HardInputs(
        partial(synthetic, share=0),
        (1000, 8),
        ("loss_grad", "grad_logp"),
        ["ties", "sparse"],
        {"rounds": 1},
        "clean",
    ),
    HardInputs(synthetic, (2000, 50), (), ["ordinary"], suffix="wide", searched=False),
    HardInputs(
        partial(synthetic, common=50), (2000, 130), (), ["ordinary"], suffix="wider", searched=False
    ),
    hard_inputs("few", partial(synthetic, share=0.02)),
    hard_inputs("many", partial(synthetic, share=0.18, strength=100)),
    hard_inputs("common_gradient", partial(synthetic, common=50)),
    hard_inputs("not_finite", with_broken_rows),
    hard_inputs("normalized", synthetic, normalize=True, damping=1.0),
    hard_inputs("unrefitted", synthetic, refit=False),
    hard_inputs("two_rounds", synthetic, rounds=2, fraction=0.07),
]

sever = FunctionRoutine(
    name="sever",
    oracle=oracle,
    bound=None,
    judge=judge,
    traffic=traffic,
    invariants=[direction_solves_the_kept_rows],
    hard=HARD,
    hidden=("outliers",),
    variants=[*ours_and_published("sever", "samples", unpublished_options=("refit",)), ONE_PRODUCT],
    workloads=workloads(lambda samples: samples),
)
