"""Small inputs on which the original code goes wrong, with answers from 60-digit arithmetic."""

import json
import math

import pytest
import torch

import gradgauge_impl as impl
from support import FIXTURES, seeded

CASES = {case["id"]: case for case in json.loads((FIXTURES / "published_faults.json").read_text())}
# The other faults are slips of interface, which our copy of the published code does not keep.
ARITHMETIC_FAULTS = [
    "sever-cg-zero-rhs",
    "sever-cg-tiny-rhs",
    "sever-direction-before-last-filter",
    "topk-cancellation-missed",
    "topk-series-truncation-float64",
    "topk-masked-inf",
    "topk-hard-switch",
    "rmsprop-centered-nan",
    "rmsprop-half-zero-grad",
    "cat-masked-entropy",
]


def numbers(value):
    return [numbers(item) for item in value] if isinstance(value, list) else float(value)


def pick(inputs, *names):
    return {name: inputs[name] for name in names if name in inputs}


def run_sever(library, inputs, tensor, options):
    options |= pick(inputs, "rounds", "fraction", "nsteps", "damping")
    if inputs["op"] == "cg":
        system = tensor(inputs["grad_logp"]), tensor(inputs["b"])
        return {"x": library.conjugate_gradient(*system, **options)}
    samples = tensor(inputs["loss_grad"]), tensor(inputs["grad_logp"])
    return library.sever(*samples, **options)._asdict()


def run_topk(library, inputs, tensor, options):
    options |= pick(inputs, "k", "tau", "alpha")
    x = tensor(inputs.get("x", inputs.get("scores"))).requires_grad_()
    if inputs["op"] == "log_esp":
        name, value = "log_sigma", library.log_esp(x, **options)[inputs["degree"] - inputs["k"] + 1]
    else:
        name, value = "loss", library.smooth_topk_loss(x, torch.tensor(inputs["label"]), **options)
    return {name: value, "grad": torch.autograd.grad(value, x)[0]}


def run_grda(library, inputs, tensor, options):
    nested = isinstance(inputs["params"][0], list)
    weights, grads = (inputs[key] if nested else [inputs[key]] for key in ("params", "grad"))
    params = [tensor(weight).requires_grad_() for weight in weights]
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else tensor(grad)
    library.GRDA(params, **pick(inputs, "lr", "c", "mu"), **options).step()
    return {"params": torch.stack(params) if nested else params[0]}


def run_rmsprop(library, inputs, tensor, options):
    names = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered", "master_weights")
    param = tensor(inputs["param"]).requires_grad_()
    optimizer = library.FusedRMSprop([param], **pick(inputs, *names), **options)
    for grad in inputs.get("grads") or [inputs["grad"]] * inputs["steps"]:
        param.grad = tensor(grad)
        optimizer.step()
    return {"param": param}


def run_categorical(library, inputs, tensor, options):
    distribution = getattr(library, inputs["class"])(**options)
    logits = tensor(inputs["logits"]).requires_grad_()
    if inputs["op"] == "mode_then_update":
        distribution.update_logits(tensor(inputs["first_logits"]))
        distribution.mode()
        distribution.entropy()
    if inputs["op"] == "noise_mode":
        distribution.update_logits(logits.expand(inputs["draws"], -1))
        counts = distribution.noise_mode(generator=seeded()).bincount(minlength=2)
        return {"frequencies": counts / inputs["draws"]}
    distribution.update_logits(logits)
    entropy = distribution.entropy()
    return {
        "entropy": entropy,
        "grad": torch.autograd.grad(entropy, logits)[0],
        "mode": distribution.mode(),
        "neglogp": distribution.neglogp(torch.tensor(inputs.get("action", 0))),
    }


def run(case, library, **options):
    dtype = getattr(torch, case["dtype"])

    def tensor(value):
        return torch.tensor(numbers(value), dtype=dtype)

    results = globals()[f"run_{case['routine']}"](library, case["inputs"], tensor, options)
    return {name: value.detach().double() for name, value in results.items()}


def assert_matches(results, answers, tolerance):
    for name, answer in answers.items():
        want = torch.tensor(numbers(answer), dtype=torch.float64)
        size = float(want.nan_to_num().abs().max())
        torch.testing.assert_close(
            results[name], want, rtol=0, atol=tolerance * size, equal_nan=True
        )


@pytest.mark.parametrize("backend", ["portable", "auto"])
@pytest.mark.parametrize("name", CASES)
def test_ours_gives_the_right_answer(name, backend):
    case = CASES[name]
    tolerance = {"float64": 2e-14, "float32": 1e-5, "float16": 2**-11, "bfloat16": 0}[case["dtype"]]
    assert_matches(run(case, impl, backend=backend), case["expected"], tolerance)


@pytest.mark.parametrize("name", ARITHMETIC_FAULTS)
def test_published_keeps_its_fault(name):
    case = CASES[name]
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        assert_matches(run(case, impl.published), case["expected"], 1e-4)


def test_published_gumbel_noise_picks_the_masked_action():
    share = run(CASES["cat-gumbel-picks-masked"], impl.published)["frequencies"][0]
    assert math.isclose(share, 0.002, rel_tol=1.1)
    assert share > 0
