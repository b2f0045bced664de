"""The ways in which training code drives an optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Gradients = Literal["dense", "closure", "sparse", "graph"]
Study = Literal["", "descent", "rate", "conventions", "rounding", "decay", "sharding", "training"]
ONE_BUFFER = "one_buffer"


class Usage(TypedDict, total=False):
    """How an optimizer must be driven. It is plain data, since a worker finds it out."""

    refusal: str  # Why it cannot be driven at all.
    on_purpose: bool  # Whether that is a lack of support, and no fault in its step.
    gradients: Gradients
    matrices: bool  # Whether it refuses vectors.
    convolutions: bool
    oracle_dtype: str
    random: bool
    evaluations: int  # Of the loss in one step, if it needs a closure.
    rate: float  # The learning rate, if its groups have one.
    takes_rate: bool  # Whether the constructor does.
    takes_groups: bool


@dataclass(frozen=True)
class Scenario:
    """What happens around an optimizer's steps. The oracle gets the `plain` form of it.

    Give one to a `Workload`. With `zero_grad="to_none"`, every step gets new gradient tensors, as
    it does in a loop that calls `zero_grad()`. By default the same tensors are refilled.

    >>> Scenario(zero_grad="to_none").differs_from_plain
    True
    """

    layout: str = ""  # Of the weights: a key of `core.layouts.LAYOUTS`, or `ONE_BUFFER`.
    gradient_layout: str | None = None  # By default, that of the weights.
    given_as: Literal["list", "generator", "named"] = "list"
    frozen: Sequence[int] = ()  # These weights get no gradient, and every other one needs none.
    groups: Literal["", "differing", "empty"] = ""
    group_options: Mapping[str, Any] = field(default_factory=dict)  # To try in the last group.
    added_at: int = 0  # The last group is added after this many steps.
    switches: Mapping[str, Any] = field(default_factory=dict)  # Options that choose a kernel.
    tensor_rate: bool = False
    zero_grad: Literal["", "to_none", "to_zero"] = ""
    closure: bool = False
    overflows: Sequence[int] = ()  # The steps that GradScaler skips.
    sparse: bool = False
    resumes: Sequence[int] = ()  # After these steps. By default, shortly before the end.
    study: Study = ""

    # Which exceptions only show that the optimizer does not support this.
    may_raise: Literal["never", "on purpose", "always"] = "never"
    invented: bool = False  # Whether it has values of options that may make no sense.

    # The driver sets these.
    gradients: Gradients = "dense"
    seed: int | None = None  # Seeds every step, so that random steps repeat.
    is_plain: bool = False

    def plain(self) -> "Scenario":
        """The same mathematics, without anything that must not change the result."""
        return Scenario(
            frozen=self.frozen,
            added_at=self.added_at,
            overflows=self.overflows,
            sparse=self.sparse,
            closure=self.closure,  # An optimizer may adapt to the loss.
            gradients=self.gradients,
            seed=self.seed,
            is_plain=True,
        )

    @property
    def differs_from_plain(self) -> bool:
        ways = self.layout, self.gradient_layout, self.frozen, self.switches, self.tensor_rate
        return any((*ways, self.zero_grad, self.closure, self.overflows, self.study == "sharding"))
