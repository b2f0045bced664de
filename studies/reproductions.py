"""Each kind of failure in docs/other-optimizers.md, in plain PyTorch. It fails if one is gone."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import optimi
import prodigyopt
import pytorch_optimizer as po
import schedulefree as sf
import torch
from torch import Tensor, optim

Make = Callable[..., Any]
Hook = Callable[[Any, int], object]  # Gets the optimizer and the number of the coming step.
Shown = tuple[str, str]  # A class, and what shows its fault. That is empty if nothing does.


def weights(*shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    torch.manual_seed(0)
    return [(0.02 * torch.randn(shape)).to(dtype) for shape in shapes or ((16,), (16, 8))]


def trained(
    make: Make,
    start: Sequence[Tensor] = (),
    *,
    steps: int = 8,
    scale: float = 0.01,
    before: Hook = lambda optimizer, step: None,
) -> Tensor:
    """The update after some steps with random gradients."""
    start = start or weights()
    params = [w.clone().requires_grad_() for w in start]
    optimizer, chance = make(params), torch.Generator().manual_seed(1)
    getattr(optimizer, "train", lambda: None)()
    for step in range(steps):
        for p in params:
            p.grad = torch.empty_like(p).copy_(scale * torch.randn(p.shape, generator=chance))
        before(optimizer, step)
        optimizer.step()
    pairs = zip(params, start, strict=True)
    return torch.cat([(p.detach().double() - w).flatten() for p, w in pairs])


def raises(run: Callable[[], object]) -> str:
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:60]}"
    return ""


def differs(*updates: Tensor, beyond: float = 1e-5) -> str:
    first, second = updates
    share = float((first - second).norm() / second.norm())
    return f"the updates differ by {share:.2g}" * (share > beyond)


def not_finite(update: Tensor) -> str:
    count = int((~update.isfinite()).sum())
    return f"{count} weights are not finite" * bool(count)


def at_rate(factor: Callable[[int], float], rate: float = 1e-3) -> Hook:
    def schedule(optimizer: Any, step: int) -> None:
        for group in optimizer.param_groups:
            now, old = rate * factor(step), group["lr"]
            group["lr"] = old.fill_(now) if isinstance(old, Tensor) else now

    return schedule


def resumed_at(when: int) -> Hook:
    def resume(optimizer: Any, step: int) -> None:
        if step == when:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    return resume


def without_gradients(optimizer: Any, step: int) -> None:
    if step in (0, 3):
        optimizer.zero_grad()


def with_a_late_gradient(optimizer: Any, step: int) -> None:
    if not step:
        optimizer.param_groups[0]["params"][-1].grad = None


def far_minimum(dtype: torch.dtype) -> Tensor:
    weight = torch.zeros(64, dtype=dtype, requires_grad=True)
    optimizer = optim.LBFGS([weight])

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := (weight - 1e6).square().sum()).backward()
        return value

    optimizer.step(loss)
    return weight.detach().double()


def overwritten_gradients() -> Iterator[Shown]:
    for cls, options in (
        (po.AdaBelief, {"maximize": True}),
        (po.ADOPT, {"weight_decay": 0.1}),
        (po.NovoGrad, {}),
        (optimi.Adam, {"lr": 1e-3, "weight_decay": 0.1}),
        (optimi.AdamW, {"lr": 1e-3, "foreach": True}),
        (sf.AdamWScheduleFree, {}),
        (prodigyopt.Prodigy, {"weight_decay": 0.1, "decouple": False}),
    ):
        kept: list[tuple[Tensor, Tensor]] = []

        def keep(optimizer: Any, step: int, kept: Any = kept) -> None:
            kept += [(p.grad, p.grad.clone()) for p in optimizer.param_groups[0]["params"]]

        trained(partial(cls, **options), before=keep)
        changed = sum(not torch.equal(now, then) for now, then in kept)
        yield cls.__name__, f"{changed} of {len(kept)} gradients changed" * bool(changed)


def empty_tensors_and_scalars() -> Iterator[Shown]:
    for cls in (optim.Adafactor, po.AdaShift, po.AvaGrad, po.Gravity, po.SM3, po.AdamP, po.Shampoo):
        yield cls.__name__, raises(partial(trained, cls, weights((16, 8), (0, 8)), steps=20))
    yield "Muon", raises(partial(trained, optim.Muon, weights((1, 0), (16, 8))))
    yield "TRAC", raises(partial(trained, lambda p: po.TRAC(optim.Adam(p)), weights((), (16,))))


def other_layouts() -> Iterator[Shown]:
    start = [w.to(memory_format=torch.channels_last) for w in weights((16, 8, 3, 3))]
    for cls in (po.AdamP, po.Nero, po.SGDP, po.SWATS):
        yield cls.__name__, raises(partial(trained, cls, start))
    wrapped = partial(trained, lambda p: sf.ScheduleFreeWrapper(optim.SGD(p)), start)
    yield "ScheduleFreeWrapper", raises(wrapped)
    weight = start[0].requires_grad_()
    weight.grad = torch.ones_like(weight)
    yield "LBFGS", raises(lambda: optim.LBFGS([weight]).step(lambda: 1.0))


def a_rate_of_zero() -> Iterator[Shown]:
    warm_up = at_rate(lambda step: step / 8)
    for cls in (po.ASGD, po.Gravity):
        yield cls.__name__, raises(partial(trained, cls, before=warm_up))
    yield "FTRL", not_finite(trained(po.FTRL, before=warm_up))
    for cls in (sf.AdamWScheduleFree, sf.SGDScheduleFree):
        yield cls.__name__, not_finite(trained(partial(cls, lr=torch.tensor(1e-3)), before=warm_up))


def a_scheduled_rate() -> Iterator[Shown]:
    halving = at_rate(lambda step: 0.5**step)
    runs = (
        trained(partial(po.AdaBound, lr=x), scale=100, before=halving)
        for x in (torch.tensor(1e-3), 1e-3)
    )
    yield "AdaBound", differs(*runs)
    same = torch.equal(trained(po.ApolloDQN, before=halving), trained(po.ApolloDQN))
    yield "ApolloDQN", "the schedule changes nothing" * same


def steps_without_gradients() -> Iterator[Shown]:
    for cls in (po.Adai, po.AdamS):
        yield cls.__name__, raises(partial(trained, cls, before=without_gradients))
    yield "DAdaptSGD", not_finite(trained(po.DAdaptSGD, before=without_gradients))


def options_of_a_group() -> Iterator[Shown]:
    for cls, options in (
        (optim.Adagrad, {"initial_accumulator_value": 0.1}),
        (po.CAME, {"eps1": 1e-3}),
        (po.AdaFactor, {"eps1": 1e-3}),
        (po.Adan, {"max_grad_norm": 0.01}),
        (po.AdamS, {"eps": 1e-2, "weight_decay": 0.1}),
    ):
        make: Make = cls
        in_a_group = trained(lambda p, c=make, o=options: c([{"params": p, **o}]))
        yield cls.__name__, differs(in_a_group, trained(partial(make, **options)))
    for cls in (po.DAdaptAdaGrad, po.DAdaptLion, po.Prodigy):
        runs = (
            trained(lambda p, c=cls, r=rate: c([{"params": p[:1]}, {"params": p[1:], "lr": r}]))
            for rate in (1.0, 0.25)
        )
        yield cls.__name__, "the second group's rate changes nothing" * torch.equal(*runs)


def an_added_group() -> Iterator[Shown]:
    def add(optimizer: Any, step: int) -> None:
        if step == 2:
            (late := torch.ones(4, requires_grad=True)).grad = torch.ones(4)
            optimizer.add_param_group({"params": [late]})

    def sharpness_aware(params: list[Tensor]) -> Any:
        optimizer = po.SAM(params, optim.Adam)
        optimizer.step = partial(optimizer.step, lambda: None)
        optimizer.zero_grad = lambda *_, **__: None
        return optimizer

    yield "AdaBound", raises(partial(trained, po.AdaBound, before=add))
    yield "SAM", raises(partial(trained, sharpness_aware, before=add))
    early, late, alone = (torch.zeros(16, requires_grad=True) for _ in range(3))
    optimizer, own = po.StableSPAM([early]), po.StableSPAM([alone])
    for step, grad in enumerate(weights((12, 16))[0]):
        early.grad, late.grad, alone.grad = (grad * 2 ** (step % 3) for _ in range(3))
        if step == 4:
            optimizer.add_param_group({"params": [late]})
        optimizer.step()
        if step >= 4:
            own.step()
    yield "StableSPAM", differs(late.detach(), alone.detach())


def resuming() -> Iterator[Shown]:
    start = weights((64, 64), dtype=torch.bfloat16)
    for cls in (optim.NAdam, po.QHAdam):
        runs = (trained(cls, start, steps=20, before=resumed_at(step)) for step in (1, -1))
        yield cls.__name__, differs(*runs, beyond=0)
    kron = partial(trained, po.Kron, weights(dtype=torch.bfloat16), before=resumed_at(1))
    yield "Kron", raises(kron)
    yield "SPlus", raises(lambda: po.SPlus([torch.ones(4, 4, requires_grad=True)]).eval())


def maximizing() -> Iterator[Shown]:
    for cls in (po.Adan, po.DAdaptAdan):
        yield cls.__name__, differs(trained(partial(cls, maximize=True)), trained(cls, scale=-0.01))


def going_uphill() -> Iterator[Shown]:
    for name, make in (("Ranger", po.Ranger), ("BSAM", partial(po.BSAM, num_data=1000))):
        weight = torch.zeros(64, requires_grad=True)

        def slope_of_one(weight: Tensor = weight) -> None:
            weight.grad = torch.ones(64)

        slope_of_one()
        make([weight]).step(slope_of_one)
        rise = float(weight.detach().sum())
        yield name, f"the loss rises by {rise:.2g}" * (rise > 0)


def the_range_of_a_dtype() -> Iterator[Shown]:
    for cls in (optim.Rprop, po.Fromage):
        dtypes = torch.float32, torch.float64
        runs = (trained(cls, weights(dtype=dtype), scale=1e-23) for dtype in dtypes)
        yield cls.__name__, differs(*runs, beyond=1e-4)
    yield "LBFGS", differs(*map(far_minimum, (torch.float32, torch.float64)), beyond=0.1)
    yield "FTRL", not_finite(trained(po.FTRL, scale=1e-23))
    yield "FlashAdamW", not_finite(trained(po.FlashAdamW, weights((64, 8)), scale=1e6))
    yield "Adai", not_finite(trained(po.Adai, weights((64, 8), dtype=torch.bfloat16)))


def an_option_that_raises() -> Iterator[Shown]:
    yield "SOAP", raises(partial(trained, partial(po.SOAP, merge_dims=True), weights((64, 8))))
    yield "ROSE", raises(partial(trained, partial(po.ROSE, wd_schedule=True)))
    yield (
        "ScheduleFreeWrapper",
        raises(partial(trained, lambda p: sf.ScheduleFreeWrapper(optim.Adam(p)))),
    )


def fused_kernels() -> Iterator[Shown]:
    start = weights((64,), dtype=torch.bfloat16)
    runs = (trained(partial(optim.SGD, lr=1, fused=fused), start) for fused in (True, False))
    yield "SGD", differs(*runs, beyond=0.5)
    momentum = partial(optim.SGD, momentum=0.9, fused=True)
    yield "SGD", raises(partial(trained, momentum, before=with_a_late_gradient))


def counting_steps() -> Iterator[Shown]:
    options = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-6}
    adams = (partial(package.Adam, **options) for package in (optimi, optim))
    yield "Adam", differs(*(trained(adam, before=with_a_late_gradient) for adam in adams))


def a_closure_without_gradients() -> Iterator[Shown]:
    weight = torch.ones(4, requires_grad=True)
    yield "AliG", raises(lambda: po.AliG([weight]).step(lambda: weight.sum().backward()))


KINDS = (
    overwritten_gradients, empty_tensors_and_scalars, other_layouts, a_rate_of_zero,
    a_scheduled_rate, steps_without_gradients, options_of_a_group, an_added_group, resuming,
    maximizing, going_uphill, the_range_of_a_dtype, an_option_that_raises,
    fused_kernels, counting_steps, a_closure_without_gradients,
)  # fmt: skip

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gone = 0
    for kind in KINDS:
        print(kind.__name__.replace("_", " ").capitalize())
        for name, evidence in kind():
            print(f"    {name}: {evidence or 'NOT CONFIRMED'}")
            gone += not evidence
    raise SystemExit(gone > 0)
