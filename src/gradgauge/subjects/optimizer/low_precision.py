"""What a half type's rounding does to updates that are smaller than a weight's last place."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from gradgauge.core.call import Call
from gradgauge.core.tensors import all_finite, identical, l2
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.formats import name_of
from gradgauge.numerics.judge import spreads_allowed
from gradgauge.subjects.optimizer.chance import GlobalGenerator
from gradgauge.subjects.optimizer.run import Run
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count

QUANTITY = "rounding"
# Of a weight's size. It is under half of the last place in both half types.
_STEP = 2.0**-12
_USUAL_DECAY = 0.01


def with_small_updates(oracle: Setup) -> Call:
    """Return the oracle's call with a learning rate that makes its updates that small."""
    (start,), (end,), steps = oracle.call.inputs["weights"], oracle.run(), step_count(oracle.call)
    size = float(((end - start) / start).abs().median()) / steps
    factor = min(_STEP / size, 100.0) if 0 < size < math.inf else 1.0
    return oracle.call.replacing(oracle.call.inputs | {"lr_factors": torch.full((steps,), factor)})


def check_rounding(run: Run) -> Check:
    """Split the error into parts along the update, away from zero and upwards, and the rest."""
    setup, (got,) = run.stepper.setup, run.stepper.weights
    want = run.reference.path[run.stepper.taken].weights
    (start,), steps = setup.call.inputs["weights"], step_count(setup.call)
    last_place = (
        float(start.abs().double().log2().floor().exp2().mean()) * torch.finfo(got.dtype).eps
    )
    start, got, want = (each.cpu().double().flatten() for each in (start, got, want))
    update, error = want - start, got - want
    if not (all_finite([error]) and (size := float(update.abs().mean()))):
        return Check.unchecked(QUANTITY, "the update is zero or not finite")
    directions = torch.stack([update / size, start.sign(), torch.ones_like(start)], 1)
    parts = torch.linalg.pinv(directions) @ error
    rest = l2(error - directions @ parts) / math.sqrt(len(error))
    along, away, up = (parts / size).tolist()
    chance = spreads_allowed(len(parts)) * rest / size / math.sqrt(len(error))
    bias, way = max((abs(away), "away from zero" if away > 0 else "towards zero"),
                    (abs(up), "upwards" if up > 0 else "downwards"))  # fmt: skip

    # Rounding to nearest can be biased by the whole update that it loses. Truncation is biased by
    # half of the last place in each step.
    allowed = 1 + policy.BIAS_ROUNDINGS * last_place * steps / size
    draws, stochastic = (False, False) if run.usage.get("random") else _randomness(setup)
    allowed = policy.STOCHASTIC_DRIFT if stochastic else allowed
    tests = [(bias, allowed, f"{way} by {bias:.0%} of the update")]
    if stochastic:
        verb = "loses" if along < 0 else "adds"
        words = f"so that it {verb} {abs(along):.0%} of the update"
        tests.append((abs(along), policy.STOCHASTIC_LOSS, words))
    if draws:
        walk = policy.NORM_LIMIT * (math.sqrt(last_place / size) + 1)
        tests.append((rest / size, walk, "in each weight, as if every step drew the same numbers"))
    found, limit, words = max(tests, key=lambda test: test[0] / (test[1] + chance))
    return Check(
        QUANTITY,
        found / (limit + chance),
        f"is biased {words}",
        limit=Limit("statistical", limit + chance, "the share of the update that chance explains"),
        figures={"update_bias": bias, "update_lost": -along},
    )


def check_decay(run: Run) -> Iterator[Check]:
    """Warn if weight decay changes no bit of the weights, although it moves the oracle's.

    In bfloat16, `weight *= 1 - lr * decay` does nothing while that product is below 0.002. torch's
    own AdamW has this fault, so it is no failure.
    """
    group = next(iter(run.stepper.optimizer.param_groups))
    if not isinstance(decay := group.get("weight_decay"), int | float):
        return
    decay = decay or _USUAL_DECAY

    def has_an_effect(setup: Setup) -> bool:
        options = ({**setup.options, "weight_decay": value} for value in (decay, 0.0))
        return not identical(*(replace(setup, options=each).run() for each in options))

    with suppress(Exception):  # Its constructor may not take the option.
        if has_an_effect(run.oracle) and not has_an_effect(run.stepper.setup):
            steps, dtype = run.stepper.taken, name_of(run.stepper.weights[0].dtype)
            remark = (
                f"rounding to {dtype} loses a weight decay of {decay:g} altogether. After {steps} "
                "steps the weights have the same bits as without it"
            )
            yield Check("weight decay", 0.0, remark=remark)


def _randomness(setup: Setup) -> tuple[bool, bool]:
    """Whether it draws random numbers, and whether another seed gives other weights."""
    steps = min(step_count(setup.call), 8)
    with GlobalGenerator() as mode:
        scenarios = (replace(setup.scenario, seed=seed) for seed in (0, 1))
        runs = [Stepper(replace(setup, scenario=each)).advance_to(steps) for each in scenarios]
    return mode.draws, not identical(*runs)
