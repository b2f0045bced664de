"""The three kinds of routine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import DTYPES, Call, Inputs
from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.invariants import Invariant
from gradgauge.declarations.names import check_name, check_unique
from gradgauge.declarations.scenario import Usage
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.numerics.bounds import Bound
from gradgauge.numerics.checks import Check


@dataclass(frozen=True, kw_only=True)
class Routine:
    """One job with one right answer. These arguments are common to the three kinds.

    Args:
        name: Letters, digits and underscores.
        oracle: Gives the right answer in float64 on the CPU.
        variants: The implementations to measure.
        workloads: The inputs that `run` measures.
        hard: The inputs that `verify` checks. Without any, it takes the quick workloads.
        traffic: Takes the inputs and options by name, and returns the bytes that one call must
            read and write.
        bound_from: The name of a trusted variant. A subject may have four times its error, and
            gets a warning in place of a failure where both are not finite.
        usual_dtypes: The dtypes that `verify` takes unless others are asked for. By default, all.
        note: A caveat that goes with every report.
        oracle_is_subject: Whether the oracle is the subject's own code. Its NaN then excuses none.
        skip: Names or patterns of checks and workloads to leave out. Reports list them.
        hint: Gives a likely reason for a failure, which is reported beside it.
    """

    name: str
    oracle: Callable[..., Any]
    variants: Sequence[Variant]
    workloads: Sequence[Workload]
    hard: Sequence[HardInputs | Workload] = ()
    traffic: Callable[..., int] | None = None
    bound_from: str | None = None
    usual_dtypes: tuple[str, ...] = ()
    note: str = ""
    oracle_is_subject: bool = False
    skip: Sequence[str] = ()
    hint: Callable[[], str] = str

    def __post_init__(self) -> None:
        check_name("routine", self.name)
        if not self.variants or not self.workloads:
            raise ValueError(f"routine {self.name!r} needs a variant and a workload")
        check_unique(f"variant of {self.name}", (variant.name for variant in self.variants))
        listed = isinstance(self.hard, list | tuple) and self.hard  # Others are made on first use.
        generated = [w for w in self.hard_workloads if w.generated] if listed else []
        check_unique(f"workload of {self.name}", (w.name for w in (*self.workloads, *generated)))

    @cached_property
    def hard_workloads(self) -> list[Workload]:
        if not self.hard:
            return [replace(w, dtypes=tuple(DTYPES)) for w in self.workloads if w.tier == "quick"]
        lists = (each.workloads() if isinstance(each, HardInputs) else [each] for each in self.hard)
        return [workload for workloads in lists for workload in workloads]

    @property
    def needs_a_fresh_worker(self) -> bool:
        return False

    def searched_inputs(self, variant: str, dtype: str) -> list[HardInputs]:
        return [
            inputs
            for inputs in self.hard
            if isinstance(inputs, HardInputs)
            and inputs.searched
            and self.variant(variant).takes(inputs.options)
            and dtype in (inputs.dtypes or DTYPES)
        ]

    def variant(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]

    def workload(self, name: str) -> Workload:
        found = {workload.name: workload for workload in self.workloads}
        if (name not in found or isinstance(self.hard, list | tuple)) and self.hard:
            found |= {workload.name: workload for workload in self.hard_workloads}
        return found[name]


@dataclass(frozen=True)
class Evaluation:
    """What a routine's `judge` gets. All tensors are on the CPU.

    Args:
        inputs: The inputs as the oracle got them: rounded to `dtype`, then widened to float64.
        options: The workload's options.
        dtype: The tested dtype.
        value: What the variant returned.
        expected: What the oracle returned.

    >>> def judge(evaluation):
    ...     right = len(evaluation.value) == len(evaluation.expected)
    ...     yield Check.that("length", right, "is not the oracle's")
    """

    inputs: Inputs
    options: Mapping[str, Any]
    dtype: torch.dtype
    value: Any
    expected: Any


@dataclass(frozen=True)
class FromExample:
    """What is known of a function that was given with one example, and with no bound of its own."""

    ordinary: Callable[[torch.Generator], Any]  # Makes a call like the example.
    rebuilt: Callable[[Inputs], Call]  # The example, with these tensors in place of its own.
    other: Callable[[Call], Call]  # Other valid values in the same shapes.
    why_invalid: Callable[[Call], str]
    # Takes an input's path, its values and a change, and keeps the part that its structure allows.
    along: Callable[[str, Tensor, Tensor], Tensor]
    structured: Sequence[str]  # The inputs for which that is not the whole change.
    perturbed: Sequence[str]  # The tensors whose rounding the function cannot help.
    random: bool
    missing: Sequence[str] = ()  # The parameters that only the trusted module has.
    tolerance: float | None = None  # The user's, which replaces the judge's own tests.


@dataclass(frozen=True, kw_only=True)
class FunctionRoutine(Routine):
    """A function or module. Variants and the oracle are called as `f(**inputs, **options)`.

    The oracle is written in torch, and autograd supplies its gradients. The arguments are those
    of `Routine`, and these:

    Args:
        bound: The error allowed in each tensor of the result. With None, `judge` decides alone.
        gradients: The inputs to differentiate by. A call is then the forward and backward pass.
        gradient_bound: The error allowed in the gradients. By default, `bound`.
        second_derivative_bound: The same for second derivatives. By default, the gradients'.
        judge: Takes an `Evaluation` and yields further `Check`s.
        invariants: Functions that take a `Probe` and yield `Check`s. `verify` runs them.
        hidden: Inputs that only the oracle gets, such as where outliers were planted.
        in_place: Inputs that the function overwrites. Their new values are checked as results.
        from_example: Set by `function_routine`. The oracle then computes in float64 whatever it
            casts to, and results are held to their measured noise in place of a bound.

    >>> double = FunctionRoutine(
    ...     name="double",
    ...     oracle=lambda x: x + x,
    ...     bound=Bound(relative=1e-6),
    ...     gradients=("x",),
    ...     variants=[Variant("ours", lambda x: 2 * x, role="subject")],
    ...     workloads=[Workload("ones", lambda generator: {"x": torch.ones(8)})],
    ... )
    """

    bound: Bound | None
    gradients: tuple[str, ...] = ()
    gradient_bound: Bound | None = None
    second_derivative_bound: Bound | None = None
    judge: Callable[[Evaluation], Iterable[Check]] | None = None
    invariants: Sequence[Invariant] = ()
    hidden: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    from_example: FromExample | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_example:
            return
        if self.bound is None and self.judge is None:
            raise ValueError(f"routine {self.name!r} needs a bound or a judge")
        if self.gradients and self.bound is None and self.gradient_bound is None:
            raise ValueError(f"routine {self.name!r} needs a bound for its gradients")


@dataclass(frozen=True, kw_only=True)
class OptimizerRoutine(Routine):
    """An optimizer. Variants and the oracle are called as `f(params, **options)` to build one.

    The arguments are those of `Routine`, and these:

    Args:
        tolerance: The share of the update's norm that its error may take in float32, beyond the
            rounding of the weights. Without one, the update is held to its measured noise.
        master_weight_key: The entry of the oracle's state, if any, that holds the running weights
            in place of the parameter. Variants must keep it in float32 or wider.
        drift_baseline: The name of a variant. From 1,000 steps on, no variant may drift more than
            twice as far as it does.
        unit_roundoffs: For optimizers that keep their state in the tested dtype. The tolerance is
            then at least this many of its unit roundoffs, and the noise is that of
            working in that dtype.
        weight_roundings: How often one step may round each weight.
        shares_state: Whether the oracle can load a variant's `state_dict`, so that single steps
            can be checked from the same state.
        judge: Yields further checks of one step. Its `Evaluation` holds the new weights, and the
            oracle's weights with their states.
        usage: Set by `optimizer_routine`. It finds out how the optimizer must be driven.

    >>> from gradgauge import models, stepwise
    >>> sgd = OptimizerRoutine(
    ...     name="sgd",
    ...     oracle=stepwise(lambda weight, grad, state, lr: weight - lr * grad),
    ...     tolerance=1e-5,
    ...     variants=[Variant("ours", torch.optim.SGD, role="subject")],
    ...     workloads=[Workload("w", models.random_parameters(models.many_small), {"lr": 0.1})],
    ... )
    """

    tolerance: float | None = None
    master_weight_key: str | None = None
    drift_baseline: str | None = None
    unit_roundoffs: float = 0
    weight_roundings: int = 1
    shares_state: bool = True
    judge: Callable[[Evaluation], Iterable[Check]] | None = None
    usage: Callable[[], Usage] | None = None


@dataclass(frozen=True, kw_only=True)
class SamplerRoutine(Routine):
    """A sampler. Variants are called as `f(**inputs, **options)` and draw a class for each row.

    They use torch's global generator. The oracle returns each row's probabilities. The arguments
    are those of `Routine`.

    >>> sample = SamplerRoutine(
    ...     name="sample",
    ...     oracle=lambda p: p,
    ...     variants=[Variant("ours", lambda p: p.multinomial(1)[:, 0], role="subject")],
    ...     workloads=[Workload("fair", lambda generator: {"p": torch.full((64, 2), 0.5)})],
    ... )
    """

    oracle: Callable[..., Tensor]
