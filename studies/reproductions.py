"""Each failure in docs/other-optimizers.md, without gradgauge. It stops if one has been fixed."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import optimi
import torch
from torch import Tensor


def trained(optimizer: Callable[..., Any], start: Tensor, grads: Iterable[Tensor]) -> Tensor:
    weight = start.clone().requires_grad_()
    stepper = optimizer([weight])
    for grad in grads:
        weight.grad = grad.to(weight.dtype, copy=True)
        stepper.step()
    return weight.detach().double()


def show(fault: str, got: object, right: object) -> None:
    print(f"{fault}: {got}, should be {right}")
    if got == right:
        raise SystemExit("This fault is gone.")


def fused_sgd_leaves_bfloat16_weights_alone() -> None:
    start, grads = torch.zeros(64, dtype=torch.bfloat16), [torch.ones(64)]
    fused, loop = (
        trained(partial(torch.optim.SGD, lr=1, fused=f), start, grads) for f in (True, False)
    )
    show(
        "fused SGD, weights moved in bfloat16",
        int(fused.count_nonzero()),
        int(loop.count_nonzero()),
    )


def fused_sgd_raises_on_a_late_first_gradient() -> None:
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer, outcome = torch.optim.SGD(params, momentum=0.9, fused=True), "no error"
    try:
        for param in params:
            param.grad = torch.ones(1)
            optimizer.step()
    except TypeError as error:
        outcome = repr(error)
    show("fused SGD, a late first gradient", outcome, "no error")


def optimi_counts_steps_for_the_group(name: str) -> None:
    moved = []
    for package in (optimi, torch.optim):
        params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
        optimizer = getattr(package, name)(params, lr=1, betas=(0.9, 0.99))
        for param in params:  # The second parameter's first gradient comes a step late.
            param.grad = torch.ones(1)
            optimizer.step()
        moved.append(round(params[1].item(), 2))
    show(f"optimi's {name}, a late first step", *moved)


def nadam_resumes_on_another_path(foreach: bool) -> None:
    results = []
    for resumes in (False, True):
        weight = torch.zeros(1000, dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.NAdam([weight], lr=1e-3, foreach=foreach)
        grads = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
        for step, grad in enumerate(grads.bfloat16()):
            if resumes and step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
            weight.grad = grad
            optimizer.step()
        results.append(weight)
    show(f"NAdam, {foreach=}, weights changed by resuming", int(torch.ne(*results).sum()), 0)


def in_two_dtypes(
    fault: str, optimizer: Callable[..., Any], dtype: torch.dtype, grads: list[Tensor]
) -> None:
    rounded = [grad.to(dtype) for grad in grads]
    got, right = (
        trained(optimizer, torch.zeros_like(grads[0], dtype=d), rounded)
        for d in (dtype, torch.float64)
    )
    show(fault, *(f"{float(weights.flatten()[0]):.2g}" for weights in (got, right)))


if __name__ == "__main__":
    fused_sgd_leaves_bfloat16_weights_alone()
    fused_sgd_raises_on_a_late_first_gradient()
    optimi_counts_steps_for_the_group("Adam")
    optimi_counts_steps_for_the_group("AdamW")
    nadam_resumes_on_another_path(foreach=False)
    nadam_resumes_on_another_path(foreach=True)
    rprop = partial(torch.optim.Rprop, lr=1e-3)
    in_two_dtypes("Rprop, gradients of 1e-23", rprop, torch.float32, [torch.full((1,), 1e-23)] * 5)
    in_two_dtypes("The same in bfloat16", rprop, torch.bfloat16, [torch.full((1,), 1e-23)] * 5)
