"""No bundled check says `ok` to a plainly wrong answer, on any of its inputs."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from gradgauge import OptimizerRoutine, SamplerRoutine, Variant
from gradgauge.cases import Filters, select
from gradgauge.core.torch_internals import leaves, map_tensors
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import evaluate
from gradgauge.metrics.definitions import ACCURACY
from support import ROOT

ROUTINES = load_suite(ROOT / "benchmarks").routines
FACTORS = {"zeros": 0, "flipped": -1, "short": 0.75, "long": 1.25, "hundredfold": 100}


def scaled_value(x, factor):
    return x + (factor - 1) * x.detach().nan_to_num(0, 0, 0) if x.is_floating_point() else x


def scaled_gradient(x, factor):
    x.register_hook(lambda upstream: factor * upstream)
    return x


def spoilt(changed, spoil, right, **inputs):
    """Also notes whether the answer differs from the right one, as zeros times 100 do not."""
    wrong = spoil(answer := right(**inputs), inputs)
    pairs = zip(leaves(answer), leaves(wrong), strict=True)
    changed.append(any(not torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs))
    return wrong


def with_wrong_gradient(changed, factor, name, right, **inputs):
    x = inputs[name].clone()
    x.register_hook(lambda gradient: changed.append(bool(gradient.any())))
    return scaled_gradient(right(**inputs | {name: x}).clone(), factor)


def with_wrong_steps(changed, factor, right, params, **options):
    """The right optimizer moves a copy, and the weights go `factor` times as far."""
    start, copies = ([p.detach().clone() for p in params] for _ in range(2))
    optimizer = right(copies, **options)

    def share_gradients(*_):
        for copy, param in zip(copies, params, strict=True):
            copy.grad = param.grad

    def move(*_):
        for param, first, now in zip(params, start, copies, strict=True):
            param.data.copy_(first + factor * (now - first))
            changed.append(not torch.equal(param, now))

    optimizer.register_step_pre_hook(share_gradients)
    optimizer.register_step_post_hook(move)
    return optimizer


def wrong_forms(routine):
    if isinstance(routine, OptimizerRoutine):
        return {name: (with_wrong_steps, factor) for name, factor in FACTORS.items()}
    if isinstance(routine, SamplerRoutine) or routine.name == "mode":
        return {
            "zeros": (spoilt, lambda drawn, _: 0 * drawn),
            "least_likely": (spoilt, lambda _, inputs: inputs["logits"].argmin(-1)),
        }
    forms = {
        name: (spoilt, lambda value, _, f=factor: map_tensors(lambda x: scaled_value(x, f), value))
        for name, factor in FACTORS.items()
    }
    for input_name in routine.gradients:
        forms |= {f"{n}_gradient": (with_wrong_gradient, f, input_name) for n, f in FACTORS.items()}
    return forms


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ROUTINES)
def test_no_wrong_answer_is_ok(name, dtype):
    routine, forms = ROUTINES[name], wrong_forms(ROUTINES[name])
    changed, right = {form: [] for form in forms}, routine.variant("fused").load()
    variants = [Variant(n, partial(f, changed[n], *more, right)) for n, (f, *more) in forms.items()]
    routines = {name: replace(routine, variants=variants)}
    groups = select(routines, Filters(dtypes=[dtype], hard=True))
    if name in ("sever", "conjugate_gradient"):
        groups += select(routines, Filters(dtypes=[dtype], workloads=["2000x50", "cartpole"]))
    caught = 0
    for group in (group for group in groups if "_long" not in group.setting.workload):
        for result in evaluate(routines[name], group, ACCURACY):
            assert result.status != "error", result
            if any(changed[result.variant]):
                assert result.status != "ok", (str(group.setting), result.variant)
            caught += result.status == "failed"
            changed[result.variant].clear()
    assert caught > 0.5 * len(groups) * len(forms)
