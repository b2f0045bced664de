"""Named, seeded inputs and options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch

from gradgauge.core.call import ALL_DTYPES, Call, Inputs
from gradgauge.core.errors import unknown
from gradgauge.core.layouts import lay_out
from gradgauge.declarations.names import check_name
from gradgauge.declarations.scenario import Scenario

Tier = Literal["quick", "standard", "large"]
NO_DTYPE = ("",)  # For a benchmark that makes its own inputs.


@dataclass(frozen=True)
class Calling:
    """A way to call a function that must not change its answer, or only as it does the oracle's."""

    layout: str = ""  # Of the inputs: a key of `core.layouts.LAYOUTS`.
    laid_out: Sequence[str] = ()  # The inputs that get it. By default, all.
    upstream: Literal["random", "ones", "rows", "sparse"] = "random"
    upstream_layout: str = ""
    loss_scale: float = 1.0
    used: str | None = None  # The only result that gets an upstream gradient.
    differentiated: Sequence[str] | None = None  # In place of the routine's.
    order: Literal["once", "backward_twice", "two_forwards", "refilled"] = "once"
    draws: bool = False  # Whether the oracle draws random numbers here, though not on the example.
    copies: int = 1  # The subject gets so many copies of the rows, to make a very large input.
    copied: Mapping[str, int] = field(default_factory=dict)  # The axis of each input's rows.

    def lay_out(self, call: Call) -> Call:
        if not self.layout:
            return call
        chosen, tensors = self.laid_out or Call(call.inputs).tensors(), call.tensors().items()
        return call.with_tensors(lay_out(x, self.layout * (path in chosen)) for path, x in tensors)


@dataclass(frozen=True)
class Workload:
    """Named, seeded inputs and options for a routine.

    Args:
        name: Letters, digits and underscores.
        make: Makes the inputs on the CPU from a generator. It returns a dict of keyword arguments,
            whose floats are all cast to the tested dtype, or a `Call`. An optimizer's inputs are
            the lists "weights" and "grads". In place of "grads" it may have a "history" with a row
            for each step, and then also "lr_factors" (step) and "skipped" (step, tensor).
        options: Keyword arguments for every variant and the oracle.
        dtypes: The dtypes to measure, each on one thread.
        threaded: Whether to measure the first dtype on all threads too.
        tier: `--quick` takes only "quick", and asv leaves out "large".
        draws: The least number of draws that a sampler is judged on.
        generated: Whether gradgauge derived the inputs. They may then lie outside the function's
            domain, and count only where the oracle accepts them and is finite.
        calling: For derived inputs, how a function is called on them.
        scenario: What happens around an optimizer's steps.
        usual_dtypes: Those that `verify` takes unless asked for others. By default, the routine's.
        on_request: Whether `verify` takes it only when it is named.
        extreme: Whether few real inputs have such values. Its failures are then listed last.
        control: For inputs that leave [0, 1] on one side, makes some that leave it on the other.
            A subject that fails those relies on the range, and is not checked here.
        shorter: For a long axis, shares of its length and makers of the inputs at each. They show
            whether a subject can afford the whole.
        size: In a sweep, the name and the value of the size.

    >>> Workload("small", lambda generator: {"x": torch.randn(8, generator=generator)}).dtypes
    ('float32',)
    """

    name: str
    make: Callable[[torch.Generator], Inputs | Call]
    options: Mapping[str, Any] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ("float32",)
    threaded: bool = False
    tier: Tier = "quick"
    draws: int = 20_000
    generated: bool = False
    calling: Calling = field(default_factory=Calling)
    scenario: Scenario = field(default_factory=Scenario)
    usual_dtypes: tuple[str, ...] = ()
    on_request: bool = False
    extreme: bool = False
    control: Callable[[torch.Generator], Call] | None = None
    shorter: Sequence[tuple[float, Callable[[torch.Generator], Call]]] = ()
    size: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        check_name("workload", self.name)
        if self.tier not in get_args(Tier):
            raise unknown("tier", self.tier, get_args(Tier))
        if isinstance(self.dtypes, str) or not self.dtypes:
            raise ValueError(f"dtypes must be a tuple of names, got {self.dtypes!r}")
        for dtype in self.dtypes:
            if dtype not in ALL_DTYPES:
                raise unknown("dtype", dtype, ALL_DTYPES)
