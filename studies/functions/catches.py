"""How many faults gradgauge catches, beside `gradcheck` with `assert_close` on the same example."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tests.own_code.sample_faults import CASES
from torch import Tensor, nn

from gradgauge.core.torch_internals import leaves
from studies.functions.pairs import Pair, inputs_of, verdict
from studies.functions.reported import BUGS


def count_catches() -> bool:
    """Whether gradgauge told every wrong function from its right one."""
    faults = {
        "typical": [
            [Pair(function, case.trusted, case.inputs) for function in (case.wrong, case.right)]
            for case in CASES.values()
        ],
        "reported": [[bug.pair(faulty=faulty) for faulty in (True, False)] for bug in BUGS],
    }
    tools: dict[str, Callable[[Pair], bool]] = {
        "gradgauge": lambda pair: verdict(pair)[0] == "fail",
        "gradcheck and assert_close": _fails_the_usual_test,
    }
    perfect = True
    for kind, pairs in faults.items():
        for tool, fails in tools.items():
            found = [(fails(wrong), fails(right)) for wrong, right in pairs]
            caught, alarms = found.count((True, False)), sum(alarm for _, alarm in found)
            print(f"{kind} faults, {tool}: caught {caught} of {len(pairs)}, {alarms} false alarms")
            perfect &= tool != "gradgauge" or caught == len(pairs)
    return perfect


def _fails_the_usual_test(pair: Pair) -> bool:
    """Results and gradients agree in the example's dtypes, and `gradcheck` passes in float64."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if pair.trusted is not None:
                answers = (_answers(each, inputs_of(pair)) for each in (pair.subject, pair.trusted))
                torch.testing.assert_close(*answers)
            _gradcheck(pair)
    except (AssertionError, RuntimeError):
        return True
    return False


def _marked(inputs: dict[str, Any]) -> list[Any]:
    floats = [x for x in inputs.values() if isinstance(x, Tensor) and x.is_floating_point()]
    for x in () if any(x.requires_grad for x in floats) else floats:
        x.requires_grad_()
    return list(inputs.values())


def _results(function: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
    """With the same random numbers each time, and on copies that may be overwritten."""
    torch.manual_seed(0)
    return tuple(leaves(function(*(x.clone() if isinstance(x, Tensor) else x for x in inputs))))


def _answers(function: Callable[..., Any], inputs: dict[str, Any]) -> list[Tensor]:
    results = _results(function, *(given := _marked(inputs)))
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    sources = [x for x in given + parameters if getattr(x, "requires_grad", False)]
    outputs = [x for x in results if x.requires_grad]
    upstream = list(map(torch.randn_like, outputs))
    return [*results, *torch.autograd.grad(outputs, sources, upstream)]


def _gradcheck(pair: Pair) -> None:
    def passes(function: Callable[..., Any]) -> bool:
        wide = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
        given = _marked(inputs_of(pair, torch.float64))

        def differentiable(*inputs: Any) -> tuple[Tensor, ...]:
            return tuple(x for x in _results(wide, *inputs) if x.requires_grad)

        return torch.autograd.gradcheck(
            differentiable, given, fast_mode=True, raise_exception=False
        )

    # Code that casts to float32 inside cannot pass it, and no one would then rely on it.
    if not passes(pair.subject) and (pair.trusted is None or passes(pair.trusted)):
        raise AssertionError("gradcheck fails")
