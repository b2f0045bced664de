"""What must hold of any optimizer, so that it can be checked without a trusted one.

These run the optimizer's own code in float64, where rounding does not get in the way.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradgauge.core.tensors import all_finite, identical
from gradgauge.declarations.scenario import Usage
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer.run import Run
from gradgauge.subjects.optimizer.stepping import Setup, step_count


def check_descent(run: Run) -> Check:
    """Opposite gradients must send each weight opposite ways, whatever else moves it."""
    setup, is_random = run.oracle, run.usage.get("random")
    history = [each[:1].expand_as(each) for each in setup.call.inputs["history"]]
    if setup.scenario.gradients in ("closure", "graph"):  # Later steps may overshoot the bowl.
        history = [each[: setup.scenario.added_at + 1] for each in history]
    steady = _with_inputs(setup, history=history)
    down, up = steady.run(), replace(steady, sign=-steady.sign).run()
    if not all_finite([down, up]):
        return Check.unchecked("descent", "the weights are not finite under a steady gradient")
    short = step_count(steady.call) < policy.LONGEST_WAIT
    if short and identical(down, up):
        return Check.unchecked("descent", "it has not begun to move within this short run")
    for index, (a, b, grads) in enumerate(zip(down, up, history, strict=True)):
        slope = float(((a - b).flatten() * grads[0]).sum()) * setup.sign
        slope *= -1 if _maximizes(setup, index) else 1
        if a.numel() >= policy.FEWEST_THAT_MUST_MOVE and slope >= 0:
            if short and not slope and (is_random or not _moves_alone(steady, index)):
                continue  # Some optimizers leave out a tensor now and then, or for its values.
            how = "moves uphill" if slope else "does not follow its gradient"
            return Check.that("descent", False, f"weights[{index}], {tuple(a.shape)}, {how}")
    return Check.that("descent", True, "")


def _moves_alone(setup: Setup, index: int) -> bool:
    if setup.scenario.groups:
        return True
    inputs = setup.call.inputs
    alone = _with_inputs(setup, **{name: [inputs[name][index]] for name in ("weights", "history")})
    return not identical(alone.run(), replace(alone, sign=-alone.sign).run())


def check_rate(run: Run) -> Check:
    """A scheduler changes `lr` in the groups, and that must have an effect."""
    setup, usage = run.oracle, run.usage
    ones, name = torch.ones(step_count(setup.call)), "learning rate"
    weights = (usual := _with_inputs(setup, lr_factors=ones)).run()
    if not identical(weights, _with_inputs(setup, lr_factors=1 / ones.cumsum(0)).run()):
        return Check.that(name, True, "")
    if not identical(weights, _with_inputs(setup, lr_factors=ones / 2).run()):
        return Check(name, 0.0, remark="only the first step reads it, so a scheduler has no effect")
    halved = replace(usual, options={**setup.options, "lr": usage.get("rate", 0) / 2})
    if not usage.get("takes_rate") or identical(weights, halved.run()):
        return Check.unchecked(name, "it has none that has any effect")
    return Check.that(name, False, "has no effect when a scheduler changes it")


def check_grouping(run: Run) -> Check:
    """Each group must fare as under an optimizer of its own, or as in another order."""
    coupled = _is_coupled(setup := run.oracle)
    equivalents = _equivalents(setup, run.usage, coupled)
    checks = [run.reference.judge("grouping", each.run()) for each in equivalents]
    best = min(checks, key=lambda check: check.bound_used).without_errors()
    if coupled and setup.scenario.added_at and not best.passed:
        return Check.unchecked("grouping", "its groups affect each other, so a late one may differ")
    other = "the groups in reverse order" if coupled else "an optimizer for each group"
    return replace(
        best, detail=f"with {other}, {best.detail.replace('should be', 'and otherwise')}"
    )


def _equivalents(setup: Setup, usage: Usage, coupled: bool) -> Iterator[Setup]:
    groups = setup.call.state["param_groups"]
    if not coupled:
        yield replace(
            setup, factory=partial(_Separate, setup.factory, usage.get("takes_rate", False))
        )
        # The constructor's rate may set a ratio to other rates, which a group's rate does not.
        plain = [{key: x for key, x in group.items() if key != "lr"} for group in groups]
        without_rates = replace(setup, call=replace(setup.call, state={"param_groups": plain}))
        if not identical(setup.run(), without_rates.run()):
            yield replace(setup, factory=partial(_Separate, setup.factory, False))
    if late := setup.scenario.added_at:  # It may count the steps of the whole run.
        skipped = torch.zeros(
            step_count(setup.call), len(setup.call.inputs["weights"]), dtype=torch.bool
        )
        skipped[:late, groups[-1]["params"]] = True
        there = replace(setup, scenario=replace(setup.scenario, added_at=0))
        yield _with_inputs(there, skipped=skipped)
    elif coupled:
        yield replace(
            setup, factory=partial(_reversed, setup.factory, usage.get("takes_rate", False))
        )


def _is_coupled(setup: Setup) -> bool:
    """Whether one group's gradients change another's steps, as a global norm makes them."""
    groups, weights = setup.call.state["param_groups"], setup.run()
    for group in (groups[0], groups[-1]):
        history = setup.call.inputs["history"]
        other = [3 * x.flip(0) if n in group["params"] else x for n, x in enumerate(history)]
        now = _with_inputs(setup, history=other).run()
        if any(not identical(now[n], w) for n, w in enumerate(weights) if n not in group["params"]):
            return True
    return False


class _Separate:
    """One optimizer for each group, whose constructor gets that group's options."""

    def __init__(self, factory: Any, takes_rate: bool, groups: Any, /, **options: Any) -> None:
        self._factory, self._takes_rate, self._options = factory, takes_rate, options
        self._optimizers: list[Any] = []
        for group in groups:
            self.add_param_group(group)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def add_param_group(self, group: dict[str, Any]) -> None:
        if group["params"]:
            options = self._options | _options_of(group, self._takes_rate)
            self._optimizers.append(optimizer := self._factory([group], **options))
            getattr(optimizer, "train", lambda: None)()

    def step(self, *closure: Any) -> None:
        for optimizer in self._optimizers:
            optimizer.step(*closure)


def _reversed(factory: Any, takes_rate: bool, groups: Any, /, **options: Any) -> Any:
    """The last group comes first, and its options become the defaults."""
    last = {key: value for key, value in groups[-1].items() if key != "params"}
    usual = factory([{"params": groups[0]["params"]}], **options).param_groups[0]
    explicit = [{key: usual[key] for key in last} | group for group in reversed(groups)]
    return factory(explicit, **options | _options_of(groups[-1], takes_rate))


def _options_of(group: dict[str, Any], takes_rate: bool) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k != "params" and (takes_rate or k != "lr")}


def _maximizes(setup: Setup, index: int) -> bool:
    fixed = getattr(getattr(setup.factory, "args", [None])[0], "keywords", {})
    options = {**fixed, **getattr(setup.factory, "keywords", {}), **setup.options}
    for group in setup.call.state.get("param_groups", ()):
        options |= group if index in group["params"] else {}
    return bool(options.get("maximize"))


def _with_inputs(setup: Setup, **inputs: Any) -> Setup:
    return replace(setup, call=setup.call.replacing(setup.call.inputs | inputs))
